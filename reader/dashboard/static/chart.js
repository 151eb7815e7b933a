// One key's chart, with a curve for each run.

import { fill, h, number, swatch, whole } from "./dom.js";
import { color, draw, erase, explain, faded, line, tintOf, wholeTicks } from "./plot.js";
import { adjust, go, link, view } from "./view.js";

const MARK_REACH_PX = 8;
const TIME_LABEL_PX = 90;
const MARKS = {
  partial: { symbol: "circle-open", size: 7, words: "partial: workers are missing" },
  nonfinite: { symbol: "x", size: 8, words: "NaN or inf was logged" },
};

export const CLOCKS = {
  ":iteration": "iteration",
  ":time": "wall time",
  ":elapsed": "elapsed seconds",
};

export class Chart {
  constructor(key) {
    this.key = key;
    this.parts = []; // For each run: {run, place, curve, resumes}.
    this.value = h("span.value");
    this.plot = h("div.plot");
    this.notes = h("footer");
    const header = h("header", null, h("h3", { title: key }, key), this.value);
    this.element = h("article.card", { dataset: { key } }, header, this.plot, this.notes);
  }

  /** `latest` has a value for each run, undefined where it lacks this key. */
  showLatest(latest) {
    const values = latest.map((value, place) => {
      const tone = typeof value === "string" ? "nonfinite" : "";
      return (
        value !== undefined &&
        h(`span.${tone}`, null, latest.length > 1 && swatch(place), number(value))
      );
    });
    fill(this.value, values);
  }

  async draw() {
    const { parts } = this;
    const scale = yScale(parts);
    const layers = [bandTraces, lineTraces, markTraces];
    await draw(
      this.plot,
      layers.flatMap((layer) => parts.flatMap((part) => layer(part, scale))),
      {
        hovermode: "x",
        hoverdistance: -1,
        xaxis: xAxis(parts, this.plot.clientWidth),
        yaxis: yAxis(parts, scale),
        shapes: parts.flatMap(resumeLines),
      },
    );
    fill(this.notes, notes(parts, scale));
    this.#listen();
  }

  erase() {
    erase(this.plot);
  }

  #listen() {
    const { plot } = this;
    explain(plot, (points, event) => describe(this.parts, near(points, event)));
    for (const name of ["plotly_click", "plotly_relayout"]) plot.removeAllListeners(name);
    plot.on("plotly_click", ({ points, event }) => {
      const point = near(points, event).at(-1);
      if (!point) return;
      const { run } = this.parts.find(({ place }) => place === point.data.meta.place);
      const of = view.runs.length > 1 ? run : "";
      go(link({ tab: "workers", of, key: this.key, until: point.customdata }));
    });
    plot.on("plotly_relayout", (change) => {
      const ends = [change["xaxis.range[0]"], change["xaxis.range[1]"]];
      if (!ends.includes(undefined)) adjust({ from: fromAxis(ends[0]), to: fromAxis(ends[1]) });
    });
  }
}

/** plotly.js gives the nearest point of each trace, however far. A mark counts only close by. */
function near(points, event) {
  const pointer = event.clientX - event.target.getBoundingClientRect().left;
  const isClose = (point) => Math.abs(point.xaxis.d2p(point.x) - pointer) <= MARK_REACH_PX;
  return points
    .filter((point) => point.data.meta.kind === "line" || isClose(point))
    .sort((a, b) => a.curveNumber - b.curveNumber);
}

const toAxis = (xs) => (view.x === ":time" ? xs.map((seconds) => new Date(1000 * seconds)) : xs);

function fromAxis(end) {
  if (view.x !== ":time") return Number(end.toPrecision(10));
  const [day, clock = "00:00"] = end.split(" "); // In local time, and without trailing zeros.
  return new Date(`${day}T${clock.includes(":") ? clock : `${clock}:00`}`) / 1000;
}

function xAxis(parts, widthPx) {
  const isZoomed = view.from !== null && view.to !== null;
  const range = isZoomed ? { range: toAxis([view.from, view.to]) } : { autorange: true };
  if (view.x === ":time")
    return { ...range, type: "date", nticks: Math.max(3, Math.floor(widthPx / TIME_LABEL_PX)) };
  const placed = ({ curve, resumes }) => [curve.x, curve.nonfinite.x, resumes.map(({ x }) => x)];
  const xs = isZoomed ? [view.from, view.to] : parts.map(placed).flat(2);
  return {
    ...range,
    type: "linear",
    showticklabels: xs.length > 0,
    ...(view.x === ":iteration" && wholeTicks(xs)),
  };
}

/** A chart with no value above 0 stays linear, since a log scale would leave it empty. */
function yScale(parts) {
  const lines = parts.flatMap(({ curve }) => curve.y);
  const edges = parts.flatMap(({ curve }) => curve.bands.flatMap((b) => [...b.low, ...b.high]));
  const isLog = view.log && lines.some((y) => y > 0);
  const sizes = [...lines, ...edges].map((y) => (isLog ? y : Math.abs(y))).filter((y) => y > 0);
  return { isLog, least: Math.min(...sizes), most: Math.max(...sizes) };
}

function yAxis(parts, { isLog, least, most }) {
  return {
    type: isLog ? "log" : "linear",
    ...(isLog && logTicks(Math.log10(most) - Math.log10(least))),
    // A learning rate is known as 3e-4, not as 300µ.
    ...((isLog ? least : most) < 0.01 && { exponentformat: "e" }),
    showticklabels: parts.some(({ curve }) => curve.y.length),
  };
}

/** Left to itself, plotly.js labels every digit of a decade, and the labels collide. */
function logTicks(decades) {
  if (decades > 2.5) return { dtick: Math.ceil(decades / 6) };
  return { minorloglabels: "complete", ...(decades > 0.6 && { dtick: "D2" }) };
}

/** On a log scale a value ≤ 0 is a gap. Otherwise the line would plunge off the chart. */
const drawable = (ys, { isLog }) => (isLog ? ys.map((y) => (y > 0 ? y : null)) : ys);

/** An exponential moving average, corrected for its start. */
function smoothed(values, weight) {
  let mean = 0;
  let total = 0;
  return values.map((value) => {
    if (value === null) return null;
    total = weight * total + 1;
    mean += (value - mean) / total;
    return mean;
  });
}

function bandTraces({ curve, place }) {
  const fillcolor = faded(tintOf(place), view.runs.length > 1 ? 0.08 : 0.13);
  return curve.bands.flatMap(({ low, high }) => {
    const rows = [...low.keys()].filter((row) => low[row] !== null && high[row] !== null);
    const x = toAxis(rows.map((row) => curve.buckets.x[row]));
    const edge = (values) => ({
      ...line(
        x,
        smoothed(
          rows.map((row) => values[row]),
          view.smooth,
        ),
        fillcolor,
        0,
      ),
      mode: "lines",
    });
    return rows.length ? [edge(low), { ...edge(high), fill: "tonexty", fillcolor }] : [];
  });
}

function lineTraces({ curve, place }, scale) {
  const tint = tintOf(place);
  const width = view.smooth || curve.buckets.size > 1 ? 1.1 : 1.8;
  const raw = line(
    toAxis(curve.x),
    drawable(curve.y, scale),
    view.smooth ? faded(tint, 0.3) : tint,
    width,
  );
  Object.assign(raw, {
    hoverinfo: "none",
    customdata: curve.iteration,
    meta: { kind: "line", place },
  });
  const { x, mean } = curve.buckets;
  return view.smooth
    ? [raw, line(toAxis(x), drawable(smoothed(mean, view.smooth), scale), tint, 2)]
    : [raw];
}

/** A mark whose value a log scale hides lies at the bottom. */
function markTraces({ curve, place }, { isLog, least }) {
  return Object.entries(MARKS)
    .filter(([kind]) => curve[kind].count)
    .map(([kind, { symbol, size }]) => ({
      x: toAxis(curve[kind].x),
      y: curve[kind].y.map((y) => (isLog ? Math.max(y, least) : (y ?? 1))),
      customdata: curve[kind].iteration,
      meta: { kind, place },
      mode: "markers",
      marker: { symbol, size, color: color(kind), line: { width: kind === "partial" ? 1.5 : 0 } },
      cliponaxis: false,
      hoverinfo: "none",
    }));
}

function resumeLines({ resumes, place }) {
  const isShown = ({ x }) => x >= (view.from ?? -Infinity) && x <= (view.to ?? Infinity);
  const line = {
    color: view.runs.length > 1 ? tintOf(place) : color("muted"),
    width: 1,
    dash: "4px,3px",
  };
  return toAxis(resumes.filter(isShown).map(({ x }) => x)).map((x) => ({
    type: "line",
    x0: x,
    x1: x,
    yref: "paper",
    y0: 0,
    y1: 1,
    line,
  }));
}

function notes(parts, { isLog }) {
  const total = (kind) => parts.reduce((sum, { curve }) => sum + curve[kind].count, 0);
  const bands = new Set(parts.flatMap(({ curve }) => curve.bands.map(({ label }) => label)));
  const resumes = parts.flatMap(({ resumes }) => resumes.map(({ iteration }) => whole(iteration)));
  const isEmpty = !parts.some(({ curve }) => curve.y.length || curve.nonfinite.count);
  const lacksLogs = view.log && parts.some(({ curve }) => curve.y.some((y) => y <= 0));
  return [
    isEmpty &&
      h("span", null, view.x.startsWith(":") ? "no values here" : "no iteration has both keys"),
    bands.size > 0 && h("span", null, [...bands].join(", ")),
    total("partial") > 0 && h("span.partial", null, `○ ${whole(total("partial"))} partial`),
    total("nonfinite") > 0 &&
      h("span.nonfinite", null, `× ${whole(total("nonfinite"))} with NaN or inf`),
    resumes.length > 0 &&
      h(
        "span",
        null,
        resumes.length > 1 ? `┊ ${resumes.length} resumes` : `┊ resumed from ${resumes[0]}`,
      ),
    lacksLogs && h("span", null, isLog ? "values ≤ 0 are hidden" : "linear: no value is above 0"),
    h("span.axis", null, view.x.startsWith(":") ? CLOCKS[view.x] : view.x),
  ];
}

function describe(parts, points) {
  const rows = points.map((point) => {
    const { kind, place } = point.data.meta;
    const { run, curve } = parts.find((part) => part.place === place);
    const at = `iteration ${whole(point.customdata)}`;
    if (kind !== "line") return h(`div.${kind}`, null, `${at}: ${MARKS[kind].words}`);
    const bands =
      curve.buckets.size > 1 ? [] : curve.bands.filter(({ low }) => low[point.pointIndex] !== null);
    const edges = bands.map(({ label, low, high }) =>
      h(
        "div.muted",
        null,
        `${label}: ${number(low[point.pointIndex])} to ${number(high[point.pointIndex])}`,
      ),
    );
    const name = view.runs.length > 1 && `${run}, `;
    return [
      h("div", null, swatch(place), h("b", null, number(point.y)), h("span.muted", null, name, at)),
      ...edges,
    ];
  });
  return [...rows, h("div.hint", null, "Click for each worker's value. Drag to zoom.")];
}
