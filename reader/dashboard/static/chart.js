// One key's card, with a line for each series.

import { Cursor } from "./cursor.js";
import { counted, exact, fill, h, number, swatch } from "./dom.js";
import { isGrouped } from "./groups.js";
import { extent } from "./picking.js";
import { color, draw, erase, frameOf, tintOf } from "./plot.js";
import { axisName, describe, notes } from "./readout.js";
import { saveImage, saveNumbers } from "./saving.js";
import { figure } from "./traces.js";
import { go, link, view } from "./view.js";

const MOST_VALUES = 8;

/** A card. Whoever fetches its `series` also sets `axis`, the {x, from, to} that they are of. */
export class Chart {
  series = [];
  axis = null;
  plot = h("div.plot");
  #title = h("a");
  #value = h("span.value");
  #notes = h("footer");
  #drawn = null; // The axis on show, which `axis` may be ahead of.
  #cursor = new Cursor(this.plot, {
    describe: (point, lines) => describe(point, lines, this.#drawn.x),
    opener: (point) => this.#opener(point),
    isZoomed: () => this.#drawn?.from != null || this.#drawn?.to != null,
    zoom: (range) => go(link({ x: this.#drawn.x, from: range?.[0] ?? null, to: range?.[1] ?? null })),
  });

  constructor(key) {
    this.key = key;
    this.#title.append(key);
    this.plot.ariaLabel = key;
    const button = (words, save) =>
      h("button", { ariaLabel: `Save ${key} as ${words}`, onclick: () => save(this) }, words);
    this.element = h(
      "article.card",
      { dataset: { key } },
      h("header", null, h("h3", null, this.#title), this.#value),
      this.plot,
      h(
        "div.below",
        null,
        this.#notes,
        h("span.saving", null, button("PNG", saveImage), button("CSV", saveNumbers)),
      ),
    );
  }

  /** `latest` has {label, place, value} for each line that has this key. */
  showLatest(latest, isOverlay) {
    this.#title.href = link({ chart: view.chart ? "" : this.key });
    this.#title.title = view.chart ? "Back to all charts" : "Show this chart alone";
    const one = ({ label, place, value }) =>
      h(
        `span.${typeof value === "string" ? "nonfinite" : ""}`,
        { title: `${label}: ${exact(value)}` },
        isOverlay && swatch(place),
        number(value),
      );
    fill(this.#value, latest.length > MOST_VALUES ? spread(latest) : latest.map(one));
  }

  async draw() {
    const { axis, plot } = this;
    const series = this.series.map((each) => ({ ...each, tint: tintOf(each.place) }));
    const look = { ...axis, log: view.log, widthPx: plot.clientWidth, color };
    const { traces, layout, lines, range, isLog } = figure(series, look);
    await draw(plot, traces, layout);
    if (!plot.data) return; // It was erased meanwhile.
    this.#drawn = axis;
    this.#cursor.show(`${this.key} by ${axisName(axis.x)}`, lines, frameOf(plot, range));
    fill(
      this.#notes,
      notes(series, { ...look, isLog }).map(([text, tone = ""]) => h(`span.${tone}`, null, text)),
      h("span.axis", null, axisName(axis.x)),
    );
  }

  erase() {
    this.#cursor.dismiss();
    erase(this.plot);
  }

  /** Workers' own values are known only of a run as it stands. */
  #opener({ line: { series, points }, row }) {
    if (!series.run || series.attempt !== undefined) return null;
    const of = view.runs.length > 1 ? series.run : "";
    const changes = { tab: "workers", of, key: this.key, until: points.iteration[row] };
    return { words: "Each worker's value", open: () => go(link(changes)) };
  }
}

function spread(latest) {
  const noun = isGrouped() ? "group" : "run";
  const finite = latest.map(({ value }) => value).filter((value) => typeof value !== "string");
  const [low, high] = extent([finite]);
  const spoiled = latest.length - finite.length;
  return [
    finite.length > 0 &&
      h("span", null, `${number(low)} to ${number(high)} in ${counted(finite.length, noun)}`),
    spoiled > 0 && h("span.nonfinite", null, `NaN or inf in ${counted(spoiled, noun)}`),
  ];
}
