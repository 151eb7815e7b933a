// One run's card for an evaluation, an array or a histogram, at the iteration that its slider names.

import { get } from "./api.js";
import { exact, fill, h, number, swatch, whole } from "./dom.js";
import { hasBars, rowsOf, shading } from "./grids.js";
import { picture } from "./picture.js";
import { csvFile, download } from "./saving.js";
import { announceTooltip, hideTooltip, showTooltip } from "./tooltip.js";
import { adjust, placeOf, view } from "./view.js";

const [MOST_COLUMNS, MOST_CELLS] = [30, 5000]; // Of a table. More are painted.
const STEPS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

export class Figure {
  #answer = { stops: [], grids: [] };
  #asked = "";
  #theme = "";
  #slider = h("input", { type: "range", min: 0 });
  #when = h("span.value");
  #remarks = h("footer");
  #grids = h("div.grids");

  constructor(run, key) {
    Object.assign(this, { run, key });
    const owner = view.runs.length > 1 && h("span.muted", null, " ", swatch(placeOf(run)), run);
    this.#slider.ariaLabel = `Iteration of ${key} in ${run}`;
    this.#slider.oninput = () => this.#name(this.#answer.stops[this.#slider.value]);
    this.#slider.onchange = () => {
      const { stops } = this.#answer;
      adjust({ at: +this.#slider.value === stops.length - 1 ? null : stops[this.#slider.value] });
    };
    const header = h("header", null, h("h3", null, key, owner), this.#slider, this.#when);
    const parts = [header, this.#grids, h("div.below", null, this.#remarks)];
    this.element = h("article.card.figure", { dataset: { figure: key } }, parts);
  }

  /** Returns true if the server has more to read. */
  async refresh(version) {
    const { run, key } = this;
    const asked = JSON.stringify([version, view.at]);
    const before = this.#answer;
    if (asked !== this.#asked) {
      const answer = await get("figure", { run, key, at: view.at, known: before.stamp });
      this.#answer = { grids: before.grids, ...answer };
      this.#asked = answer.progress < 1 ? "" : asked;
      this.#showPlace();
    }
    const { theme } = document.documentElement.dataset;
    if (this.#answer.grids !== before.grids || theme !== this.#theme) this.#draw();
    this.#theme = theme;
    return !this.#asked;
  }

  #showPlace() {
    const { stops, iteration, remarks, count } = this.#answer;
    const value = stops.indexOf(iteration);
    Object.assign(this.#slider, { max: stops.length - 1, hidden: stops.length < 2, value });
    this.#name(iteration);
    const thinned =
      stops.length < count && `the slider has ${stops.length} of ${whole(count)} iterations`;
    fill(
      this.#remarks,
      [...remarks, thinned].filter(Boolean).map((text) => h("span", null, text)),
    );
  }

  #name(iteration) {
    const words = iteration === undefined ? "" : `iteration ${whole(iteration)}`;
    this.#when.textContent = this.#slider.ariaValueText = words;
  }

  #draw() {
    const focused = [...this.#grids.querySelectorAll("[tabindex], button")];
    const place = focused.indexOf(document.activeElement);
    this.#grids.replaceChildren(...this.#answer.grids.map((grid) => this.#panel(grid)));
    this.#grids.querySelectorAll("[tabindex], button")[place]?.focus({ preventScroll: true });
  }

  #panel(grid) {
    const name = `${this.key}: ${grid.title}`;
    const caption = `${name} · ${this.run}, iteration ${this.#answer.iteration}`;
    const makers = {
      PNG: () => new Promise((resolve) => picture(grid, caption).canvas.toBlob(resolve)),
      CSV: () => csvFile(rowsOf(grid)),
    };
    const buttons = Object.entries(makers).map(([kind, make]) => {
      const onclick = async () => download(await make(), name, kind.toLowerCase());
      return h("button", { ariaLabel: `Save ${name} as ${kind}`, onclick }, kind);
    });
    const { rows, columns, look } = grid;
    const isTable =
      look !== "by column" &&
      columns.length <= MOST_COLUMNS &&
      rows.length * columns.length <= MOST_CELLS;
    const body = isTable ? tableOf(grid) : painted(grid);
    Object.assign(body, { tabIndex: 0, ariaLabel: name, role: isTable ? "group" : "application" });
    return h("section", null, h("h4", null, grid.title, h("span.saving", null, buttons)), body);
  }
}

/** A cell is short until it is pointed at, tapped, or its table has the keyboard's focus. */
function tableOf(grid) {
  const shade = shading(grid);
  const cell = (value, row, column) =>
    h(
      "td",
      {
        style: { "--share": shade(row, column) },
        onclick: ({ currentTarget }) => currentTarget.classList.toggle("open"),
      },
      number(value) === exact(value)
        ? exact(value)
        : [h("span.short", null, number(value)), h("span.long", null, exact(value))],
    );
  const heading = (scope) => (label) => h("th", { scope }, exact(label));
  const body = grid.cells.map((values, row) =>
    h(
      "tr",
      null,
      heading("row")(grid.rows[row]),
      values.map((value, column) => cell(value, row, column)),
    ),
  );
  const head = h("tr", null, [grid.corner, ...grid.columns].map(heading("col")));
  const style = { "--across": grid.columns.length };
  const table = h("table", { style }, h("thead", null, head), h("tbody", null, body));
  return h(`div.cells.${hasBars(grid) ? "bars" : "shades"}`, null, table);
}

function painted(grid) {
  const { canvas, cellAt } = picture(grid);
  const about = grid.look === "by column" ? (value) => `about ${number(value)}` : exact;
  let chosen = [0, 0];
  function show(cell, x, y) {
    if (!cell) return hideTooltip();
    const [row, column] = (chosen = cell);
    const place = `${grid.corner}: ${exact(grid.rows[row])}, ${exact(grid.columns[column])}:`;
    showTooltip(h("div", null, place, " ", h("b", null, about(grid.cells[row][column]))), { x, y });
  }
  const point = ({ clientX, clientY }) => {
    const { left, top, width, height } = canvas.getBoundingClientRect();
    show(cellAt((clientX - left) / width, (clientY - top) / height), clientX, clientY);
  };
  const onkeydown = (event) => {
    if (!STEPS[event.key]) return;
    event.preventDefault();
    const [row, column] = STEPS[event.key].map(
      (step, axis) => chosen[axis] + step * (event.shiftKey ? 10 : 1),
    );
    const { left, top } = canvas.getBoundingClientRect();
    show(grid.cells[row]?.[column] === undefined ? chosen : [row, column], left, top);
    announceTooltip();
  };
  const leaving = { onmouseleave: hideTooltip, onblur: hideTooltip };
  return h("div.painted", { onmousemove: point, onclick: point, onkeydown, ...leaving }, canvas);
}
