// A figure's grid of numbers, as figures.py makes it: how strongly each cell shows. Pure.

const size = (value) => (typeof value === "number" ? Math.abs(value) : 0);
const largest = (values) => values.reduce((most, value) => Math.max(most, size(value)), 0);

/** A function from a row and a column to a share, from 0 to 1. */
export function shading({ cells, columns, look }) {
  const ofColumns = columns.map((_, column) => largest(cells.map((row) => row[column])));
  const ofRows = cells.map((row) => row.reduce((sum, value) => sum + size(value), 0));
  const ofAll = largest(ofColumns);
  const whole = (row, column) => {
    if (look === "by row") return ofRows[row];
    if (look === "by all") return ofAll;
    return look === "shares" ? Math.max(1, ofColumns[column]) : ofColumns[column];
  };
  return (row, column) => size(cells[row][column]) / (whole(row, column) || 1);
}

export const hasBars = ({ look }) => look === "bars" || look === "shares";

/** Which of `count` labels to write, where `most` fit. The first and the last are among them. */
export function spaced(count, most) {
  const written = Math.min(count, most);
  return Array.from({ length: written }, (_, n) =>
    Math.round((n * (count - 1)) / (written - 1 || 1)),
  );
}

export const rowsOf = ({ corner, rows, columns, cells }) => [
  [corner, ...columns],
  ...rows.map((label, row) => [label, ...cells[row]]),
];
