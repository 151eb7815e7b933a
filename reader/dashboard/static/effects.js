// The view of which settings matter. One run at a time is picked out in it, and read in full.

import { byId, counted, fill, h, setOptions, whole } from "./dom.js";
import { WHICH } from "./menus.js";
import { color } from "./plot.js";
import { arrange, nearest, share } from "./scatter.js";
import { numberOrText } from "./table.js";
import { adjust, go, linkToRuns, view } from "./view.js";

const [MOUSE_REACH_PX, FINGER_REACH_PX] = [12, 24];
const MOST_OPTIONS = 2000;
const SHARPNESS = 2;
const STEPS = {
  ArrowRight: 1,
  ArrowUp: 1,
  ArrowLeft: -1,
  ArrowDown: -1,
  PageUp: 10,
  PageDown: -10,
};

const plot = byId("effects-plot");
let table = null;
let picture = null; // What `arrange` gave, with its element, and the `look` that it is of.
let current = null; // A run's name, since its place changes as others come.

export function showEffects(answer) {
  table = answer;
  const { effects, runs, choices, more_settings } = table;
  const [key, end] = split(effects?.metric.id ?? "");
  const keys = new Set([...choices.keys.slice(0, MOST_OPTIONS), key].filter(Boolean));
  setOptions(
    byId("metric"),
    [...keys].map((each) => [each, each]),
    key,
  );
  setOptions(byId("metric-which"), Object.entries(WHICH), end);
  const isEmpty = !effects?.settings.length;
  byId("effects-card").hidden = byId("sweep-image").hidden = isEmpty;
  const why = effects ? "These runs differ in no setting." : "No run here has logged a number.";
  fill(byId("effects-none"), isEmpty && h("p.placeholder", null, why));
  if (isEmpty) return;
  const lacking = effects.metric.places.filter((place) => place === null).length;
  const failed = runs.filter(({ state }) => state === "failed").length;
  const notes = [
    h("span", null, "┃ median"),
    failed > 0 && h("span.nonfinite", null, `○ ${whole(failed)} failed`),
    lacking > 0 &&
      h("span.nonfinite", null, `× ${counted(lacking, "run")} with NaN, inf or no value`),
    more_settings > 0 && h("span", null, `${whole(more_settings)} more settings differ`),
    h("span.axis", null, `across: ${titleOf(effects.metric.id)}`),
  ];
  fill(byId("effects-notes"), notes);
  draw();
  pickOut(current);
}

/** A row for each run, with a heading first. */
export function effectsNumbers() {
  const { metric, settings } = table.effects;
  const head = settings.map(({ title, explains }) => `${title} (${share(explains)})`);
  return [
    ["Run", "State", metric.id, ...head],
    ...table.runs.map(({ run, state }, at) => [
      ...[run, state ?? "unreadable"],
      ...[metric, ...settings].map(({ texts }) => numberOrText(texts[at])),
    ]),
  ];
}

export async function effectsImage() {
  const { element, height } = picture;
  const text = new XMLSerializer().serializeToString(element);
  const image = h("img", { src: `data:image/svg+xml,${encodeURIComponent(text.toWellFormed())}` });
  await image.decode();
  const size = { width: SHARPNESS * plot.clientWidth, height: SHARPNESS * (height + 24) };
  const pen = h("canvas", size).getContext("2d");
  pen.scale(SHARPNESS, SHARPNESS);
  Object.assign(pen, {
    fillStyle: color("surface"),
    font: `11px ${getComputedStyle(plot).fontFamily}`,
  });
  pen.fillRect(0, 0, size.width, size.height);
  pen.drawImage(image, 0, 0);
  pen.fillStyle = color("muted");
  const notes = [...byId("effects-notes").children].map((note) => note.textContent);
  pen.fillText(notes.join("    "), 16, height + 10, plot.clientWidth - 32);
  return new Promise((resolve) => pen.canvas.toBlob(resolve));
}

function split(id) {
  const end = Object.keys(WHICH).find((each) => each && id.endsWith(each)) ?? "";
  return [id.slice(0, id.length - end.length), end];
}

function titleOf(id) {
  const [key, end] = split(id);
  return `${key}, ${WHICH[end]}`;
}

function shape([tag, attributes, text = ""]) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return element;
}

/** Colours are written out, so that a saved picture has them too. */
function painted(shapes) {
  const known = new Map();
  const tint = (name) => known.get(name) ?? known.set(name, color(name) || name).get(name);
  return shapes.map(([tag, { fill = "none", stroke = "none", ...rest }, text]) =>
    shape([tag, { ...rest, fill: tint(fill), stroke: tint(stroke) }, text]),
  );
}

function draw() {
  const { effects, runs } = table;
  const [width, failed] = [plot.clientWidth, runs.map(({ state }) => state === "failed")];
  const look = JSON.stringify([effects, failed, width, document.documentElement.dataset.theme]);
  if (!width || picture?.look === look) return;
  const arranged = arrange(effects, titleOf(effects.metric.id), failed, width);
  const font = getComputedStyle(plot).fontFamily;
  const size = { width, height: arranged.height };
  const element = shape(["svg", { ...size, "font-family": font, "aria-hidden": true }]);
  const mark = shape(["svg", { ...size, class: "picked", "aria-hidden": true }]);
  for (const each of painted(arranged.shapes)) element.append(each);
  plot.replaceChildren(element, mark);
  picture = { ...arranged, element, mark, look };
  const ranking = effects.settings.map(({ title, explains }) => `${title} ${share(explains)}`);
  plot.ariaLabel = `${titleOf(effects.metric.id)}, against each setting: ${ranking.join("; ")}`;
}

function pickOut(run) {
  const at = table.runs.findIndex((each) => each.run === run);
  current = at < 0 ? null : run;
  if (!picture) return;
  if (at < 0) {
    picture.mark.replaceChildren();
    const hint = "Point at a run, or use the arrow keys. Enter opens it, and Space ticks it.";
    return fill(byId("effects-readout"), h("span.muted", null, hint));
  }
  const { path, dots } = picture.runs[at];
  const look = { stroke: "text", "stroke-width": 2.2 };
  const rings = dots.map(([cx, cy]) => ["circle", { cx, cy, r: 6.5, ...look }]);
  picture.mark.replaceChildren(
    ...painted([["polyline", { points: path.join(" "), ...look }], ...rings]),
  );
  const { metric, settings } = table.effects;
  const pair = (name, text) => h("span.pair", null, h("span", null, name), ` ${text} `);
  const { state } = table.runs[at];
  fill(
    byId("effects-readout"),
    h("a", { href: linkToRuns([run]) }, run),
    state !== "finished" &&
      h(`span.chip.${state === "failed" ? "nonfinite" : "partial"}`, null, state ?? "unreadable"),
    view.pick.includes(run) && h("span.chip.fine", null, "ticked"),
    pair(titleOf(metric.id), metric.texts[at] ?? "not logged"),
    metric.places[at] === null &&
      Number.isFinite(+(metric.texts[at] ?? NaN)) &&
      h("span.chip.nonfinite", null, "then NaN or inf"),
    settings.map(({ title, texts }) => pair(title, texts[at] ?? "not set")),
  );
}

function runAt({ clientX, clientY, pointerType }) {
  const { left, top } = plot.getBoundingClientRect();
  const reach = pointerType === "touch" ? FINGER_REACH_PX : MOUSE_REACH_PX;
  return table.runs[nearest(picture.runs, clientX - left, clientY - top, reach)]?.run;
}

plot.onpointermove = plot.onpointerup = (event) => {
  const run = picture && runAt(event);
  if (run !== undefined && run !== current) pickOut(run);
};

plot.onkeydown = (event) => {
  if (event.altKey || event.ctrlKey || event.metaKey) return;
  const names = picture.order.map((at) => table.runs[at].run);
  const [at, last] = [names.indexOf(current), names.length - 1];
  const step = STEPS[event.key];
  if (step) pickOut(names[Math.min(Math.max(at < 0 ? last : at + step, 0), last)]);
  else if (event.key === "Home" || event.key === "End")
    pickOut(names.at(event.key === "End" ? -1 : 0));
  else if (event.key === "Enter" && current) go(linkToRuns([current]));
  else if (event.key === " " && current) {
    const others = view.pick.filter((run) => run !== current);
    adjust({ pick: others.length < view.pick.length ? others : [...others, current] });
  } else return;
  event.preventDefault();
};

byId("metric").onchange = byId("metric-which").onchange = () =>
  adjust({ metric: byId("metric").value + byId("metric-which").value });
new ResizeObserver(
  () => plot.clientWidth && table && requestAnimationFrame(() => showEffects(table)),
).observe(plot);
