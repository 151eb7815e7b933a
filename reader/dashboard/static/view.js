// What is on show. All of it is in the URL, so that a link shows the same to someone else.

export const MOST_RUNS = 8;

const DEFAULTS = {
  tab: "charts",
  filter: "",
  x: ":iteration",
  smooth: 0,
  log: false,
  bands: true,
  from: null,
  to: null,
  of: "", // The run of the Workers and System tabs, when several are overlaid.
  key: "",
  until: null,
  host: "",
  theme: "",
};

export const view = parse(location.search);

export const chosenRun = () => (view.runs.includes(view.of) ? view.of : view.runs[0]);

const listeners = [];

export const onChange = (listener) => listeners.push(listener);

/** The link to the present view with some changes. */
export function link(changes) {
  const next = { ...view, ...changes };
  const query = new URLSearchParams(next.runs.map((run) => ["run", run]));
  for (const [name, usual] of Object.entries(DEFAULTS)) {
    if (next[name] !== usual)
      query.set(name, typeof usual === "boolean" ? +next[name] : next[name]);
  }
  return `?${query}`;
}

/** The link to other runs, without what made sense only for the present ones. */
export const linkToRuns = (runs) =>
  link({ runs, from: null, to: null, of: "", key: "", until: null, host: "" });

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

function parse(search) {
  const query = new URLSearchParams(search);
  const parsed = { runs: [...new Set(query.getAll("run"))].filter(Boolean).slice(0, MOST_RUNS) };
  for (const [name, usual] of Object.entries(DEFAULTS)) {
    const text = query.get(name);
    if (!text) parsed[name] = usual;
    else if (typeof usual === "string") parsed[name] = text;
    else if (typeof usual === "boolean") parsed[name] = !["0", "false"].includes(text);
    else parsed[name] = Number.isFinite(+text) ? +text : usual;
  }
  parsed.smooth = Math.min(Math.max(parsed.smooth, 0), 0.99);
  if (!["workers", "system", "config"].includes(parsed.tab)) parsed.tab = "charts";
  return parsed;
}

addEventListener("popstate", load);
addEventListener("click", (event) => {
  const href = event.target.closest?.("a")?.getAttribute("href");
  if (href?.startsWith("?") && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    go(href);
  }
});
