// Which point of a plot someone means, and which stretch of its x-axis. Pure.
//
// A frame is a plot's area: {width, height, x: [low, high], y: [low, high], isLog}, with `y` in
// powers of ten on a log scale. A line is {x, y}, with null in `y` where nothing is drawn.

const REACH_PX = 12;
const ON_POINT_PX = 5;
const SPIKE_PX = 20;

/** The line with `left` and `top` in pixels, and the `rows` that lie within the frame. */
export function placed(line, { width, height, x: [x0, x1], y: [y0, y1], isLog }) {
  const left = line.x.map((x) => (width * (x - x0)) / (x1 - x0));
  const top = line.y.map((y) =>
    y === null ? NaN : (height * (y1 - (isLog ? Math.log10(y) : y))) / (y1 - y0),
  );
  const isInside = (row) => left[row] > -0.5 && left[row] < width + 0.5 && isFinite(top[row]);
  return { ...line, left, top, rows: [...left.keys()].filter(isInside) };
}

export const xAt = ({ width, x: [low, high] }, left) => low + ((high - low) * left) / width;

/** The {line, row} for a pointer, of the placed line that passes nearest. */
export function pick(lines, left, top) {
  const drawn = lines.filter(({ rows }) => rows.length);
  const line = least(drawn, (each) => distance(each, left, top) + (each.handicapPx ?? 0));
  return line && { line, row: rowAt(line, left, top) };
}

function distance(line, left, top) {
  let nearest = Infinity;
  for (const row of line.rows) {
    const [x, y] = [line.left[row] - left, line.top[row] - top];
    const isJoined = !line.isDots && isFinite(line.top[row + 1]);
    const dx = isJoined ? line.left[row + 1] - line.left[row] : 0;
    const dy = isJoined ? line.top[row + 1] - line.top[row] : 0;
    const along = Math.min(Math.max(-(x * dx + y * dy) / (dx * dx + dy * dy) || 0, 0), 1);
    nearest = Math.min(nearest, (x + along * dx) ** 2 + (y + along * dy) ** 2);
  }
  return Math.sqrt(nearest);
}

/** The point that the pointer is on; else a spike within reach; else the one at its x. */
function rowAt(line, left, top) {
  const across = (row) => Math.abs(line.left[row] - left);
  const away = (row) => Math.hypot(across(row), line.top[row] - top);
  const nearest = least(line.rows, away);
  if (away(nearest) <= ON_POINT_PX) return nearest;
  const spikes = line.rows.filter((row) => across(row) <= REACH_PX && isSpike(line.top, row));
  return least(spikes, away) ?? least(line.rows, across);
}

function isSpike(tops, row) {
  const [before, after] = [tops[row] - tops[row - 1], tops[row] - tops[row + 1]];
  return before * after > 0 && Math.min(Math.abs(before), Math.abs(after)) >= SPIKE_PX;
}

export const rowNear = (line, x) => least(line.rows, (row) => Math.abs(line.x[row] - x));

/** The points of those `lines` that reach the x of `point`, the nearest to it first. */
export function beside(lines, { line, row }) {
  const [x, top] = [line.x[row], line.top[row]];
  const reaches = (each) => each.x.some((own) => own <= x) && each.x.some((own) => own >= x);
  const away = (point) => Math.abs(point.line.top[point.row] - top);
  return lines
    .filter((each) => each.rows.length && reaches(each))
    .map((each) => ({ line: each, row: rowNear(each, x) }))
    .sort((a, b) => away(a) - away(b));
}

/** The point `steps` further on its line, or the line's end. */
export function along({ line, row }, steps) {
  const place = Math.min(Math.max(line.rows.indexOf(row) + steps, 0), line.rows.length - 1);
  return { line, row: line.rows[place] };
}

/** The point at the same x on the line `steps` further down the list, which wraps around. */
export function across(lines, { line, row }, steps) {
  const drawn = lines.filter((each) => each === line || (each.rows.length && !each.isEcho));
  const next = drawn.at((drawn.indexOf(line) + steps) % drawn.length);
  return { line: next, row: rowNear(next, line.x[row]) };
}

/** A range `factor` times as wide, in which `x` keeps its place. */
export const scaled = ([low, high], x, factor) => [x - (x - low) * factor, x + (high - x) * factor];

/** A range without the digits that no pixel could show, or null if it is too narrow to draw. */
export function tidy([low, high]) {
  if (!(high - low > 1e-12 * Math.max(Math.abs(low), Math.abs(high)))) return null;
  const digits = Math.min(Math.max(3 - Math.floor(Math.log10(high - low)), 0), 100);
  return [low, high].map((end) => Number(end.toFixed(digits)));
}

/** The least and the greatest of many lists' numbers. `Math.min(...all)` would overflow the stack. */
export function extent(lists) {
  let [low, high] = [Infinity, -Infinity];
  for (const list of lists) {
    for (const value of list) {
      if (value === null) continue;
      if (value < low) low = value;
      if (value > high) high = value;
    }
  }
  return [low, high];
}

function least(items, cost) {
  let [best, lowest] = [undefined, Infinity];
  for (const item of items) {
    const own = cost(item);
    if (own < lowest) [best, lowest] = [item, own];
  }
  return best;
}
