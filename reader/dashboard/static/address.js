// A view as the query of a URL, and back. Pure.

/**
 * Every parameter but the runs and their colours, with its usual value, which a link leaves out.
 *
 * To put more of a view in the URL, add a line here: `view.NAME`, `link({NAME})` and
 * `adjust({NAME})` then work. The usual value gives the type: text, a boolean, a number (or null),
 * or a list of texts, for which the parameter is repeated. A new tab is also named in `TABS`.
 */
const USUAL = {
  tab: "charts",
  filter: "",
  chart: "", // The one key to show, large.
  x: ":iteration",
  smooth: 0,
  log: false,
  bands: true,
  attempts: false,
  at: null, // The iteration of the figures, if not the last.
  from: null,
  to: null,
  of: "", // The run of the Workers and System tabs, when several are overlaid.
  key: "",
  until: null,
  host: "",
  theme: "",
  show: "", // Of the first page: its table, or "settings".
  where: "",
  col: [],
  sort: "",
  desc: false,
  exact: false,
  by: [],
  open: [], // The groups whose runs the table lists.
  pick: [],
  metric: "",
};

export const TABS = { charts: "Charts", workers: "Workers", system: "System", config: "Config" };

const MOST_SMOOTHING = 0.9999;

/** `colors` has a number for each of `runs`. */
export function parse(search) {
  const query = new URLSearchParams(search);
  const view = { runs: [...new Set(query.getAll("run"))].filter(Boolean) };
  for (const [name, usual] of Object.entries(USUAL)) {
    const text = query.get(name);
    if (Array.isArray(usual)) view[name] = query.getAll(name).filter(Boolean);
    else if (!text) view[name] = usual;
    else if (typeof usual === "string") view[name] = text;
    else if (typeof usual === "boolean") view[name] = !["0", "false"].includes(text);
    else view[name] = Number.isFinite(+text) ? +text : usual;
  }
  const given = query.get("colors")?.match(/\d{1,6}/g) ?? [];
  view.colors = colorsFor(view.runs, { runs: view.runs, colors: given.map(Number) });
  view.smooth = Math.min(Math.max(view.smooth, 0), MOST_SMOOTHING);
  if (!Object.hasOwn(TABS, view.tab)) view.tab = USUAL.tab;
  if (view.from !== null && view.to !== null && view.from >= view.to) view.from = view.to = null;
  return view;
}

/** The query for `view` with `changes`. A run that stays keeps its colour. */
export function format(view, changes) {
  const next = { ...view, ...changes };
  const query = new URLSearchParams(next.runs.map((run) => ["run", run]));
  const colors = changes.colors ?? colorsFor(next.runs, view);
  if (colors.some((color, place) => color !== place)) query.set("colors", colors.join("."));
  for (const [name, usual] of Object.entries(USUAL)) {
    if (Array.isArray(usual)) for (const each of next[name]) query.append(name, each);
    else if (next[name] !== usual)
      query.set(name, typeof usual === "boolean" ? +next[name] : next[name]);
  }
  return `?${query}`;
}

/** The colour that each run had `before`, or else the first that is free. */
function colorsFor(runs, before) {
  const had = new Map(before.runs.map((run, place) => [run, before.colors[place]]));
  const taken = new Set(runs.map((run) => had.get(run)));
  let free = 0;
  return runs.map((run) => {
    if (had.get(run) !== undefined) return had.get(run);
    while (taken.has(free)) free++;
    return free++;
  });
}
