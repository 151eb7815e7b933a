// The charts tab. Only charts on screen are fetched and drawn, so a run may have any number of keys.

import { get, job } from "./api.js";
import { CLOCKS, Chart } from "./chart.js";
import { byId, counted, fill, h, setOptions, swatch, table, whole } from "./dom.js";
import { adjust, placeOf, preview, view } from "./view.js";

const PAGE = 60; // Of groups, and of the charts in a group.
const MOST_AT_ONCE = 64;
const MOST_OPTIONS = 2000;

const catalogs = new Map(); // Run → {keys, derived, items}, each a Map to the latest value.
const charts = new Map(); // Key → Chart.
const onScreen = new Set();
const pages = new Map(); // Group, or null for the groups themselves → how many pages are shown.
let versions = new Map(); // Run → what changes with its results.
let layout = "";

const observer = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    const chart = charts.get(target.dataset.key);
    if (chart?.element !== target) continue;
    if (isIntersecting) onScreen.add(chart);
    else onScreen.delete(chart);
  }
  fetchCurves();
});

export const numericKeys = (run) => [...(catalogs.get(run)?.keys.keys() ?? [])];

/** Called when the view changes, and with the runs' summaries when they arrive. */
export function showCharts(summaries) {
  const now = summaries.filter(({ error }) => !error).map(({ run, version }) => [run, version]);
  versions = new Map(now);
  for (const run of catalogs.keys()) if (!versions.has(run)) catalogs.delete(run);
  showControls();
  arrange();
  fetchCatalogs();
  fetchCurves();
}

const fetchCatalogs = job("keys", async () => {
  for (const [run, version] of versions) {
    if (catalogs.has(run) && catalogs.get(run).version === version) continue;
    const { keys, derived, items } = await get("keys", { run });
    catalogs.set(run, {
      version,
      keys: new Map(keys),
      derived: new Map(derived),
      items: new Map(items),
    });
    showControls();
    arrange();
  }
});

const fetchCurves = job("charts", async () => {
  const query = { x: view.x, low: view.from, high: view.to, bands: view.bands };
  const runs = view.runs.filter((run) => versions.has(run));
  const stamp = JSON.stringify([query, view.runs, [...versions]]);
  const stale = [...onScreen].filter((chart) => chart.stamp !== stamp).slice(0, MOST_AT_ONCE);
  if (!stale.length) {
    if (view.tab === "charts") showProgress(1);
    drawCharts();
    return false;
  }
  const key = stale.map((chart) => chart.key);
  const answers = await Promise.all(runs.map((run) => get("charts", { run, key, ...query })));
  if (query.x !== view.x) return true; // These would be drawn on the wrong kind of axis.
  const progress = Math.min(1, ...answers.map((answer) => answer.progress));
  const isFirstSight = stale.some((chart) => !chart.parts.length);
  stale.forEach((chart, index) => {
    chart.parts = runs.map((run, each) => {
      const { curves, resumes } = answers[each];
      return { run, place: placeOf(run), curve: curves[index], resumes };
    });
    Object.assign(chart, { stamp: progress === 1 ? stamp : null, x: query.x, look: null });
  });
  showProgress(progress);
  const drawing = drawCharts();
  if (isFirstSight) await drawing; // Reading on would take the processor from the first charts.
  return true;
});

const drawCharts = job("drawing", async () => {
  for (const chart of charts.values()) {
    if (!onScreen.has(chart) || chart.x !== view.x || isDragging) continue;
    const { clientWidth, clientHeight } = chart.plot;
    const { theme } = document.documentElement.dataset;
    const look = JSON.stringify([view.smooth, view.log, theme, clientWidth, clientHeight]);
    if (chart.look !== look && clientWidth) {
      chart.look = look;
      await chart.draw();
      await new Promise((resolve) => setTimeout(resolve)); // Lets the browser paint and scroll.
    }
  }
});

// Drawing a chart again would end a drag to zoom.
let isDragging = false;
byId("groups").addEventListener("pointerdown", () => (isDragging = true));
for (const name of ["pointerup", "pointercancel"]) {
  addEventListener(name, () => setTimeout(() => ((isDragging = false), drawCharts())));
}

function showProgress(share) {
  const text = `Showing a sample. Reading the rest for exact extremes: ${Math.floor(100 * share)}%`;
  byId("progress").textContent = share < 1 ? text : "";
}

function showControls() {
  const keys = [...new Set(view.runs.flatMap(numericKeys))].sort().slice(0, MOST_OPTIONS);
  const others = new Set(view.x.startsWith(":") ? keys : [...keys, view.x]);
  setOptions(
    byId("x"),
    [...Object.entries(CLOCKS), ...[...others].map((key) => [key, key])],
    view.x,
  );
  if (byId("filter").value !== view.filter) byId("filter").value = view.filter;
  byId("smooth").value = view.smooth;
  byId("smooth-value").value = view.smooth.toFixed(2);
  byId("log").checked = view.log;
  byId("bands").checked = view.bands;
  byId("unzoom").hidden = view.from === null && view.to === null;
}

/** The filter is tried as plain text too, since keys hold brackets, dots and plus signs. */
function matcher(filter) {
  const text = filter.trim().toLowerCase();
  let pattern = null;
  try {
    pattern = new RegExp(filter.trim(), "i");
  } catch {}
  return (key) => key.toLowerCase().includes(text) || Boolean(pattern?.test(key));
}

function arrange() {
  const known = view.runs.map((run) => catalogs.get(run));
  const matches = matcher(view.filter);
  const named = (list) => [...new Set(known.flatMap((each) => [...(each?.[list].keys() ?? [])]))];
  const derived = named("derived").filter(
    (field) => view.filter.includes(":") || field.endsWith(":per_s"),
  );
  const keys = [...named("keys"), ...derived]
    .filter(matches)
    .sort(new Intl.Collator("en", { numeric: true }).compare);
  const items = named("items").filter(matches).sort();
  const next = JSON.stringify([
    view.runs,
    keys,
    items.length > 0,
    [...pages],
    known.some(Boolean),
    keys.length || view.filter,
  ]);
  if (next !== layout) {
    layout = next;
    build(keys, items.length > 0, known.some(Boolean));
  }
  for (const [key, chart] of charts) {
    chart.showLatest(known.map((each) => each?.keys.get(key) ?? each?.derived.get(key)));
  }
  if (items.length) fill(byId("items"), itemTable(items, known));
}

function build(keys, hasItems, isLoaded) {
  const before = new Map(charts);
  const runs = JSON.stringify(view.runs);
  const top = scrollY; // While the cards are being moved the page is short, and would jump.
  charts.clear();
  const card = (key) => {
    // A chart of other runs is not reused: it would show their curves under these runs' names.
    const isReused = before.get(key)?.runs === runs;
    const chart = isReused ? before.get(key) : Object.assign(new Chart(key), { runs });
    if (isReused) before.delete(key);
    charts.set(key, chart);
    observer.observe(chart.element);
    return chart.element;
  };
  const groups = Map.groupBy(keys, (key) => key.slice(0, Math.max(0, key.indexOf("/"))));
  const sections = paged(null, [...groups.keys()].sort(), "group", (name) => {
    const members = groups.get(name);
    const heading = h("h2", null, name || "General", h("span.count", null, whole(members.length)));
    const grid = h("div.grid", null, paged(name, members, "chart", card));
    return h("section.group", { dataset: { size: Math.min(members.length, 4) } }, heading, grid);
  });
  if (hasItems)
    sections.push(
      h("section.group", null, h("h2", null, "Latest items"), h("div", { id: "items" })),
    );
  if (!sections.length && isLoaded) {
    const text = view.filter
      ? `No key matches “${view.filter}”.`
      : "No results yet. Charts appear after the first flush.";
    sections.push(h("p.placeholder", null, text));
  }
  byId("groups").replaceChildren(...sections);
  byId("groups").classList.toggle("few", keys.length <= 4);
  scrollTo({ top });
  for (const chart of before.values()) {
    observer.unobserve(chart.element);
    onScreen.delete(chart);
    chart.erase();
  }
}

function paged(name, list, noun, render) {
  const count = PAGE * (pages.get(name) ?? 1);
  const elements = list.slice(0, count).map(render);
  const onclick = () => {
    pages.set(name, count / PAGE + 1);
    arrange();
  };
  const rest = list.length - count;
  if (rest > 0)
    elements.push(h("button.more", { onclick }, `Show more (${counted(rest, noun)} left)`));
  return elements;
}

function itemTable(items, known) {
  const values = (key) => known.map((each) => h("td.text", null, each?.items.get(key) ?? "–"));
  const rows = items
    .slice(0, MOST_OPTIONS)
    .map((key) => h("tr", null, h("td", null, key), values(key)));
  return table(["Key", ...view.runs.map((run, place) => [swatch(place), run])], rows);
}

byId("filter").oninput = ({ target }) => adjust({ filter: target.value });
byId("x").onchange = ({ target }) => adjust({ x: target.value, from: null, to: null });
byId("smooth").oninput = ({ target }) => preview({ smooth: +target.value });
byId("smooth").onchange = ({ target }) => adjust({ smooth: +target.value });
byId("log").onchange = ({ target }) => adjust({ log: target.checked });
byId("bands").onchange = ({ target }) => adjust({ bands: target.checked });
byId("unzoom").onclick = () => adjust({ from: null, to: null });
new ResizeObserver(() => drawCharts()).observe(byId("groups"));
