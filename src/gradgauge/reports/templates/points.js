// Pointing at a chart, or tapping it, reads out the nearest point.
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

async function point(event) {
  if (tip.contains(event.target)) return;
  latest = event;
  const target = event.target.closest?.(".plot, [data-tip]");
  for (const mark of document.querySelectorAll(".mark")) mark.remove();
  if (!target) return void (tip.hidden = true);
  const box = target.getBoundingClientRect();
  if (target.dataset.tip) return say(target.dataset.tip, target.dataset.revision, box.left + box.width / 2, box.bottom - 8);
  const variant = document.querySelector("select[name=variant]")?.value;
  const points = (await pointsOf(target)).filter((each) => !variant || !each[3] || each[3] === variant);
  if (latest !== event || !points.length) return;
  // Along a history the commit matters more than the height.
  const weight = target.dataset.file ? 0.2 : 1;
  const distance = ([x, y]) =>
    Math.hypot(box.left + x * box.width - event.clientX, weight * (box.top + y * box.height - event.clientY));
  const [x, y, text, , revision] = points.reduce((a, b) => (distance(b) < distance(a) ? b : a));
  const mark = Object.assign(document.createElement("i"), { className: "mark" });
  Object.assign(mark.style, { left: `${100 * x}%`, top: `${100 * y}%` });
  target.append(mark);
  say(text, revision, box.left + x * box.width, box.top + y * box.height);
}

for (const event of ["mousemove", "click"]) addEventListener(event, point);
addEventListener("hashchange", () => (tip.hidden = true));
