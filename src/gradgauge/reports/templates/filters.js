// The view lives in the address after #, so that a link, a reload and Back all keep it.
const selects = [...document.querySelectorAll("nav select")];
const pages = [...document.querySelectorAll("main")];
const ITEMS = "[data-routine], [data-variant], [data-variants], [data-device], [data-devices], [data-dtype], [data-dtypes]";
const currentView = () => new URLSearchParams(location.hash.slice(1));

function matches(element, name, wanted) {
  const [one, many] = [element.dataset[name], element.dataset[`${name}s`]];
  if (!wanted || (one === undefined && many === undefined)) return true;
  const names = many === undefined ? [one] : JSON.parse(many);
  return !names.length || names.includes(wanted);
}

function withFilters(address, view) {
  const [file, own] = address.split("#");
  const target = new URLSearchParams(own);
  for (const { name } of selects) {
    target.delete(name);
    if (view.get(name)) target.set(name, view.get(name));
  }
  return `${file}#${target}`;
}

const isShown = (element, within) => !within.contains(element.closest("[hidden]"));
// A box that only holds other items counts through them.
const anyShown = (box) => [...box.querySelectorAll(ITEMS)].some((item) => !item.matches(".group") && isShown(item, box));

function show() {
  const view = currentView();
  const page = pages.find((each) => each.dataset.page === view.get("page")) ?? pages[0];
  for (const each of pages) each.hidden = each !== page;
  if (page.dataset.own) view.delete("routine");
  for (const select of selects) {
    select.value = (select.name === "routine" && page.dataset.own) || view.get(select.name) || "";
    if (select.selectedIndex < 0) select.value = "";
  }
  const filtered = selects.some(({ name, value }) => value && view.get(name));
  for (const box of page.querySelectorAll(".group, section")) box.hidden = false;
  for (const item of page.querySelectorAll(ITEMS)) {
    item.toggleAttribute("hidden", !selects.every(({ name, value }) => matches(item, name, value)));
  }
  for (const box of [...page.querySelectorAll(".group, section")].reverse()) {
    box.hidden ||= box.querySelector(ITEMS) !== null && !anyShown(box);
  }
  page.querySelector(".empty").hidden = !filtered || !page.querySelector("section") || anyShown(page);
  for (const note of page.querySelectorAll(".when-filtered")) note.hidden = !filtered;
  for (const details of filtered ? page.querySelectorAll("details.opens") : []) details.open = true;
  for (const link of document.querySelectorAll("nav a:not(.outside), main:not([hidden]) a:not(.outside)")) {
    const clears = link.matches(".clear");
    const address = clears ? `#page=${page.dataset.page}` : link.getAttribute("href");
    link.setAttribute("href", withFilters(address, clears ? new URLSearchParams() : view));
  }
  // On a phone each cell carries its column's heading.
  for (const table of page.querySelectorAll("table:not(.map):not(.labelled)")) {
    const headings = [...table.tHead.rows[0].cells].map((cell) => cell.textContent.trim());
    for (const cell of table.querySelectorAll("td")) {
      if (cell.textContent.trim()) cell.dataset.label = headings[cell.cellIndex];
    }
    table.classList.add("labelled");
  }
  document.querySelector(".sought")?.classList.remove("sought");
  const sought = document.getElementById(view.get("find"));
  sought?.closest("details")?.setAttribute("open", "");
  sought?.classList.add("sought");
  sought?.scrollIntoView({ block: "center" });
  return page;
}

let shown = show();
for (const select of selects) {
  select.addEventListener("change", () => {
    const view = currentView();
    const leaves = select.name === "routine" && shown.dataset.own;
    view.set(select.name, leaves ? "" : select.value);
    const here = pages.length > 1 ? `#page=${shown.dataset.page}` : "#";
    location.href = withFilters(leaves ? select.selectedOptions[0].dataset.href : here, view);
  });
}
for (const event of ["hashchange", "pageshow"]) {
  addEventListener(event, () => {
    const before = shown;
    shown = show();
    if (shown !== before && !currentView().get("find")) scrollTo(0, 0);
  });
}
