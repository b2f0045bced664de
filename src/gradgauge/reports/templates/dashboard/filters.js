// The view lives in the address after #, so that any link to it keeps it.
const selects = [...document.querySelectorAll("nav select")];

function matches(element, name, wanted) {
  const value = element.dataset[name];
  if (!wanted || !value) return true;
  return element.tagName === "SECTION" ? JSON.parse(value).includes(wanted) : value === wanted;
}

function withView(address, view) {
  const [page, own] = address.split("#");
  const merged = new URLSearchParams(view);
  merged.delete("chart");
  const chart = new URLSearchParams(own).get("chart");
  if (chart) merged.set("chart", chart);
  return `${page}#${merged}`;
}

function show() {
  const view = new URLSearchParams(location.hash.slice(1));
  for (const select of selects) {
    select.value = select.dataset.page ?? view.get(select.name) ?? "";
    if (select.selectedIndex < 0) select.value = "";
  }
  for (const element of document.querySelectorAll("[data-routine], [data-device], [data-dtype]")) {
    element.hidden = !selects.every((select) => matches(element, select.name, select.value));
  }
  for (const link of document.querySelectorAll("a[href*='.html']:not(.outside)")) {
    link.setAttribute("href", withView(link.getAttribute("href"), view));
  }
  const chart = document.getElementById(view.get("chart"));
  chart?.classList.add("sought");
  chart?.scrollIntoView({ block: "center" });
}

for (const select of selects) {
  select.addEventListener("change", () => {
    const view = new URLSearchParams(location.hash.slice(1));
    view.delete("chart");
    if (select.value) view.set(select.name, select.value);
    else view.delete(select.name);
    const page = select.dataset.page && (select.selectedOptions[0].dataset.href ?? "index.html");
    location.href = `${page ?? ""}#${view}`;
  });
}
addEventListener("hashchange", show);
show();
