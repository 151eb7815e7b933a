// The charts tab's figures: a card for each run's evaluations, arrays and histograms.

import { job } from "./api.js";
import { catalogOf } from "./catalogs.js";
import { byId, counted, h, keepingFocus } from "./dom.js";
import { Figure } from "./figure.js";
import { view } from "./view.js";

const PAGE = 12;

let figures = new Map(); // [run, key] as JSON → Figure.
let versions = new Map(); // Run → what changes with its results.
let [pages, layout] = [1, ""];
const onScreen = new Set(); // Elements.

const observer = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries)
    onScreen[isIntersecting ? "add" : "delete"](target);
  refresh();
});

/** Returns how many there are. A key's cards stand together, so that its runs can be compared. */
export function showFigures(summaries, matches) {
  versions = new Map(summaries.map(({ run, version }) => [run, version]));
  const wanted = summaries
    .flatMap(({ run }) => [...(catalogOf(run)?.figures.keys() ?? [])].map((key) => [run, key]))
    .filter(([, key]) => matches(key))
    .sort(([, a], [, b]) => a.localeCompare(b, "en", { numeric: true }));
  const next = JSON.stringify([wanted, pages, view.runs, view.colors]);
  if (next !== layout) {
    layout = next;
    const showMore = () => (pages++, showFigures(summaries, matches));
    keepingFocus(byId("figures"), () => build(wanted, showMore));
  }
  refresh();
  return wanted.length;
}

function build(wanted, onclick) {
  observer.disconnect();
  onScreen.clear();
  const ids = wanted
    .slice(0, PAGE * pages)
    .map((each) => [JSON.stringify([each, view.runs, view.colors]), each]);
  figures = new Map(ids.map(([id, each]) => [id, figures.get(id) ?? new Figure(...each)]));
  const cards = [...figures.values()].map(({ element }) => (observer.observe(element), element));
  const rest = wanted.length - cards.length;
  const more =
    rest > 0 && h("button.more", { onclick }, `Show more (${counted(rest, "figure")} left)`);
  byId("figures").replaceChildren(
    ...h("div", null, cards.length > 0 && h("h2", null, "Figures"), cards, more).children,
  );
}

const refresh = job("figures", async () => {
  let hasMore = false;
  for (const figure of figures.values())
    if (onScreen.has(figure.element))
      hasMore = (await figure.refresh(versions.get(figure.run))) || hasMore;
  return hasMore;
});
