// The controls above the charts.

import { axis, named } from "./catalogs.js";
import { byId, setOptions } from "./dom.js";
import { CLOCKS } from "./readout.js";
import { adjust, go, link, preview, view } from "./view.js";

const MOST_OPTIONS = 2000;

const isZoomed = () => view.from !== null || view.to !== null;

export function showToolbar(summaries) {
  const keys = named("keys").sort().slice(0, MOST_OPTIONS);
  const others = new Set(Object.hasOwn(CLOCKS, view.x) ? keys : [...keys, view.x]);
  const options = [...Object.entries(CLOCKS), ...[...others].map((key) => [key, key])];
  setOptions(byId("x"), options, view.x);
  if (byId("filter").value !== view.filter) byId("filter").value = view.filter;
  byId("smooth").value = view.smooth;
  if (document.activeElement !== byId("smooth-value")) byId("smooth-value").value = view.smooth;
  for (const name of ["log", "bands", "attempts"]) byId(name).checked = view[name];
  byId("attempts").parentNode.hidden = !summaries.some(({ attempt }) => attempt > 0);
  byId("unzoom").ariaDisabled = !isZoomed(); // Hidden or `disabled`, it would lose the focus.
  byId("all-charts").hidden = !view.chart;
  byId("all-charts").href = link({ chart: "" });
  byId("no-axis").textContent =
    axis().x === view.x ? "" : `No run here has ${view.x}, so the x-axis is the iteration.`;
}

export function showProgress(share) {
  const text = `Showing a sample. Reading the rest for exact extremes: ${Math.floor(100 * share)}%`;
  byId("progress").textContent = share < 1 ? text : "";
}

byId("filter").oninput = ({ target }) => adjust({ filter: target.value, chart: "" });
byId("x").onchange = ({ target }) => adjust({ x: target.value, from: null, to: null });
byId("smooth").oninput = ({ target }) => preview({ smooth: +target.value });
byId("smooth").onchange = ({ target }) => adjust({ smooth: +target.value });
byId("smooth-value").onchange = ({ target }) => {
  if (target.reportValidity()) adjust({ smooth: +target.value });
};
for (const name of ["log", "bands", "attempts"])
  byId(name).onchange = ({ target }) => adjust({ [name]: target.checked });
byId("unzoom").onclick = () => isZoomed() && go(link({ from: null, to: null }));
