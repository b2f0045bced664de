// Pointing at a chart, or tapping it, reads out the nearest point. The arrow keys go through them all.
const tip = document.getElementById("tip");
const loaded = new Map(); // The points of each chart, or a promise of them.
const waiting = new Map();
let latest = null;

// A page that is opened from disk may not fetch data, but it may load a script that calls this.
function receivePoints(name, points) {
  waiting.get(name)(points);
}

function pointsOf(plot) {
  const { file, points } = plot.dataset;
  const load = (resolve) => {
    waiting.set(file, resolve);
    document.head.append(Object.assign(document.createElement("script"), { src: `charts/${file}.js` }));
  };
  if (!loaded.has(file ?? plot)) loaded.set(file ?? plot, file ? new Promise(load) : JSON.parse(points));
  return loaded.get(file ?? plot);
}

function say(text, revision, x, y) {
  tip.replaceChildren(Object.assign(document.createElement("strong"), { textContent: text }));
  if (revisions[revision]) {
    const [label, subject, link] = revisions[revision];
    const commit = document.createElement(link ? "a" : "span");
    Object.assign(commit, { textContent: label }, link ? { href: link } : {});
    tip.append(document.createElement("br"), commit, ` ${subject}`);
  }
  tip.hidden = false;
  tip.style.left = "0";
  const left = Math.min(x - tip.offsetWidth / 2, document.documentElement.clientWidth - tip.offsetWidth - 4);
  tip.style.left = `${scrollX + Math.max(left, 4)}px`;
  tip.style.top = `${scrollY + y + 8}px`;
}

function clear() {
  tip.hidden = true;
  for (const mark of document.querySelectorAll(".mark")) mark.remove();
}

// `choose` picks one of a chart's points, which come from left to right.
async function read(event, choose) {
  if (tip.contains(event.target)) return;
  latest = event;
  const target = event.target.closest?.(".plot, [data-tip]");
  if (!target) return clear();
  const wanted = document.querySelector(`select[name=${target.dataset.by ?? "variant"}]`)?.value;
  const points = target.dataset.tip ? [] : await pointsOf(target);
  if (latest !== event) return;
  clear();
  const box = target.getBoundingClientRect();
  if (target.dataset.tip) return say(target.dataset.tip, target.dataset.revision, box.left + box.width / 2, box.bottom - 8);
  const shownPoints = points.filter((each) => !wanted || !each[3] || each[3] === wanted).sort((a, b) => a[0] - b[0]);
  if (!shownPoints.length) return;
  const [x, y, text, , revision] = choose(shownPoints, box, target);
  const mark = Object.assign(document.createElement("i"), { className: "mark" });
  Object.assign(mark.style, { left: `${100 * x}%`, top: `${100 * y}%` });
  target.append(mark);
  say(text, revision, box.left + x * box.width, box.top + y * box.height);
}

function point(event) {
  read(event, (points, box, target) => {
    // Along a history the commit matters more than the height.
    const weight = target.dataset.file ? 0.2 : 1;
    const distance = ([x, y]) =>
      Math.hypot(box.left + x * box.width - event.clientX, weight * (box.top + y * box.height - event.clientY));
    return points.reduce((a, b) => (distance(b) < distance(a) ? b : a));
  });
}

let place = 0;
const MOVES = { ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1, Home: -Infinity, End: Infinity };
const move = (event, by) => read(event, (points) => points[(place = Math.min(Math.max(place + by, 0), points.length - 1))]);

for (const each of document.querySelectorAll(".plot, [data-tip]:not(:has(a))")) each.tabIndex = 0;
for (const event of ["mousemove", "click"]) addEventListener(event, point);
addEventListener("focusin", (event) => event.target.matches?.(":focus-visible") && move(event, -Infinity));
addEventListener("keydown", (event) => {
  if (event.key === "Escape") clear();
  if (!event.target.matches?.(".plot")) return;
  if (event.key === "Enter") tip.querySelector("a")?.click();
  if (event.key in MOVES && !event.altKey) {
    event.preventDefault();
    move(event, MOVES[event.key]);
  }
});
addEventListener("hashchange", clear);
