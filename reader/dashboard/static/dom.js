// Elements and text. Nothing in this page parses a string as HTML.

import { runColor } from "./palette.js";

export const byId = (id) => document.getElementById(id);

/** An element: `h("a.chip.slow", {href}, ...children)`. Strings become text; false and null, nothing. */
export function h(selector, properties, ...children) {
  const [tag, ...classes] = selector.split(".");
  const { style, dataset, ...rest } = properties ?? {};
  const element = Object.assign(document.createElement(tag), rest);
  element.classList.add(...classes.filter(Boolean));
  Object.assign(element.dataset, dataset);
  for (const [name, value] of Object.entries(style ?? {})) element.style.setProperty(name, value);
  element.append(...present(children));
  return element;
}

/** Sets an element's children. Only what differs is replaced, which keeps focus and selection. */
export function fill(element, ...children) {
  const next = present(children).map((each) => (each instanceof Node ? each : new Text(each)));
  const old = [...element.childNodes];
  if (old.length !== next.length) return element.replaceChildren(...next);
  next.forEach((node, place) => {
    if (node.isEqualNode(old[place])) return;
    if (node.cloneNode().isEqualNode(old[place].cloneNode()))
      fill(old[place], [...node.childNodes]);
    else old[place].replaceWith(node);
  });
}

function present(children) {
  return children.flat(2).filter((each) => each !== false && each != null && each !== "");
}

export function setOptions(select, options, value) {
  fill(
    select,
    options.map(([value, label]) => h("option", { value }, label)),
  );
  if (select.value !== value) select.value = value;
}

export function table(headings, rows) {
  const head = h(
    "thead",
    null,
    h(
      "tr",
      null,
      headings.map((each) => h("th", null, each)),
    ),
  );
  return h("div.table", null, h("table", null, head, h("tbody", null, rows)));
}

export const swatch = (place) => h("span.swatch", { style: { "--tint": runColor(place) } });

export const whole = (value) => value.toLocaleString("en-US");

export const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

/** The server writes NaN and ±inf as text, which passes through. */
export function number(value) {
  if (typeof value !== "number") return value == null ? "–" : String(value);
  const size = Math.abs(value);
  if (size >= 1e12 || (size > 0 && size < 1e-4)) return value.toExponential(2);
  return size >= 1000 ? whole(Math.round(value)) : String(Number(value.toPrecision(4)));
}

export function duration(seconds) {
  const units = [
    [86400, "d"],
    [3600, "h"],
    [60, "min"],
  ];
  const [size, unit] = units.find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Math.round(seconds / size)} ${unit}`;
}

export function some(names, most = 4) {
  const rest = names.length - most;
  return names.slice(0, most).join(", ") + (rest > 0 ? ` and ${whole(rest)} more` : "");
}
