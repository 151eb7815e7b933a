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

/** Sets an element's children. Only what differs is replaced, which keeps a selection. */
export const fill = (element, ...children) => keepingFocus(element, () => patch(element, children));

function patch(element, children) {
  const next = present(children).map((each) => (each instanceof Node ? each : new Text(each)));
  const old = [...element.childNodes];
  if (old.length !== next.length) return element.replaceChildren(...next);
  next.forEach((node, place) => {
    if (node.isEqualNode(old[place])) return;
    if (node.cloneNode().isEqualNode(old[place].cloneNode()))
      patch(old[place], [...node.childNodes]);
    else old[place].replaceWith(node);
  });
}

/** Makes a change within `element`. If that takes the focused control away, its twin is focused. */
export function keepingFocus(element, change) {
  const focused = document.activeElement;
  if (!element.contains(focused)) return change();
  const kin = () => [...element.querySelectorAll(focused.localName)];
  const nameOf = (each) => each.ariaLabel ?? each.textContent;
  const [name, place] = [nameOf(focused), kin().indexOf(focused)];
  change();
  if (document.activeElement === focused) return;
  const twins = [focused, kin()[place], ...kin()].filter((each) => each?.isConnected);
  (twins.find((each) => nameOf(each) === name) ?? kin()[place])?.focus({ preventScroll: true });
}

function present(children) {
  return children.flat(Infinity).filter((each) => each !== false && each != null && each !== "");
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
  // It may scroll sideways, for which the keyboard must reach it.
  return h("div.table", { tabIndex: 0 }, h("table", null, head, h("tbody", null, rows)));
}

export const swatch = (place) => h("span.swatch", { style: { "--tint": runColor(place) } });

export const whole = (value) => value.toLocaleString("en-US");

export const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

/** Every digit. The server writes NaN and ±inf as text, which passes through. */
export const exact = (value) => String(value ?? "–");

/** In short: four digits, or up to eight where fewer would make a fraction look whole. */
export function number(value) {
  if (typeof value !== "number") return exact(value);
  const size = Math.abs(value);
  if (size >= 1e12 || (size > 0 && size < 1e-4)) return value.toExponential(2);
  if (size >= 1e5 || Number.isInteger(value)) return whole(Math.round(value) + 0);
  let digits = 4;
  while (digits < 8 && Number.isInteger(Number(value.toPrecision(digits)))) digits++;
  return value.toLocaleString("en-US", { maximumSignificantDigits: digits });
}

/** Unix seconds in local time, as 2025-03-01 14:05:09.25. */
export function moment(seconds) {
  const offsetS = 60 * new Date(1000 * seconds).getTimezoneOffset();
  const text = new Date(Math.round(1000 * (seconds - offsetS))).toISOString();
  return text.replace("T", " ").replace(/\.?0*Z$/, "");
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

/** Sorted by their numbers, as Python's side does: `seed-2`, `seed-10`; `lr-0.05`, `lr-0.1`. */
export function inOrder(names) {
  const parts = new Map(names.map((name) => [name, name.toLowerCase().split(/(\d+(?:\.\d+)?)/)]));
  const compare = (a, b) => (a < b ? -1 : +(a > b));
  return names.toSorted((one, other) => {
    const [a, b] = [parts.get(one), parts.get(other)];
    for (let at = 0; at < Math.min(a.length, b.length); at++) {
      const order = at % 2 ? compare(+a[at], +b[at]) : compare(a[at], b[at]);
      if (order) return order;
    }
    return a.length - b.length || compare(one, other);
  });
}

export function some(names, most = 4) {
  const rest = names.length - most;
  return names.slice(0, most).join(", ") + (rest > 0 ? ` and ${whole(rest)} more` : "");
}
