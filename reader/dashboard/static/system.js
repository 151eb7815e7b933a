// The system tab: a chart for each kind of reading, and each host's newest.

import { get, job } from "./api.js";
import { Cursor } from "./cursor.js";
import { byId, counted, duration, exact, fill, h, moment, number, table, whole } from "./dom.js";
import { faded } from "./palette.js";
import { extent } from "./picking.js";
import { color, draw, erase, frameOf, line } from "./plot.js";
import { adjust, chosenRun, view } from "./view.js";

const EVERY_MS = 5000;
const COLORS = 8;
const MOST_WITH_GPUS = 4; // Hosts whose GPUs are listed one by one.

let shown = null; // {asked, answer, at}.
let drawn = "";
const cursors = new WeakMap(); // Of each plot.

const query = () => ({ run: chosenRun(), host: view.host });

export function showSystem(summaries) {
  if (view.tab !== "system") return;
  if (document.activeElement !== byId("host-filter")) byId("host-filter").value = view.host;
  const isReadable = summaries.some(({ run, error }) => run === chosenRun() && !error);
  if (!isReadable) shown = null;
  else if (shown?.asked !== JSON.stringify(query()) || performance.now() - shown.at > EVERY_MS)
    fetchSystem();
  showAnswer();
}

const fetchSystem = job("system", async () => {
  const asked = query();
  const answer = await get("system", asked);
  shown = { asked: JSON.stringify(asked), answer, at: performance.now() };
  showAnswer();
});

function amount(value, unit) {
  if (value == null) return "–";
  if (unit[0] !== "B") return `${number(Math.round(value))}${unit === "%" ? "" : " "}${unit}`;
  // In powers of 1,000, as plotly.js labels the axes.
  const power = Math.min(4, Math.floor(Math.log10(Math.max(value, 1)) / 3));
  const prefix = ["", "k", "M", "G", "T"][power];
  return `${(value / 1000 ** power).toFixed(power ? 1 : 0)} ${prefix}${unit}`;
}

const row = (cells) =>
  h(
    "tr",
    null,
    cells.map((cell) => h("td", null, cell)),
  );

const showAnswer = job("system view", async () => {
  const { measures = [], hosts = [], count } = shown?.answer ?? {};
  const which = hosts.length < count ? `${whole(hosts.length)} of ` : "";
  const whose = view.runs.length > 1 ? ` of ${chosenRun()}` : "";
  byId("host-count").textContent = count ? which + counted(count, "host") + whose : "";
  const none = "No system readings. Workers take them every 15 s, unless watch is false.";
  fill(
    byId("hosts"),
    count === 0 && h("p.placeholder", null, none),
    hosts.length > 0 && hostTable(measures, hosts),
    hosts.length <= MOST_WITH_GPUS && gpuTable(hosts),
  );
  await plot(measures, hosts);
});

function hostTable(measures, hosts) {
  const rows = hosts.map(({ host, times, curves, concerns }) =>
    row([
      [host, concerns.map((text) => h("span.chip.nonfinite", null, text))].flat(),
      `${duration(Math.max(0, Date.now() / 1000 - times.at(-1)))} ago`,
      ...measures.map(({ unit }, place) => amount(curves[place].at(-1), unit)),
    ]),
  );
  return table(["Host", "Read", ...measures.map(({ title }) => title)], rows);
}

function gpuTable(hosts) {
  const rows = hosts.flatMap(({ host, gpus }) =>
    gpus.map((gpu) =>
      row([
        `${host}, GPU ${gpu.index}`,
        amount(gpu.load_percent, "%"),
        `${amount(gpu.memory_used_bytes, "B")} of ${amount(gpu.memory_total_bytes, "B")}`,
        amount(gpu.temperature_c, "°C"),
        amount(gpu.power_w, "W"),
        gpu.throttled?.join(", ") || "–",
        number(gpu.ecc_errors),
      ]),
    ),
  );
  const headings = ["GPU", "Load", "Memory", "Heat", "Power", "Throttled by", "ECC errors"];
  return rows.length > 0 && table(headings, rows);
}

async function plot(measures, hosts) {
  const grid = byId("host-charts");
  const { theme } = document.documentElement.dataset;
  const look = JSON.stringify([measures, hosts, theme, grid.clientWidth]);
  if (look === drawn || view.tab !== "system") return;
  const titles = measures.map(({ title }) => title);
  if (titles.join() !== [...grid.children].map(({ dataset }) => dataset.measure).join()) {
    grid.querySelectorAll(".plot").forEach(erase);
    const card = (measure) =>
      h(
        "article.card",
        { dataset: { measure } },
        h("header", null, h("h3", null, measure)),
        h("div.plot"),
      );
    grid.replaceChildren(...titles.map(card));
  }
  const tint = ({ concerns }, at) => {
    if (hosts.length <= COLORS) return color(`run-${at}`);
    return concerns.length ? color("nonfinite") : faded(color("run-0"), 0.35);
  };
  const [first, last] = extent(hosts.map(({ times }) => times));
  const range = first < last ? [first, last] : [first - 1, first + 1];
  const dates = (times) => times.map((time) => new Date(1000 * time));
  for (const [place, { title, unit }] of measures.entries()) {
    const element = grid.children[place].querySelector(".plot");
    const lines = hosts.map((host, at) => {
      return { id: host.host, x: host.times, y: host.curves[place], tint: tint(host, at), unit };
    });
    const traces = lines.map(({ x, y, tint }) => ({ ...line(dates(x), y, tint, 1.5), cliponaxis: false }));
    const xaxis = { type: "date", range: dates(range), nticks: 4 };
    await draw(element, traces, { xaxis, yaxis: { rangemode: "tozero", ticksuffix: unit } });
    if (!cursors.has(element)) cursors.set(element, new Cursor(element, { describe }));
    cursors.get(element).show(`${title} of each host`, lines, frameOf(element, range));
  }
  drawn = look;
}

const describe = ({ line: { id, x, y, unit }, row }) =>
  h(
    "div",
    null,
    h("b", null, `${exact(y[row])} ${unit}`),
    h("span.muted", null, ` ${id}, ${moment(x[row])}`),
  );

byId("host-filter").oninput = ({ target }) => adjust({ host: target.value });
