// Saving a chart: as an image, or as its numbers.

import { report } from "./connection.js";
import { csv, rowsOf } from "./csv.js";
import { h } from "./dom.js";
import { color, plotly, tintOf } from "./plot.js";
import { axisName } from "./readout.js";
import { wholeSeries } from "./series.js";

const [WIDTH, PLOT_HEIGHT, MARGIN, LINE_HEIGHT] = [900, 440, 20, 20];
const SWATCH_WIDTH = 20;
const SHARPNESS = 2;
const NOTICE_MS = 10_000;
const BYTE_ORDER_MARK = "\ufeff"; // Without it, Excel doesn't read the file as UTF-8.

export const saveNumbers = saver("csv", async (chart) => {
  const { key, axis } = chart;
  const xName = axis.x === ":time" ? "Unix time" : axisName(axis.x);
  return csvFile(rowsOf(key, await wholeSeries(chart), axis, xName));
});

/** Its words are painted here, since plotly.js would take a name for HTML. */
export const saveImage = saver("png", async ({ key, plot, series, element }) => {
  const size = { width: WIDTH - 2 * MARGIN, height: PLOT_HEIGHT };
  const picture = h("img", {
    src: await (await plotly()).toImage(plot, { format: "png", scale: SHARPNESS, ...size }),
  });
  await picture.decode();
  const canvas = h("canvas");
  const pen = canvas.getContext("2d");
  const font = `13px ${getComputedStyle(plot).fontFamily}`;
  pen.font = font;
  const notes = [...element.querySelectorAll("footer > *")].map((note) => note.textContent);
  const title = flow(pen, [{ text: key }], MARGIN);
  const plotTop = title.at(-1).y + LINE_HEIGHT / 2;
  const caption = flow(pen, [{ text: `x: ${notes.reverse().join(" · ")}` }], plotTop + PLOT_HEIGHT);
  const names = series.map(({ label, place }) => ({ text: label, tint: tintOf(place) }));
  const words = [...title, ...caption, ...flow(pen, names, caption.at(-1).y)];

  [canvas.width, canvas.height] = [SHARPNESS * WIDTH, SHARPNESS * (words.at(-1).y + MARGIN)];
  pen.scale(SHARPNESS, SHARPNESS);
  Object.assign(pen, { font, fillStyle: color("surface") });
  pen.fillRect(0, 0, canvas.width, canvas.height);
  pen.drawImage(picture, MARGIN, plotTop, size.width, size.height);
  for (const { text, tint, x, y } of words) {
    pen.fillStyle = tint ?? "transparent";
    pen.fillRect(x, y - 6, SWATCH_WIDTH - 6, 3);
    pen.fillStyle = color("text");
    pen.fillText(text, tint ? x + SWATCH_WIDTH : x, y, size.width - SWATCH_WIDTH);
  }
  return new Promise((resolve) => canvas.toBlob(resolve));
});

/** Gives each entry an x and a y, in as many lines below `top` as they need. */
function flow(pen, entries, top) {
  let [x, y] = [MARGIN, top + LINE_HEIGHT];
  return entries.map((entry) => {
    const width = SWATCH_WIDTH + pen.measureText(entry.text).width;
    if (x > MARGIN && x + width > WIDTH - MARGIN) [x, y] = [MARGIN, y + LINE_HEIGHT];
    const placed = { ...entry, x, y };
    x += width + MARGIN;
    return placed;
  });
}

export const csvFile = (rows) => new Blob([BYTE_ORDER_MARK, csv(rows)], { type: "text/csv" });

export function download(blob, title, extension) {
  const href = URL.createObjectURL(blob);
  const name = title.replace(/[^\p{L}\p{N}_-]+/gu, "_").slice(0, 100);
  h("a", { href, download: `${name}.${extension}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), NOTICE_MS);
}

function saver(extension, make) {
  return async (chart) => {
    if (chart.element.ariaBusy) return;
    chart.element.ariaBusy = "true";
    try {
      if (!chart.plot.data) throw new Error("it is not drawn yet.");
      download(await make(chart), chart.key, extension);
    } catch (error) {
      report("saving", `${chart.key} was not saved: ${error.message}`);
      setTimeout(() => report("saving", null), NOTICE_MS);
    }
    chart.element.ariaBusy = null;
  };
}
