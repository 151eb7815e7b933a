// What is on show. All of it is in the URL, so that a link shows the same to someone else.
// address.js lists the parameters, and says how to add one.

import { format, parse } from "./address.js";

export const view = parse(location.search);

export const chosenRun = () => (view.runs.includes(view.of) ? view.of : view.runs[0]);

/** The number of a run's colour, which stays while other runs come and go. */
export const placeOf = (run) => view.colors[view.runs.indexOf(run)];

const listeners = [];

export const onChange = (listener) => listeners.push(listener);

/** The link to the present view with some changes. */
export const link = (changes) => format(view, changes);

/** The link to other runs, without what made sense only for the present ones. */
export const linkToRuns = (runs) =>
  link({
    runs,
    colors: [],
    chart: "",
    at: null,
    from: null,
    to: null,
    of: "",
    key: "",
    until: null,
    host: "",
    open: [],
    pick: [],
  });

/** Changes the view without a step in the browser's history. */
export function adjust(changes) {
  history.replaceState(null, "", link(changes));
  load();
}

export function go(href) {
  history.pushState(null, "", href);
  load();
}

/** Changes the view but not yet the URL, which browsers let change only so often. */
export function preview(changes) {
  Object.assign(view, changes);
  for (const listener of listeners) listener();
}

function load() {
  preview(parse(location.search));
}

addEventListener("popstate", load);
addEventListener("click", (event) => {
  const href = event.target.closest?.("a")?.getAttribute("href");
  if (href?.startsWith("?") && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    go(href);
  }
});
