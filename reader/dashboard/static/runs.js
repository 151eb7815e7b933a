// The list of runs, their table, and a run's header and config.

import { byId, counted, duration, fill, h, some, swatch, table, whole } from "./dom.js";
import { chips } from "./findings.js";
import { runColor } from "./palette.js";
import { go, link, linkToRuns, placeOf, view } from "./view.js";

const MOST_LINKS = 500;
const MOST_CHIPS = 6;

export function showRunList(names) {
  const typed = byId("run-filter").value.trim().toLowerCase();
  const all = [...new Set([...view.runs, ...names])].sort(
    new Intl.Collator("en", { numeric: true }).compare,
  );
  const found = all.filter((run) => run.toLowerCase().includes(typed));
  const rest = found.length - MOST_LINKS;
  const note =
    rest > 0
      ? `${whole(rest)} more: type to find them`
      : !found.length && (typed ? "No match" : "No runs");
  fill(byId("run-list"), found.slice(0, MOST_LINKS).map(runLink), note && h("p.muted", null, note));
}

function runLink(run) {
  const place = placeOf(run);
  const toggled = () =>
    view.runs.includes(run) ? view.runs.filter((each) => each !== run) : [...view.runs, run];
  const box = h("input", {
    type: "checkbox",
    defaultChecked: place >= 0,
    title: `Overlay ${run}`,
    ariaLabel: `Overlay ${run}`,
    style: { "accent-color": runColor(place ?? 0) },
    onchange: () => go(link({ runs: toggled() })),
  });
  return h(
    `div.${place >= 0 ? "chosen" : ""}`,
    null,
    box,
    h("a", { href: linkToRuns([run]), title: run }, run),
  );
}

function status({ error, state, workers, guests, iteration }) {
  if (error) return h("span.status.nonfinite", null, "Unreadable");
  if (state === "failed") return h("span.status.nonfinite", null, "Failed");
  if (workers.live || guests) return h("span.status.fine", null, "Running");
  if (state === "stopped") return h("span.status.silent", null, "Stopped");
  const isWaiting = state === "waiting" || (iteration === null && !workers.closed);
  return h("span.status", null, isWaiting ? "Waiting" : "Finished");
}

function problems(summary) {
  const { error, partial, unserved, refused, lost } = summary;
  if (error) return [h("span.chip.nonfinite", null, error)];
  return [
    unserved > 0 && h("span.chip.nonfinite", null, "No aggregator: start runfold aggregate"),
    partial && h("span.chip.partial", null, "Latest result is partial"),
    refused > 0 && h("span.chip.slow", null, `${counted(refused, "snapshot")} refused`),
    lost > 0 && h("span.chip.nonfinite", null, `${counted(lost, "snapshot")} lost`),
  ].filter(Boolean);
}

/** A run that has long been at rest is not judged for this list, but its last NaNs are known. */
function troubles({ run, findings = [], nonfinite: keys = [] }) {
  if (findings.length) return chips(findings, link({ runs: [run], tab: "workers" }));
  return keys.length ? [h("span.chip.nonfinite", null, `NaN or inf in ${some(keys, 1)}`)] : [];
}

function headcount({ workers = {}, guests, world_size }) {
  const size = world_size ?? Object.values(workers).reduce((a, b) => a + b, 0);
  const live = workers.live && workers.live !== size ? `${whole(workers.live)} of ` : "";
  return live + counted(size, "worker") + (guests ? `, ${counted(guests, "guest")}` : "");
}

const updated = ({ idle_s }) =>
  idle_s == null ? "" : idle_s < 10 ? "just now" : `${duration(idle_s)} ago`;

/** A nested config as [path, text] pairs. */
function flattened(config = {}, prefix = "") {
  return Object.entries(config).flatMap(([name, value]) => {
    const isNested = value?.constructor === Object && Object.keys(value).length;
    if (isNested) return flattened(value, `${prefix}${name}.`);
    return [[prefix + name, typeof value === "string" ? value : JSON.stringify(value)]];
  });
}

function compared(summaries) {
  const configs = summaries.map(({ config }) => new Map(flattened(config)));
  const names = [...new Set(configs.flatMap((config) => [...config.keys()]))];
  const differing = new Set(
    names.filter((name) => new Set(configs.map((each) => each.get(name))).size > 1),
  );
  return { configs, names, differing };
}

export function showOverview({ server, names, runs }) {
  if (!names.length) return fill(byId("overview"), welcome(server));
  const { configs, differing } = compared(runs);
  const rows = runs.map((summary, place) => {
    const pairs = [...configs[place]].sort(([a], [b]) => differing.has(b) - differing.has(a));
    const settings = pairs
      .slice(0, MOST_CHIPS)
      .map(([name, text]) => h("span.pair", null, h("span", null, name), text));
    const cells = [
      h("a", { href: linkToRuns([summary.run]) }, summary.run),
      [status(summary), ...troubles(summary), ...problems(summary)],
      summary.iteration == null ? "–" : whole(summary.iteration),
      headcount(summary),
      updated(summary),
      [
        ...settings,
        pairs.length > MOST_CHIPS && h("span.muted", null, `+${pairs.length - MOST_CHIPS}`),
      ],
    ];
    return h(
      "tr",
      null,
      cells.map((cell) => h("td", null, cell)),
    );
  });
  const which = runs.length < names.length ? `The ${runs.length} most recently active of ` : "";
  fill(
    byId("overview"),
    h(
      "header",
      null,
      h("h1", null, "Runs"),
      h("span.muted", null, `${which}${counted(names.length, "run")} on ${server}`),
    ),
    table(["Run", "Health", "Iteration", "Workers", "Last result", "Config"], rows),
  );
}

function welcome(server) {
  const example = `from runfold import Producer

with Producer(run="first", url=${JSON.stringify(server)}) as metrics:
    for iteration in range(100):
        metrics.log_value("loss", 1 / (1 + iteration))
        metrics.flush(iteration)`;
  return h(
    "div.welcome",
    null,
    h("h1", null, "No runs yet"),
    h("p", null, "A run appears here as soon as a worker joins it. To try it:"),
    h("pre", null, example),
    h(
      "p.muted",
      null,
      "Results need an aggregator: ",
      h("code", null, "runfold up"),
      " and ",
      h("code", null, "runfold run"),
      " include one, and ",
      h("code", null, "runfold aggregate"),
      " starts one.",
    ),
  );
}

/** `summaries` is null until the server has answered. */
export function showHeader(summaries) {
  const lines = view.runs.map((run) => {
    const summary = summaries?.find((each) => each.run === run);
    const name = h("h1", null, view.runs.length > 1 && swatch(placeOf(run)), run);
    if (!summary)
      return h(
        "div",
        null,
        name,
        summaries && h("span.chip.slow", null, "This server has no such run"),
      );
    const facts = [
      summary.iteration != null && `iteration ${whole(summary.iteration)}`,
      summary.attempt > 0 && `attempt ${summary.attempt}`,
      !summary.error && headcount(summary),
      updated(summary) && `last result ${updated(summary)}`,
    ];
    return h(
      "div",
      null,
      name,
      status(summary),
      h("span.muted", null, facts.filter(Boolean).join(" · ")),
      problems(summary),
    );
  });
  fill(byId("run-header"), lines);
}

export function showConfig(summaries) {
  const { configs, names, differing } = compared(summaries);
  const rows = names.map((name) => {
    const values = configs.map((config) => h("td.text", null, config.get(name) ?? "–"));
    return h(`tr.${differing.has(name) ? "differs" : ""}`, null, h("td", null, name), values);
  });
  const runs = summaries.map(({ run }) => [swatch(placeOf(run)), run]);
  const none = h(
    "p.placeholder",
    null,
    "No config. Pass config={…} to the Producer to keep it with the run.",
  );
  fill(byId("config-tab"), rows.length ? table(["Setting", ...runs], rows) : none);
}
