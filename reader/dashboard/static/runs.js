// The list of runs, and the header and the config of those on show.

import { byId, counted, fill, h, inOrder, swatch, table, whole } from "./dom.js";
import { colorOf, isGrouped } from "./groups.js";
import { runColor } from "./palette.js";
import { headcount, problems, stateCounts, status, updated } from "./status.js";
import { go, link, linkToRuns, view } from "./view.js";

const MOST_LINKS = 500;
const MOST_LINES = 4; // Of the header. More runs get only their names.
const RECORD = ["group", "tags", "notes", "command", "commit", "hosts", "versions"];

let listed = "";

export function showRunList(names) {
  const typed = byId("run-filter").value.trim().toLowerCase();
  const all = inOrder([...new Set([...view.runs, ...names])]);
  const found = all.filter((run) => run.toLowerCase().includes(typed));
  // Overviews come every second, and hundreds of links take long to make.
  const look = JSON.stringify([found, typed, link({}), view.runs.map(colorOf)]);
  if (look === listed) return;
  listed = look;
  const rest = found.length - MOST_LINKS;
  const note =
    rest > 0
      ? `${whole(rest)} more: type to find them`
      : !found.length && (typed ? "No match" : "No runs");
  fill(byId("run-list"), found.slice(0, MOST_LINKS).map(runLink), note && h("p.muted", null, note));
}

function runLink(run) {
  const place = colorOf(run);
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

/** `summaries` is null until the server has answered. `hints` name runs near an unknown one. */
export function showHeader(summaries, hints) {
  const [byName, hintOf] = [new Map(summaries?.map((each) => [each.run, each])), new Map(hints)];
  const absence = (run) => {
    const words = ["This server has no such run", hintOf.get(run)].filter(Boolean).join("; ");
    return summaries && h("span.chip.slow", null, words);
  };
  if (view.runs.length <= MOST_LINES) {
    const line = (run) => {
      const name = h("h1", null, view.runs.length > 1 && swatch(colorOf(run)), run);
      return h("div", null, name, byName.has(run) ? facts(byName.get(run)) : absence(run));
    };
    return fill(byId("run-header"), view.runs.map(line));
  }
  const entry = (run) => {
    const summary = byName.get(run);
    const marks = summary
      ? [summary.state !== "finished" && status(summary), ...problems(summary)].filter(Boolean)
      : [absence(run)].filter(Boolean);
    // Groups have a legend of their own, which counts their states.
    if (isGrouped() && !(summary ? problems(summary) : marks).length) return [];
    return h("li", null, h("span", null, swatch(colorOf(run)), run), marks);
  };
  const entries = view.runs.flatMap(entry);
  const states = stateCounts((summaries ?? []).map(({ state }) => state));
  fill(
    byId("run-header"),
    h("div", null, h("h1", null, counted(view.runs.length, "run")), states),
    entries.length > 0 && h("ul", { tabIndex: 0, ariaLabel: "Overlaid runs" }, entries),
  );
}

function facts(summary) {
  const words = [
    summary.iteration != null && `iteration ${whole(summary.iteration)}`,
    summary.attempt > 0 && `attempt ${summary.attempt}`,
    !summary.error && headcount(summary),
    updated(summary) && `last result ${updated(summary)}`,
  ];
  const text = words.filter(Boolean).join(" · ");
  return [status(summary), h("span.muted", null, text), problems(summary)];
}

export function showConfig(summaries) {
  const runs = summaries.map(({ run }) => [swatch(colorOf(run)), run]);
  const settings = rowsOf(summaries.map(({ settings }) => settings));
  const records = rowsOf(summaries.map(({ record }) => record && recordTexts(record)));
  const none = "No config. Pass config={…} to the Producer to keep it with the run.";
  fill(
    byId("config-tab"),
    settings.length ? table(["Setting", ...runs], settings) : h("p.placeholder", null, none),
    records.length > 0 && table(["Record", ...runs], records),
  );
}

function recordTexts({ tags, commit, dirty, hosts, versions, ...rest }) {
  const texts = {
    ...rest,
    tags: tags.join(", "),
    commit: commit && commit + (dirty ? " (dirty)" : ""),
    hosts: hosts.join(", "),
    versions: Object.entries(versions)
      .map((pair) => pair.join(" "))
      .join(", "),
  };
  return RECORD.filter((name) => texts[name]).map((name) => [name, texts[name]]);
}

/** From each run's [name, text] pairs. The rows in which runs differ come first. */
function rowsOf(pairs) {
  const runs = pairs.map((own) => new Map(own));
  const rows = [...new Set(runs.flatMap((own) => [...own.keys()]))].map((name) => {
    const texts = runs.map((own) => own.get(name));
    const cell = (text = "–") => h("td.text", null, text);
    const differs = new Set(texts).size > 1;
    const mark = differs && h("span.unseen", null, " (differs)");
    return [
      differs,
      h(`tr.${differs ? "differs" : ""}`, null, h("td", null, name, mark), texts.map(cell)),
    ];
  });
  return rows.sort(([a], [b]) => b - a).map(([, row]) => row);
}
