// The workers tab, and its findings in brief above the other tabs.

import { get, job } from "./api.js";
import { numericKeys } from "./charts.js";
import { byId, counted, duration, fill, h, number, setOptions, some, whole } from "./dom.js";
import { color, draw, explain, faded, line, wholeTicks } from "./plot.js";
import { adjust, link, view } from "./view.js";

const ASIDE_EVERY_MS = 4000; // While another tab is open.
const MOST_NAMED = 3;

const KINDS = {
  slow: {
    title: "Slow",
    none: "Nobody is slow",
    has: (worker) => worker.slow || worker.late,
    rank: (worker) => worker.slow?.excess_s ?? 0,
    detail: ({ slow, missed }) =>
      slow
        ? `${slow.ratio.toFixed(1)}× the median in ${slow.key}`
        : `missing from ${counted(missed, "recent result")}`,
  },
  silent: {
    title: "Silent",
    none: "Nobody is silent",
    has: (worker) => ["silent", "absent", "gone"].includes(worker.state),
    rank: (worker) => -worker.guest,
    detail({ state, silent_s, iteration }) {
      if (state === "absent") return "has not joined";
      const since =
        iteration === null ? "before its first flush" : `after iteration ${whole(iteration)}`;
      return state === "gone" ? `closed ${since}` : `for ${duration(silent_s)}, ${since}`;
    },
  },
  nonfinite: {
    title: "NaN or inf",
    none: "All values are finite",
    has: (worker) => Object.keys(worker.nonfinite).length > 0,
    rank: (worker) => -Math.min(...Object.values(worker.nonfinite)),
    detail: ({ nonfinite }) =>
      `in ${some(Object.keys(nonfinite), 2)} at iteration ${whole(Math.min(...Object.values(nonfinite)))}`,
  },
};

let shown = null; // {run, asked, answer, at}.
let readable = [];
let plotted = "";

const chosenRun = () => (view.runs.includes(view.of) ? view.of : view.runs[0]);
const label = ({ worker }) => (/^\d+$/.test(worker) ? `rank ${worker}` : worker);
const kindsOf = (worker) => Object.keys(KINDS).filter((kind) => KINDS[kind].has(worker));
const culprits = (workers, { has, rank }) => workers.filter(has).sort((a, b) => rank(b) - rank(a));

export function showWorkers(summaries) {
  readable = summaries.filter(({ error }) => !error).map(({ run }) => run);
  if (!readable.includes(shown?.run)) shown = null;
  showAnswer();
  fetchWorkers();
}

const fetchWorkers = job("workers", async () => {
  const isOpen = view.tab === "workers";
  const query = { run: chosenRun(), ...(isOpen && { key: view.key, until: view.until }) };
  const asked = JSON.stringify(query);
  if (!readable.includes(query.run)) return;
  if (!isOpen && shown?.asked === asked && performance.now() - shown.at < ASIDE_EVERY_MS) return;
  // The first charts come first: a run's requests are answered one at a time.
  const isLoading =
    document.querySelector("#groups .card") && !document.querySelector("#groups .js-plotly-plot");
  if (view.tab === "charts" && (isLoading || !byId("groups").hasChildNodes())) return;
  shown = { run: query.run, asked, answer: await get("workers", query), at: performance.now() };
  showAnswer();
});

const showAnswer = job("worker view", async () => {
  const answer = shown?.run === chosenRun() ? shown.answer : null;
  const workers = answer?.workers ?? [];
  fill(
    byId("findings"),
    view.tab !== "workers" && Object.keys(KINDS).map((kind) => finding(kind, workers)),
  );
  if (view.tab !== "workers") return;
  fill(byId("verdicts"), answer && Object.keys(KINDS).map((kind) => verdict(kind, answer)));
  const largest = Math.max(...workers.map(({ value }) => Math.abs(value ?? 0)));
  fill(
    byId("worker-tiles"),
    workers.map((worker) => tile(worker, largest, answer)),
  );
  showControls(answer);
  byId("worker-card").hidden = !workers.some(({ value }) => value !== null);
  if (!byId("worker-card").hidden) await plot(answer);
});

function finding(kind, workers) {
  const names = culprits(workers, KINDS[kind]).map(label);
  const href = link({ tab: "workers", key: "", until: null });
  const text = `${KINDS[kind].title}: ${some(names, 2)}`;
  const whose = view.runs.length > 1 && ` of ${chosenRun()}`;
  return names.length > 0 && h(`a.chip.${kind}`, { href }, text, whose);
}

function verdict(kind, { workers, timed, sealed }) {
  const { title, none, detail } = KINDS[kind];
  const found = culprits(workers, KINDS[kind]);
  const lines = found
    .slice(0, MOST_NAMED)
    .map((each) => h("p", null, h("b", null, label(each)), detail(each)));
  if (found.length > MOST_NAMED)
    lines.push(h("p", null, `and ${some(found.slice(MOST_NAMED).map(label), 6)}`));
  const blind =
    kind === "slow" &&
    ((sealed && "These iterations are sealed") ||
      (!timed.length && "Needs log_time on two workers or more"));
  const body = found.length ? lines : h("p", null, blind || none);
  const tone = found.length ? kind : blind ? "" : "fine";
  return h(`article.verdict.${tone}`, { dataset: { kind } }, h("h3", null, title), body);
}

function tile(worker, largest, { iterations }) {
  const kinds = kindsOf(worker);
  const facts = [
    `${label(worker)}: ${worker.state}`,
    worker.iteration !== null && `last flushed iteration ${whole(worker.iteration)}`,
    worker.missed > 0 &&
      `missing from ${worker.missed} of these ${counted(iterations.length, "result")}`,
    ...kinds.map((kind) => `${KINDS[kind].title}: ${KINDS[kind].detail(worker)}`),
    worker.refused > 0 && `${counted(worker.refused, "snapshot")} refused: ${worker.reason}`,
  ];
  const badge = {
    slow: worker.slow ? `${worker.slow.ratio.toFixed(1)}×` : "late",
    silent: worker.state,
    nonfinite: "NaN",
  };
  const note = kinds.map((kind) => badge[kind]).join(" ");
  return h(
    `div.tile.${kinds.at(-1) ?? ""}.${worker.worker.length + note.length > 8 ? "wide" : ""}`,
    {
      title: facts.filter(Boolean).join("\n"),
      dataset: { worker: worker.worker },
      style: { "--share": `${(100 * Math.abs(worker.value ?? 0)) / (largest || 1)}%` },
    },
    h("div", null, h("b", null, worker.worker), h("small", null, note)),
    h("span", null, number(worker.value)),
  );
}

function showControls(answer) {
  byId("worker-run-label").hidden = view.runs.length < 2;
  setOptions(
    byId("worker-run"),
    view.runs.map((run) => [run, run]),
    chosenRun(),
  );
  const keys = new Set(
    [...(answer?.timed ?? []), ...numericKeys(chosenRun()), answer?.key].filter(Boolean),
  );
  setOptions(
    byId("worker-key"),
    [...keys].slice(0, 2000).map((key) => [key, key]),
    view.key || answer?.key,
  );
  const iterations = (answer?.iterations ?? []).map(whole);
  const span =
    iterations.length > 1
      ? `iterations ${iterations[0]} to ${iterations.at(-1)}`
      : `iteration ${iterations[0]}`;
  const text = answer?.sealed
    ? `Workers' own values are no longer kept for ${span}.`
    : `Each worker's median over ${span}` +
      (answer?.extremes ? ", of which history has only the 8 lowest and the 8 highest values" : "");
  byId("worker-span").textContent = iterations.length ? text : answer ? "No results yet." : "";
  byId("worker-latest").hidden = view.until === null;
}

async function plot({ key, iterations, workers }) {
  const { theme } = document.documentElement.dataset;
  const lines = workers.map((worker) => [worker.worker, worker.values, kindsOf(worker)]);
  const look = JSON.stringify([key, iterations, lines, theme, byId("worker-plot").clientWidth]);
  if (look === plotted) return;
  byId("worker-title").textContent = key;
  // One trace for all workers of a kind: a thousand traces would take seconds to draw.
  const groups = Map.groupBy(workers.keys(), (place) => kindsOf(workers[place]).at(-1) ?? "");
  const traces = [...groups.keys()].sort().map((kind) => {
    const places = groups.get(kind);
    const tint = kind ? color(kind) : faded(color("run-0"), workers.length > 16 ? 0.3 : 0.7);
    const x = places.flatMap(() => [...iterations, null]);
    const y = places.flatMap((place) => [...workers[place].values, null]);
    const customdata = places.flatMap((place) => Array(iterations.length + 1).fill(place));
    const mode = kind || iterations.length < 3 ? "lines+markers" : "lines";
    return { ...line(x, y, tint, kind ? 2 : 1), mode, customdata, hoverinfo: "none" };
  });
  const xaxis = { fixedrange: true, showspikes: false, tickformat: ",d", ...wholeTicks(iterations) };
  await draw(byId("worker-plot"), traces, { hovermode: "closest", xaxis });
  plotted = look;
  explain(byId("worker-plot"), ([{ x, y, customdata }]) =>
    h(
      "div",
      null,
      h("b", null, number(y)),
      h("span.muted", null, `${label(workers[customdata])}, iteration ${whole(x)}`),
    ),
  );
}

byId("worker-run").onchange = ({ target }) => adjust({ of: target.value, key: "", until: null });
byId("worker-key").onchange = ({ target }) => adjust({ key: target.value });
byId("worker-latest").onclick = () => adjust({ until: null });
