// Reading a plot's points, and zooming it, by mouse, finger or keyboard.

import { byId, h } from "./dom.js";
import { across, along, pick, placed, rowNear, scaled, tidy, xAt } from "./picking.js";
import { announceTooltip, hideTooltip, showTooltip } from "./tooltip.js";

const DRAG_PX = 6;
const DOUBLE_CLICK_MS = 400;
const TICKS_PX = 24;
const PAGE_POINTS = 20;
const SVG = "http://www.w3.org/2000/svg";

const STEPS = {
  ArrowLeft: -1,
  ArrowRight: 1,
  PageUp: -PAGE_POINTS,
  PageDown: PAGE_POINTS,
  Home: -Infinity,
  End: Infinity,
};
const LINE_STEPS = { ArrowUp: -1, ArrowDown: 1 };
const ZOOMS = { "+": 0.5, "=": 0.5, "-": 2 };

let active = null; // The cursor that has the tooltip.

/**
 * Lies over a plot that `draw` has drawn. A point is {line, row}. Of the `actions`, only the first
 * is needed:
 * - `describe(point, lines)` gives the tooltip's content.
 * - `opener(point)` gives {words, open} if the point leads somewhere.
 * - `zoom(range)` shows a range of x, or with null, everything; `isZoomed()` says which it is.
 */
export class Cursor {
  #plot;
  #actions;
  #frame = null;
  #lines = [];
  #point = null;
  #input = null; // "mouse", "touch" or "keys".
  #pressedAt = null;
  #opening = null;
  #stroke = document.createElementNS(SVG, "path");
  #rule = h("div.rule", { hidden: true }, h("div.dot"));
  #stretch = h("div.stretch", { hidden: true });
  #area;

  constructor(plot, actions) {
    [this.#plot, this.#actions] = [plot, actions];
    const svg = document.createElementNS(SVG, "svg");
    svg.append(this.#stroke);
    this.#area = h("div.area", null, svg, this.#rule, this.#stretch);
    Object.assign(plot, {
      tabIndex: 0,
      role: "application", // So that a screen reader passes the arrow keys on.
      ariaRoleDescription: "chart",
      onpointerdown: (event) => this.#press(event),
      onpointermove: (event) => this.#move(event),
      onpointerup: (event) => this.#release(event),
      onpointercancel: () => this.dismiss(), // The finger scrolls the page.
      onpointerleave: () => this.#input === "mouse" && this.dismiss(),
      ondblclick: () => this.#input === "mouse" && this.#unzoom(),
      onkeydown: (event) => this.#type(event) && event.preventDefault(),
      onfocus: () => plot.matches(":focus-visible") && this.#mark(this.#start(), "keys"),
      onblur: () => this.#input === "keys" && this.dismiss(),
    });
    plot.setAttribute("aria-describedby", "chart-keys");
  }

  /**
   * Call it after each drawing. Beside picking.js's `x` and `y`, a line has a `tint`, and an `id`
   * by which the cursor stays on it.
   */
  show(label, lines, frame) {
    this.#plot.ariaLabel = label;
    if (!this.#area.parentNode) this.#plot.append(this.#area);
    for (const side of ["left", "top", "width", "height"])
      this.#area.style[side] = `${frame[side]}px`;
    [this.#frame, this.#lines] = [frame, lines.map((line) => placed(line, frame))];
    if (!this.#point) return;
    const { line: before, row } = this.#point;
    const line = this.#lines.find(({ id, rows }) => id === before.id && rows.length);
    this.#mark(line && { line, row: rowNear(line, before.x[row]) }, this.#input, true);
  }

  dismiss() {
    this.#point = this.#pressedAt = null;
    this.#rule.hidden = this.#stretch.hidden = true;
    this.#stroke.removeAttribute("d");
    if (active !== this) return;
    active = null;
    hideTooltip();
  }

  #start() {
    const line = this.#lines.find(({ rows }) => rows.length);
    return this.#point ?? (line && { line, row: line.rows.at(-1) });
  }

  #place({ clientX, clientY }) {
    const { left, top, width } = this.#area.getBoundingClientRect();
    return [Math.min(Math.max(clientX - left, 0), width), clientY - top];
  }

  #follow(event) {
    const input = event.pointerType === "mouse" ? "mouse" : "touch";
    this.#mark(pick(this.#lines, ...this.#place(event)), input);
  }

  #press(event) {
    if (event.button || event.pointerType !== "mouse") return;
    clearTimeout(this.#opening); // This may be the second half of a double click.
    this.#follow(event);
    this.#pressedAt = this.#place(event)[0];
    this.#plot.setPointerCapture(event.pointerId);
  }

  #move(event) {
    const [low, high] = this.#dragged(event) ?? [];
    this.#stretch.hidden = low === undefined;
    if (this.#stretch.hidden) this.#follow(event);
    else Object.assign(this.#stretch.style, { left: `${low}px`, width: `${high - low}px` });
  }

  #dragged(event) {
    if (this.#pressedAt === null || !this.#actions.zoom || !this.#frame) return null;
    const ends = [this.#pressedAt, this.#place(event)[0]].sort((a, b) => a - b);
    return ends[1] - ends[0] < DRAG_PX ? null : ends;
  }

  #release(event) {
    if (event.pointerType !== "mouse") return this.#follow(event);
    if (this.#pressedAt === null) return;
    const [ends, opener] = [this.#dragged(event), this.#opener()];
    this.#pressedAt = null;
    this.#stretch.hidden = true;
    if (ends) this.#zoom(ends.map((left) => xAt(this.#frame, left)));
    else if (opener && this.#actions.zoom) this.#opening = setTimeout(opener.open, DOUBLE_CLICK_MS);
    else opener?.open();
  }

  /** True if the key was one of the chart's. */
  #type({ key, ctrlKey, metaKey, altKey }) {
    if (ctrlKey || metaKey || altKey) return false;
    const point = this.#start();
    if (key === "Escape") this.dismiss();
    else if (key === "0") this.#unzoom();
    else if (!point) return false;
    else if (key in STEPS) this.#mark(along(point, STEPS[key]), "keys");
    else if (key in LINE_STEPS) this.#mark(across(this.#lines, point, LINE_STEPS[key]), "keys");
    else if (key in ZOOMS) this.#zoomAround(point, ZOOMS[key]);
    else if (key === "Enter") this.#opener()?.open();
    else return false;
    return true;
  }

  #opener() {
    return this.#point && this.#actions.opener?.(this.#point);
  }

  #zoomAround({ line, row }, factor) {
    this.#zoom(scaled(this.#frame.x, line.x[row], factor));
  }

  #zoom(range) {
    const tidied = tidy(range);
    if (tidied) this.#actions.zoom?.(tidied);
  }

  #unzoom() {
    clearTimeout(this.#opening);
    if (this.#actions.isZoomed?.()) this.#actions.zoom(null);
  }

  /** `isQuiet` keeps a live run's updates from interrupting a screen reader. */
  #mark(point, input, isQuiet = false) {
    if (!point) return this.dismiss();
    if (active !== this) active?.dismiss();
    const { line, row } = point;
    if (line !== this.#point?.line) this.#emphasise(line);
    [active, this.#point, this.#input] = [this, point, input];
    this.#rule.hidden = false;
    this.#rule.style.cssText = `left: ${line.left[row]}px; --top: ${line.top[row]}px`;
    this.#area.style.setProperty("--tint", line.tint);
    const { left, top, bottom } = this.#area.getBoundingClientRect();
    showTooltip([this.#actions.describe(point, this.#lines), this.#help()].flat(), {
      x: left + line.left[row],
      y: input === "touch" ? top : top + line.top[row],
      below: input === "touch" ? bottom + TICKS_PX : undefined,
    });
    if (input === "keys" && !isQuiet) announceTooltip();
  }

  /** Among several lines, draws over the one that is being read. */
  #emphasise({ left, top, isDots, isEcho }) {
    const isAlone = this.#lines.filter((each) => !each.isDots && !each.isEcho).length < 2;
    const step = (x, row) =>
      isFinite(top[row]) ? `${isFinite(top[row - 1]) ? "L" : "M"}${x} ${top[row]}` : "";
    this.#stroke.setAttribute("d", isAlone || isDots || isEcho ? "" : left.map(step).join(""));
  }

  #help() {
    const [opener, { zoom }] = [this.#opener(), this.#actions];
    if (this.#input === "touch") {
      const button = (words, onclick) => h("button", { onclick }, words);
      // The tooltip keeps equal buttons, so theirs must be the point of the moment.
      const buttons = [
        zoom && button("Zoom in", () => active.#zoomAround(active.#point, 0.25)),
        opener && button(opener.words, () => active.#opener().open()),
      ];
      return h("div.hint", null, buttons);
    }
    const [toOpen, toZoom] =
      this.#input === "keys"
        ? ["Enter", "Arrows move. + and − zoom, 0 resets."]
        : ["Click", "Drag to zoom, double-click to reset."];
    return h("div.hint", null, opener && `${toOpen}: ${opener.words}. `, zoom && toZoom);
  }

  static {
    addEventListener("pointerdown", ({ target }) => {
      if (active && !active.#plot.contains(target) && !byId("tooltip").contains(target))
        active.dismiss();
    });
  }

  /** Puts the tooltip away if its plot has left the page. */
  static tidyUp() {
    if (active && !active.#plot.checkVisibility()) active.dismiss();
  }
}
