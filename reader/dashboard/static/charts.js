// The charts tab. Only charts on screen are fetched and drawn, so a run may have any number of keys.

import { job } from "./api.js";
import { axis, catalogOf, fetchCatalogs, keepCatalogs, named } from "./catalogs.js";
import { Chart } from "./chart.js";
import { byId, counted, fill, h, inOrder, keepingFocus, swatch, table, whole } from "./dom.js";
import { groupValues, isGrouped } from "./groups.js";
import { showFigures } from "./figures.js";
import { warmUp } from "./plot.js";
import { fetchSeries, isCurrent, queryFor, sourcesOf } from "./series.js";
import { showProgress, showToolbar } from "./toolbar.js";
import { placeOf, view } from "./view.js";

const PAGE = 60; // Of groups, and of the charts in a group.
const MOST_AT_ONCE = 64;
const MOST_ITEMS = 2000;

const charts = new Map(); // Key → Chart.
const onScreen = new Set();
const pages = new Map(); // Group, or null for the groups themselves → how many pages are shown.
let readable = []; // The summaries of the runs on show.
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

/** Called when the view changes, and with the runs' summaries when they arrive. */
export function showCharts(summaries) {
  readable = summaries.filter(({ error }) => !error);
  arrange();
  fetchKeys();
  fetchCurves();
}

/** The runs on show, and those of their earlier attempts that are. */
const catalogued = () => [
  ...readable.map(({ run, version }) => ({ run, version })),
  ...sourcesOf(readable).filter(({ attempt }) => attempt !== undefined),
];

const fetchKeys = job("keys", async () => {
  try {
    await fetchCatalogs(catalogued());
  } finally {
    arrange();
    fetchCurves();
  }
});

const fetchCurves = job("charts", async () => {
  const [sources, asked] = [sourcesOf(readable), axis()];
  const query = queryFor(asked, sources);
  const stale = [...onScreen].filter((chart) => !isCurrent(chart, sources, query));
  if (!stale.length) {
    if (view.tab === "charts") showProgress(1);
    drawCharts();
    return false;
  }
  stale.splice(MOST_AT_ONCE);
  const isFirstSight = stale.some((chart) => !chart.series.length);
  const fetching = fetchSeries(stale, sources, query);
  warmUp();
  const { series, progress, fault } = await fetching;
  // While nothing can be read, the charts stay as they were.
  if (fault && !series[0].length) throw fault;
  stale.forEach((chart, place) =>
    Object.assign(chart, { series: series[place], axis: asked, look: null }),
  );
  const drawing = drawCharts();
  if (fault) throw fault;
  showProgress(progress);
  if (isFirstSight) await drawing; // Reading on would take the processor from the first charts.
  return true;
});

const drawCharts = job("drawing", async () => {
  for (const chart of charts.values()) {
    if (!onScreen.has(chart) || !chart.axis) continue;
    const { clientWidth, clientHeight } = chart.plot;
    const { theme } = document.documentElement.dataset;
    const look = JSON.stringify([view.log, theme, clientWidth, clientHeight]);
    if (chart.look !== look && clientWidth) {
      chart.look = look;
      await chart.draw();
      await new Promise((resolve) => setTimeout(resolve)); // Lets the browser paint and scroll.
    }
  }
});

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
  keepCatalogs(catalogued());
  showToolbar(readable);
  const known = view.runs.map((run) => catalogOf(run));
  const matches = view.chart ? (key) => key === view.chart : matcher(view.filter);
  const wanted = view.chart || view.filter;
  const derived = named("derived").filter(
    (each) => wanted.includes(":") || each.endsWith(":per_s"),
  );
  const keys = inOrder([...new Set([...named("keys"), ...derived])].filter(matches));
  const items = named("items").filter(matches).sort();
  const isEmpty = !showFigures(readable, matches) && known.some(Boolean);
  const next = JSON.stringify([keys, items.length > 0, [...pages], isEmpty, keys.length || wanted]);
  if (next !== layout) {
    layout = next;
    keepingFocus(byId("groups"), () => build(keys, items.length > 0, isEmpty));
  }
  byId("groups").classList.toggle("alone", Boolean(view.chart));
  for (const [key, chart] of charts) {
    const latest = view.runs.flatMap((run, each) => {
      const value = known[each]?.keys.get(key) ?? known[each]?.derived.get(key);
      return value === undefined ? [] : { label: run, place: view.colors[each], value };
    });
    chart.showLatest(isGrouped() ? groupValues(latest) : latest, view.runs.length > 1);
  }
  if (items.length) fill(byId("items"), itemTable(items, known));
}

function build(keys, hasItems, isEmpty) {
  const before = new Map(charts);
  const top = scrollY; // While the cards are being moved the page is short, and would jump.
  charts.clear();
  const card = (key) => {
    const chart = before.get(key) ?? new Chart(key);
    before.delete(key);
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
  if (!sections.length && isEmpty) {
    const wanted = view.chart || view.filter;
    const text = wanted
      ? `No key matches “${wanted}”.`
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
    .slice(0, MOST_ITEMS)
    .map((key) => h("tr", null, h("td", null, key), values(key)));
  const rest = items.length - MOST_ITEMS;
  return [
    table(["Key", ...view.runs.map((run) => [swatch(placeOf(run)), run])], rows),
    rest > 0 && h("p.muted", null, `${counted(rest, "more item")}: filter the keys to find them`),
  ];
}

new ResizeObserver(() => drawCharts()).observe(byId("groups"));
