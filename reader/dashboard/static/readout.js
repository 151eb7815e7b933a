// A chart in words: its tooltip, and the notes below it.

import { counted, exact, h, moment, some, swatch, whole } from "./dom.js";
import { beside, extent } from "./picking.js";
import { MARKS } from "./traces.js";

const MOST_OTHERS = 7;
const MOST_NAMED = 3;
const TOOTH_PX = 6; // Buckets wider than this look like a pattern in the data.

export const CLOCKS = {
  ":iteration": "iteration",
  ":time": "wall time",
  ":elapsed": "elapsed seconds",
};

export const axisName = (x) => (Object.hasOwn(CLOCKS, x) ? CLOCKS[x] : x);

/** The point in full, and then the nearest other lines at its x. */
export function describe(point, lines, x) {
  const { series } = point.line;
  const rivals = lines.filter((line) => line.kind === "line" && line.series !== series);
  const others = beside(rivals, point);
  const here = where(point, x);
  const row = (other) =>
    h("div.other", null, value(other, true), where(other, x) !== here && muted(where(other, x)));
  return [
    h("div.point", null, details(point, here, rivals.length > 0)),
    ...others.slice(0, MOST_OTHERS).map(row),
    others.length > MOST_OTHERS &&
      h("div.muted", null, `and ${whole(others.length - MOST_OTHERS)} more`),
  ];
}

const muted = (text) => h("span.muted", null, ` ${text}`);

function where({ line: { points }, row }, x) {
  const at = points.x[row];
  const onAxis = x === ":time" ? moment(at) : `${axisName(x)} ${exact(at)}`;
  if (!points.iteration) return onAxis;
  const iteration = `iteration ${whole(points.iteration[row])}`;
  return x === ":iteration" ? iteration : `${onAxis}, ${iteration}`;
}

function value({ line: { series, points }, row }, isNamed) {
  return [
    swatch(series.place),
    h("b", null, exact(points.y[row])),
    isNamed && ` ${series.label}`,
    points.count && muted(`(mean of ${counted(points.count[row], "run")})`),
  ];
}

function details(point, here, isOneOfMany) {
  const { kind, series, points } = point.line;
  const { row } = point;
  const isNamed = isOneOfMany || !series.run;
  const isMarked = (mark) =>
    mark === kind || series.curve[mark].iteration?.includes(points.iteration?.[row]);
  const marks = Object.keys(MARKS).filter(isMarked);
  // A NaN's mark has the height of an earlier value, which is not its own.
  const head = kind === "nonfinite" ? [swatch(series.place), series.label] : value(point, isNamed);
  const bands = points.buckets?.size > 1 ? [] : (points.bands ?? []);
  const edges = ({ label, low, high }) =>
    low[row] !== null &&
    `${points.smoothed ? "smoothed " : ""}${label}: ${exact(low[row])} to ${exact(high[row])}`;
  const facts = [
    !marks.length && here,
    points.smoothed && `smoothed: ${exact(points.smoothed[row])}`,
    ...bands.map(edges),
  ];
  return [
    h("div", null, head),
    marks.map((mark) => h(`div.${mark}`, null, `${here}: ${MARKS[mark].words}`)),
    facts.filter(Boolean).map((fact) => h("div.muted", null, fact)),
  ];
}

/** As [text, tone] pairs: all that is on the chart but is no line, and all that is left off it. */
export function notes(series, { x, log, isLog, from, widthPx }) {
  const total = (kind) => series.reduce((sum, { curve }) => sum + curve[kind].count, 0);
  const bands = new Set(series.flatMap(({ curve }) => curve.bands.map(({ label }) => label)));
  const resumes = series.flatMap(({ resumes }) => resumes.map(({ iteration }) => whole(iteration)));
  const isBlank = ({ curve }) => !curve.y.length && !curve.nonfinite.count;
  const blank = series.filter((each) => isBlank(each) && each.attempt === undefined);
  const earlier = series.filter((each) => !isBlank(each) && each.attempt !== undefined);
  const isKeyed = !Object.hasOwn(CLOCKS, x) && from === null;
  const lack = isKeyed ? `no iteration has both this and ${x}` : "no values here";
  const whose = blank.length < series.length && some(blank.map(({ label }) => label), MOST_NAMED);
  const [fewest, most] = extent(series.map(({ curve }) => curve.count ?? []));
  const lacksLogs = log && series.some(({ curve }) => curve.y.some((y) => y !== null && y <= 0));
  const hasTeeth = ({ curve: { buckets } }) =>
    buckets?.size > 1 && widthPx / buckets.x.length > TOOTH_PX;
  return [
    [blank.length > 0 && (whose ? `${whose}: ${lack}` : lack)],
    [[...bands].join(", ")],
    [most > 0 && `n: ${fewest < most ? `${fewest} to ` : ""}${counted(most, "run")} at a point`],
    [series.some(({ curve }) => curve.is_averaged) && "neighbours averaged: zoom in for each point"],
    [series.some(hasTeeth) && "neighbours' lowest and highest: zoom in for each point"],
    [total("partial") > 0 && `○ ${whole(total("partial"))} partial`, "partial"],
    [total("nonfinite") > 0 && `× ${whole(total("nonfinite"))} with NaN or inf`, "nonfinite"],
    [resumes.length === 1 && `┊ resumed from ${resumes[0]}`],
    [resumes.length > 1 && `┊ ${whole(resumes.length)} resumes`],
    [earlier.length > 0 && `⋯ ${counted(earlier.length, "earlier attempt")}`],
    [lacksLogs && (isLog ? "values ≤ 0 are hidden" : "linear: no value is above 0")],
  ].filter(([text]) => text);
}
