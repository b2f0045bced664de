// The view lives in the address after #, so that a link, a reload and Back all keep it.
const selects = [...document.querySelectorAll("nav select")];
const pages = [...document.querySelectorAll("main")];
const ITEMS = ["routine", "variant", "device", "dtype"].map((name) => `[data-${name}], [data-${name}s]`).join();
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
  for (const part of page.querySelectorAll(".unfiltered")) part.hidden = filtered;
  for (const link of page.querySelectorAll("[data-tally]")) {
    const rows = [...page.querySelectorAll(`[data-counts=${link.dataset.tally}]:not([hidden])`)];
    const count = rows.reduce((sum, row) => sum + Number(row.dataset.weight ?? 1), 0);
    link.firstChild.textContent = count;
    link.classList.toggle("none", !count);
  }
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
  (sought?.closest("details") ?? sought?.querySelector(":scope > .opens"))?.setAttribute("open", "");
  sought?.classList.add("sought");
  sought?.scrollIntoView({ block: sought.matches("section") ? "start" : "center" });
  return page;
}

let shown = show();
for (const select of selects) {
  const leaves = () => select.name === "routine" && shown.dataset.own;
  const apply = () => {
    const view = currentView();
    view.set(select.name, leaves() ? "" : select.value);
    const here = pages.length > 1 ? `#page=${shown.dataset.page}` : "#";
    location.href = withFilters(leaves() ? select.selectedOptions[0].dataset.href : here, view);
  };
  // A key changes a closed list at once. Only Enter may take the reader to another page.
  let browsing = false;
  select.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && leaves() && select.value !== shown.dataset.own) {
      event.preventDefault();
      return apply();
    }
    browsing = !["Enter", " "].includes(event.key) && !event.altKey;
  });
  for (const event of ["keyup", "pointerdown"]) select.addEventListener(event, () => (browsing = false));
  select.addEventListener("change", () => (browsing && leaves()) || apply());
  select.addEventListener("blur", () => {
    browsing = false;
    if (leaves()) select.value = shown.dataset.own;
  });
}
for (const event of ["hashchange", "pageshow"]) {
  addEventListener(event, () => {
    const before = shown;
    shown = show();
    if (shown !== before && !currentView().get("find")) scrollTo(0, 0);
  });
}
