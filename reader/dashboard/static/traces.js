// A chart's series as plotly.js traces and axes, and as lines for the cursor. Pure.
//
// series.js says what a series is; here each also has its `tint`. `look` is
// {x, from, to, log, widthPx, color(name)}.

import { faded } from "./palette.js";
import { extent } from "./picking.js";

const TIME_LABEL_PX = 90;
const MANY = 12; // Of lines, which are then drawn thinner.
const COUNT_SHARE = 0.13; // Of the height, for the strip that counts runs.

export const MARKS = {
  partial: { symbol: "circle-open", size: 7, words: "partial: workers are missing" },
  nonfinite: { symbol: "x", size: 8, words: "NaN or inf was logged" },
};

export function figure(series, look) {
  const scale = yScale(series, look.log);
  const range = xRange(series, look);
  const context = { ...look, ...scale, range, count: series.length };
  const layers = [bandTraces, lineTraces, markTraces, countTraces];
  const traces = layers.flatMap((layer) => series.flatMap((each) => layer(each, context)));
  const mostRuns = extent(series.map(({ curve }) => curve.count ?? []))[1];
  const layout = {
    xaxis: { ...xAxis(series, context), ...(mostRuns > 0 && { anchor: "y2" }) },
    yaxis: { ...yAxis(series, scale), domain: [mostRuns > 0 ? COUNT_SHARE + 0.07 : 0, 1] },
    ...(mostRuns > 0 && { yaxis2: countAxis(mostRuns) }),
    shapes: series.flatMap((each) => resumeLines(each, context)),
  };
  const lines = series.flatMap((each) => cursorLines(each, scale));
  return { traces, layout, lines, range, isLog: scale.isLog };
}

const toAxis = (xs, look) =>
  look.x === ":time" ? xs.map((seconds) => seconds && new Date(1000 * seconds)) : xs;

function xRange(series, { from, to }) {
  const placed = ({ curve, resumes }) => [curve.x, curve.nonfinite.x, resumes.map(({ x }) => x)];
  const [least, most] = extent(series.flatMap(placed));
  const [low, high] = [from ?? least, to ?? most];
  if (low < high) return [low, high];
  const middle = [low, high, 0].find(Number.isFinite);
  return [middle - 1, middle + 1];
}

function xAxis(series, look) {
  const range = toAxis(look.range, look);
  if (look.x === ":time")
    return { range, type: "date", nticks: Math.max(3, Math.floor(look.widthPx / TIME_LABEL_PX)) };
  const isShort = look.x === ":iteration" && look.range[1] - look.range[0] < 6;
  const hasPoints = series.some(({ curve }) => curve.x.length || curve.nonfinite.count);
  return {
    range,
    type: "linear",
    showticklabels: hasPoints || look.from !== null,
    ...(isShort && { dtick: 1 }), // Or there would be ticks between iterations.
  };
}

/** A chart with no value above 0 stays linear, since a log scale would leave it empty. */
function yScale(series, wantsLog) {
  const isLog = wantsLog && series.some(({ curve }) => curve.y.some((y) => y > 0));
  const edges = ({ low, high }) => [low, high];
  const lists = series.flatMap(({ curve }) => [curve.y, ...curve.bands.flatMap(edges)]);
  const size = (y) => (y > 0 ? y : isLog || !y ? null : -y);
  const [least, most] = extent(lists.map((list) => list.map(size)));
  return { isLog, least, most };
}

function yAxis(series, { isLog, least, most }) {
  return {
    type: isLog ? "log" : "linear",
    ...(isLog && logTicks(Math.log10(most) - Math.log10(least))),
    // A learning rate is known as 3e-4, not as 300µ.
    ...((isLog ? least : most) < 0.01 && { exponentformat: "e" }),
    showticklabels: series.some(({ curve }) => curve.y.length),
  };
}

/** Left to itself, plotly.js labels every digit of a decade, and the labels collide. */
function logTicks(decades) {
  if (decades > 2.5) return { dtick: Math.ceil(decades / 6) };
  return { minorloglabels: "complete", ...(decades > 0.6 && { dtick: "D2" }) };
}

const countAxis = (most) => ({
  domain: [0, COUNT_SHARE],
  range: [0, 1.1 * most],
  tickvals: [most],
  ticktext: [`n = ${most}`],
  ticklabelstandoff: 6,
  showgrid: false,
  zeroline: false,
});

/** On a log scale a value ≤ 0 is a gap. Otherwise the line would plunge off the chart. */
const drawable = (ys, { isLog }) => (isLog ? ys.map((y) => (y > 0 ? y : null)) : ys);

/** The rows of each stretch without gaps. */
export function stretches(values) {
  const found = [];
  values.forEach((value, row) => {
    if (value === null) return;
    if ((values[row - 1] ?? null) === null) found.push([]);
    found.at(-1).push(row);
  });
  return found;
}

function bandTraces({ curve, tint }, look) {
  const xs = curve.buckets?.x ?? curve.x;
  const fillcolor = faded(tint, curve.count ? 0.18 : look.count > 1 ? 0.08 : 0.13);
  return curve.bands.flatMap((band) => {
    const high = drawable(band.high, look);
    const low = band.low.map((y) => (y !== null && look.isLog ? Math.max(y, look.least) : y));
    const parts = stretches(low.map((y, row) => (high[row] === null ? null : y)));
    const outline = (out, back) =>
      parts.flatMap((rows) => [
        ...rows.map((row) => out[row]),
        ...rows.toReversed().map((row) => back[row]),
        null,
      ]);
    const [x, y] = [toAxis(outline(xs, xs), look), outline(low, high)];
    const style = { mode: "lines", fill: "toself", fillcolor, line: { width: 0 } };
    return parts.length ? [{ x, y, ...style, meta: { kind: "band" } }] : [];
  });
}

function lineTraces({ curve, tint, place, attempt }, look) {
  const x = toAxis(curve.x, look);
  const isEarlier = attempt !== undefined;
  const trace = (kind, values, color, width) => {
    const y = drawable(values, look);
    const line = { color, width, ...(isEarlier && { dash: "2px,3px" }) };
    const meta = { kind: isEarlier ? `earlier ${kind}` : kind, place };
    const whole = { x, y, mode: "lines", line, customdata: curve.iteration, meta };
    // A point between two gaps has no line to show it.
    const lone = stretches(y).flatMap((rows) => (rows.length === 1 ? rows : []));
    const dots = { x: lone.map((row) => x[row]), y: lone.map((row) => y[row]) };
    const style = { mode: "markers", marker: { color, size: 6 }, cliponaxis: look.from !== null };
    return lone.length ? [whole, { ...dots, ...style, meta: { kind: "dots", place } }] : [whole];
  };
  const isCrowded = look.count > MANY;
  if (!curve.smoothed)
    return trace("line", curve.y, tint, isCrowded || curve.buckets?.size > 1 ? 1.1 : 1.8);
  return [
    ...trace("line", curve.y, faded(tint, isCrowded ? 0.08 : 0.3), 1.1),
    ...trace("smoothed", curve.smoothed, tint, isCrowded ? 1.1 : 2),
  ];
}

/** A mark whose value a log scale hides lies at the bottom. */
const markHeights = (marks, { isLog, least }) =>
  marks.y.map((y) => (isLog ? Math.max(y, least) : (y ?? 1)));

const markKinds = (curve) => Object.keys(MARKS).filter((kind) => curve[kind].count);

function markTraces({ curve, place }, look) {
  return markKinds(curve).map((kind) => {
    const { symbol, size } = MARKS[kind];
    const width = kind === "partial" ? 1.5 : 0;
    return {
      x: toAxis(curve[kind].x, look),
      y: markHeights(curve[kind], look),
      meta: { kind, place },
      mode: "markers",
      marker: { symbol, size, color: look.color(kind), line: { width } },
      cliponaxis: false,
    };
  });
}

function countTraces({ curve, tint, place }, look) {
  if (!curve.count) return [];
  const line = { color: tint, width: 1, shape: "hvh" };
  const style = { mode: "lines", line, fill: "tozeroy", fillcolor: faded(tint, 0.12 / look.count) };
  const meta = { kind: "count", place };
  return [{ x: toAxis(curve.x, look), y: curve.count, yaxis: "y2", ...style, meta }];
}

function resumeLines({ resumes, tint }, look) {
  const [low, high] = look.range;
  const xs = resumes.map(({ x }) => x).filter((x) => x >= low && x <= high);
  const line = { color: look.count > 1 ? tint : look.color("muted"), width: 1, dash: "4px,3px" };
  const upright = { type: "line", yref: "paper", y0: 0, y1: 1, line };
  return toAxis(xs, look).map((x) => ({ ...upright, x0: x, x1: x }));
}

/** `points` is the curve or the marks that a line's rows are of. */
function cursorLines(series, scale) {
  const { curve, tint, attempt } = series;
  const line = (kind, points, y, rest) => {
    // Where it runs along the run as it stands, that is what is meant.
    const handicapPx = (rest?.handicapPx ?? 0) + (attempt === undefined ? 0 : 1);
    const id = `${kind} ${series.id}`;
    return { id, kind, series, tint, points, x: points.x, y, ...rest, handicapPx };
  };
  const echo = { isEcho: true, handicapPx: 6 };
  const dots = { isDots: true, handicapPx: 2 };
  return [
    line("line", curve, drawable(curve.smoothed ?? curve.y, scale)),
    ...(curve.smoothed ? [line("raw", curve, drawable(curve.y, scale), echo)] : []),
    ...markKinds(curve).map((k) => line(k, curve[k], markHeights(curve[k], scale), dots)),
  ];
}
