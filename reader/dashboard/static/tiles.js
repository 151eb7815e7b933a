// A tile for each worker. One at a time is picked out, by pointer, finger or keys, and read in full.

import { byId, counted, exact, fill, h, number, whole } from "./dom.js";
import { KINDS } from "./findings.js";

const STEPS = {
  ArrowLeft: -1,
  ArrowRight: 1,
  ArrowUp: -1,
  ArrowDown: 1,
  PageUp: -20,
  PageDown: 20,
  Home: -Infinity,
  End: Infinity,
};

const list = byId("worker-tiles");
let picked = null; // A worker's name, since its place changes as others come.

export const label = ({ worker }) => (/^\d+$/.test(worker) ? `rank ${worker}` : worker);
export const toneOf = ({ kinds }) => KINDS[kinds[0]]?.tone ?? "";

export function showTiles(workers, iterations) {
  const largest = Math.max(...workers.map(({ value }) => Math.abs(value ?? 0)));
  fill(
    list,
    workers.map((worker, place) => tile(worker, place, largest, iterations)),
  );
  list.hidden = byId("worker-facts").hidden = !workers.length;
  showPicked();
}

function factsOf(worker, iterations) {
  const facts = [
    `${label(worker)}: ${worker.state}`,
    ...worker.kinds.map((kind) => KINDS[kind].title),
    worker.value !== null && `median ${exact(worker.value)}`,
    worker.iteration !== null && `last flushed iteration ${whole(worker.iteration)}`,
    worker.missed > 0 &&
      `missing from ${worker.missed} of these ${counted(iterations.length, "result")}`,
    worker.refused > 0 && `${counted(worker.refused, "snapshot")} refused: ${worker.reason}`,
  ];
  return facts.filter(Boolean).join(" · ");
}

function tile(worker, place, largest, iterations) {
  const { kinds, state } = worker;
  const badges = kinds.map((kind) => (kind === "nonfinite" ? "NaN" : kind));
  const note = badges.join(" ") || (state === "absent" ? state : "");
  return h(
    `div.tile.${toneOf(worker)}.${worker.worker.length + note.length > 8 ? "wide" : ""}`,
    {
      id: `tile-${place}`,
      role: "option",
      title: factsOf(worker, iterations),
      dataset: { worker: worker.worker },
      style: { "--share": `${(100 * Math.abs(worker.value ?? 0)) / (largest || 1)}%` },
    },
    h("div", null, h("b", null, worker.worker), h("small", null, note)),
    h("span", null, number(worker.value)),
  );
}

const pickedPlace = () => [...list.children].findIndex(({ dataset }) => dataset.worker === picked);

function showPicked() {
  const element = list.children[pickedPlace()];
  list.querySelector("[aria-selected]")?.removeAttribute("aria-selected");
  if (element) element.ariaSelected = true;
  list.setAttribute("aria-activedescendant", element?.id ?? "");
  const hint = h("span.muted", null, "Tap a worker, or use the arrow keys, to read it in full.");
  fill(byId("worker-facts"), element?.title ?? hint);
}

function pickOut(element) {
  if (!element) return;
  picked = element.dataset.worker;
  showPicked();
}

list.onclick = ({ target }) => pickOut(target.closest(".tile"));
list.onfocus = () => pickedPlace() < 0 && list.matches(":focus-visible") && pickOut(list.firstChild);
list.onkeydown = (event) => {
  if (!Object.hasOwn(STEPS, event.key) || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  const place = Math.min(Math.max(pickedPlace() + STEPS[event.key], 0), list.children.length - 1);
  pickOut(list.children[place]);
  list.children[place].scrollIntoView({ block: "nearest" });
};
