// A grid painted on a canvas: for one with too many cells to read, and to be saved.

import { h, number } from "./dom.js";
import { hasBars, shading, spaced } from "./grids.js";
import { color } from "./plot.js";

const [WIDTH, MARGIN, LINE, LABELS_WIDTH, CELL_WIDTH] = [640, 12, 18, 130, 46];
const [TALLEST, SHARPNESS] = [30 * LINE, 2];

/** Returns the canvas, and `cellAt`: from shares of its width and height to [row, column] or null. */
export function picture(grid, title = "") {
  const { rows, columns, cells } = grid;
  const top = MARGIN + (title ? 2 * LINE : 0);
  const [left, width] = [LABELS_WIDTH, WIDTH - LABELS_WIDTH - 2 * MARGIN];
  const height = Math.min(
    rows.length * 1.4 * LINE,
    grid.look === "by column" ? TALLEST / 2 : TALLEST,
  );
  const [across, down, bottom] = [width / columns.length, height / rows.length, top + height];
  const canvas = h("canvas", { width: SHARPNESS * WIDTH, height: SHARPNESS * (bottom + 2 * LINE) });
  const pen = canvas.getContext("2d");
  const write = (value, x, y, textAlign, room) => {
    Object.assign(pen, { textAlign, fillStyle: color("text"), globalAlpha: 1 });
    pen.fillText(typeof value === "string" ? value : number(value), x, y, room);
  };
  pen.scale(SHARPNESS, SHARPNESS);
  const font = `12px ${getComputedStyle(document.body).fontFamily}`;
  Object.assign(pen, { font, textBaseline: "middle", fillStyle: color("surface") });
  pen.fillRect(0, 0, canvas.width, canvas.height);

  const [shade, isLegible] = [shading(grid), across >= CELL_WIDTH && down >= LINE];
  pen.fillStyle = color("run-0");
  eachCell(grid, (row, column) => {
    const share = shade(row, column);
    if (!share) return;
    const length = hasBars(grid) ? across * share : across;
    // Under numbers it stays pale. Otherwise the root lets a rare mistake be seen.
    pen.globalAlpha = hasBars(grid) ? 0.4 : isLegible ? 0.5 * share : Math.sqrt(share);
    pen.fillRect(left + column * across, top + row * down, length, down);
  });
  const middle = (row, column) => [left + (column + 0.5) * across, top + (row + 0.5) * down];
  if (isLegible)
    eachCell(grid, (row, column) =>
      write(cells[row][column], ...middle(row, column), "center", across),
    );
  for (const row of spaced(rows.length, Math.floor(height / LINE)))
    write(rows[row], left - 6, middle(row, 0)[1], "right", left - MARGIN);
  const written = spaced(columns.length, Math.floor(width / CELL_WIDTH));
  for (const column of written)
    write(
      columns[column],
      middle(0, column)[0],
      bottom + LINE / 1.5,
      "center",
      width / written.length,
    );
  write(title, MARGIN, MARGIN + LINE / 2, "left", WIDTH - 2 * MARGIN);

  function cellAt(x, y) {
    const row = Math.floor(((y * canvas.height) / SHARPNESS - top) / down);
    const column = Math.floor((x * WIDTH - left) / across);
    return cells[row]?.[column] === undefined ? null : [row, column];
  }
  return { canvas, cellAt };
}

function eachCell({ rows, columns }, work) {
  rows.forEach((_, row) => columns.forEach((_, column) => work(row, column)));
}
