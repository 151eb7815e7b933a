// plotly.js, which is given numbers and nothing else. Its labels take HTML, so titles, legends
// and the tooltip are elements of this page. It only draws: cursor.js follows the pointer.

import { h } from "./dom.js";
import { runColor } from "./palette.js";

let loading = null;

export function plotly() {
  loading ??= new Promise((resolve, reject) => {
    const onerror = () => {
      loading = null;
      reject(new Error("plotly.js did not load."));
    };
    document.head.append(
      h("script", { src: "plotly.min.js", onload: () => resolve(window.Plotly), onerror }),
    );
  });
  return loading;
}

/**
 * Starting plotly.js holds the page up for long, so call this once the server has work to do
 * meanwhile. Drawing reports a failure.
 */
export const warmUp = () => plotly().catch(() => {});

export const color = (name) =>
  getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

/** A run's colour in six hex digits, since plotly.js knows no CSS variables. */
export const tintOf = (place) => color(`run-${place}`) || runColor(place);

export const line = (x, y, tint, width) => ({
  x,
  y,
  mode: x.length === 1 ? "markers" : "lines",
  line: { color: tint, width },
  marker: { color: tint, size: 6 },
  hoverinfo: "skip",
});

/** Over a few iterations plotly.js would put ticks between them. */
export const wholeTicks = (xs) => Math.max(...xs) - Math.min(...xs) < 6 && { dtick: 1 };

export async function draw(element, traces, { xaxis, yaxis, ...layout }) {
  const Plotly = await plotly();
  const axis = { gridcolor: color("grid"), zeroline: false, exponentformat: "SI" };
  await Plotly.react(
    element,
    traces,
    {
      width: element.clientWidth,
      height: element.clientHeight,
      margin: { l: 50, r: 16, t: 10, b: xaxis?.type === "date" ? 38 : 26 },
      font: { family: getComputedStyle(element).fontFamily, size: 11, color: color("muted") },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      showlegend: false,
      xaxis: {
        ...axis,
        showgrid: false,
        nticks: 7,
        tickangle: 0,
        ...xaxis,
      },
      yaxis: {
        ...axis,
        automargin: true,
        fixedrange: true,
        nticks: 6,
        ticklabelstandoff: 6,
        ...yaxis,
      },
      ...layout,
    },
    { staticPlot: true },
  );
}

/** Where a drawn plot's area is, as cursor.js needs it. A date axis must give its `x` range. */
export function frameOf(element, x) {
  const { xaxis, yaxis } = element._fullLayout; // plotly.js has no public way to tell.
  return {
    left: xaxis._offset,
    top: yaxis._offset,
    width: xaxis._length,
    height: yaxis._length,
    x: x ?? xaxis.range,
    y: yaxis.range,
    isLog: yaxis.type === "log",
  };
}

export function erase(element) {
  window.Plotly?.purge(element);
}
