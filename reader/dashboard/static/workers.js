// The workers tab, and its findings in brief above the other tabs.

import { get, job } from "./api.js";
import { numericKeys } from "./catalogs.js";
import { Cursor } from "./cursor.js";
import { byId, exact, fill, h, setOptions, whole } from "./dom.js";
import { chips, verdicts } from "./findings.js";
import { faded } from "./palette.js";
import { color, draw, frameOf, line, wholeTicks } from "./plot.js";
import { label, showTiles, toneOf } from "./tiles.js";
import { adjust, chosenRun, go, link, view } from "./view.js";

const ASIDE_EVERY_MS = 4000; // While another tab is open.

let shown = null; // {run, start, until, asked, answer, at}.
let readable = [];
let plotted = "";

/** The iterations on show: up to a point that was clicked, or those of the zoom. */
function span() {
  const iteration = (x, round) =>
    x === null ? null : Math.min(Math.max(round(x), 0), Number.MAX_SAFE_INTEGER);
  const [from, to] = view.x === ":iteration" ? [view.from, view.to] : [null, null];
  return { start: iteration(from, Math.ceil), until: iteration(view.until ?? to, Math.floor) };
}

function spanInWords({ start, until }) {
  if (until === null) return start ? ` from iteration ${whole(start)} on` : "";
  return ` in iterations ${whole(start ?? 0)} to ${whole(until)}`;
}

export function showWorkers(summaries) {
  readable = summaries.filter(({ error }) => !error).map(({ run }) => run);
  if (!readable.includes(shown?.run)) shown = null;
  showAnswer();
  fetchWorkers();
}

const fetchWorkers = job("workers", async () => {
  const isOpen = view.tab === "workers";
  const query = { run: chosenRun(), ...span(), ...(isOpen && { key: view.key }) };
  const asked = JSON.stringify(query);
  if (!readable.includes(query.run)) return;
  if (!isOpen && shown?.asked === asked && performance.now() - shown.at < ASIDE_EVERY_MS) return;
  // The first charts come first: this would take the processor from them.
  const isLoading =
    document.querySelector("#groups .card") && !document.querySelector("#groups .js-plotly-plot");
  if (view.tab === "charts" && (isLoading || !byId("groups").hasChildNodes())) return;
  shown = { ...query, asked, answer: await get("workers", query), at: performance.now() };
  showAnswer();
});

const showAnswer = job("worker view", async () => {
  const answer = shown?.run === chosenRun() ? shown.answer : null;
  const workers = answer?.workers ?? [];
  const href = link({ tab: "workers", key: "", until: null });
  const whose = view.runs.length > 1 && ` of ${chosenRun()}`;
  fill(byId("findings"), view.tab !== "workers" && chips(answer?.findings ?? [], href, whose));
  if (view.tab !== "workers") return;
  fill(byId("verdicts"), answer && verdicts(answer, spanInWords(shown)));
  showTiles(workers, answer?.iterations);
  showControls(answer);
  byId("worker-card").hidden = !workers.some(({ value }) => value !== null);
  if (!byId("worker-card").hidden) await plot(answer);
});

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
  const range =
    iterations.length > 1
      ? `iterations ${iterations[0]} to ${iterations.at(-1)}`
      : `iteration ${iterations[0]}`;
  const text = answer?.sealed
    ? `Workers' own values are no longer kept for ${range}.`
    : `Each worker's median over ${range}` +
      (answer?.extremes ? ", of which history has only the 8 lowest and the 8 highest values" : "");
  byId("worker-span").textContent = iterations.length ? text : answer ? "No results yet." : "";
  byId("worker-latest").hidden = !spanInWords(span());
}

async function plot({ key, iterations, workers }) {
  const { theme } = document.documentElement.dataset;
  const lines = workers.map((worker) => [worker.worker, worker.values, toneOf(worker)]);
  const look = JSON.stringify([key, iterations, lines, theme, byId("worker-plot").clientWidth]);
  if (look === plotted) return;
  byId("worker-title").textContent = key;
  // One trace for all workers of a kind: a thousand traces would take seconds to draw.
  const groups = Map.groupBy(workers.keys(), (place) => toneOf(workers[place]));
  const traces = [...groups.keys()].sort().map((kind) => {
    const places = groups.get(kind);
    const tint = kind ? color(kind) : faded(color("run-0"), workers.length > 16 ? 0.3 : 0.7);
    const x = places.flatMap(() => [...iterations, null]);
    const y = places.flatMap((place) => [...workers[place].values, null]);
    const mode = kind || iterations.length < 3 ? "lines+markers" : "lines";
    return { ...line(x, y, tint, kind ? 2 : 1), mode };
  });
  const xaxis = { tickformat: ",d", ...wholeTicks(iterations) };
  await draw(byId("worker-plot"), traces, { xaxis });
  plotted = look;
  const own = (worker) => {
    const tint = color(toneOf(worker) || "run-0");
    return { id: label(worker), x: iterations, y: worker.values, tint };
  };
  cursor.show(`${key} of each worker`, workers.map(own), frameOf(byId("worker-plot")));
}

const cursor = new Cursor(byId("worker-plot"), {
  describe: ({ line: { id, x, y }, row }) =>
    h(
      "div",
      null,
      h("b", null, exact(y[row])),
      h("span.muted", null, ` ${id}, iteration ${whole(x[row])}`),
    ),
});

byId("worker-run").onchange = ({ target }) => adjust({ of: target.value, key: "", until: null });
byId("worker-key").onchange = ({ target }) => adjust({ key: target.value });
byId("worker-latest").onclick = () => go(link({ until: null, from: null, to: null }));
