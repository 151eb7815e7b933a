// A chart's numbers as CSV. Pure.

// Where a spreadsheet may start a formula. It is the rule of `runfold export`.
const FORMULA = /(?:^|(?<=[;\t]))(?=\s*[=+\-@＝＋－＠'])|^(?=[\t\r\n])/g;

function cell(value) {
  if (typeof value !== "string") return String(value ?? "");
  const text = value.replace(FORMULA, "'");
  return /[",\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

export const csv = (rows) => rows.map((row) => `${row.map(cell).join(",")}\r\n`).join("");

/**
 * The headings, and a row for each point of each series from `from` to `to`. The series must have
 * every point. `xName` heads the x-axis, unless that is the iteration.
 */
export function rowsOf(key, series, { x, from, to }, xName) {
  const has = (name) => series.some(({ curve }) => curve[name]);
  const bands = [...new Set(series.flatMap(({ curve }) => curve.bands.map(({ label }) => label)))];
  const edge = (label, side) => [
    `${has("smoothed") ? "smoothed " : ""}${label} ${side}`,
    ({ curve, row }) => curve.bands.find((band) => band.label === label)?.[side][row],
  ];
  const columns = [
    [has("count") ? "group" : "run", ({ run, label }) => run ?? label],
    series.some(({ attempt }) => attempt !== undefined) && ["earlier attempt", (p) => p.attempt],
    has("iteration") && ["iteration", (point) => point.iteration],
    (x !== ":iteration" || !has("iteration")) && [xName, (point) => point.x],
    [key, ({ curve, row }) => curve.y[row]],
    has("smoothed") && ["smoothed", ({ curve, row }) => curve.smoothed?.[row]],
    ...bands.flatMap((label) => [edge(label, "low"), edge(label, "high")]),
    has("count") && ["runs", ({ curve, row }) => curve.count?.[row]],
    ["note", (point) => point.note],
  ].filter(Boolean);
  const isShown = (point) => point.x >= (from ?? -Infinity) && point.x <= (to ?? Infinity);
  const points = series.flatMap(pointsOf).filter(isShown);
  return [
    columns.map(([heading]) => heading),
    ...points.map((point) => columns.map(([, value]) => value(point))),
  ];
}

/** An iteration with no finite value is a point too, which has no `row`. */
function pointsOf({ run, label, attempt, curve }) {
  const [partial, spoiled, valued] = [curve.partial, curve.nonfinite, curve].map(
    ({ iteration }) => new Set(iteration),
  );
  const point = (x, iteration, row) => {
    const notes = [partial.has(iteration) && "partial", spoiled.has(iteration) && "NaN or inf"];
    const note = notes.filter(Boolean).join(" and ");
    return { run, label, attempt, curve, x, iteration, row, note };
  };
  const blanks = (curve.nonfinite.iteration ?? []).flatMap((iteration, place) =>
    valued.has(iteration) ? [] : point(curve.nonfinite.x[place], iteration),
  );
  const points = curve.x.map((x, row) => point(x, curve.iteration?.[row], row));
  return blanks.length ? points.concat(blanks).sort((a, b) => a.iteration - b.iteration) : points;
}
