// Overlaid runs in groups, each of which the charts draw as a mean with its interval.

import { get, job } from "./api.js";
import { byId, counted, fill, h, swatch } from "./dom.js";
import { showGroupMenu } from "./menus.js";
import { stateCounts } from "./status.js";
import { placeOf, preview, view } from "./view.js";

let answer = null; // The server's, with the `stamp` of the runs and settings that it is for.
let basis = "";

const stamp = () => JSON.stringify([view.runs, view.by]);

export const isGrouped = () => view.by.length > 0 && view.runs.length > 1;

const isAnswered = () => answer?.stamp === stamp();

const groups = () => (isAnswered() && answer.groups) || [];

/** The number of a run's colour, which is its group's while there are groups. */
export function colorOf(run) {
  if (!isGrouped() || !view.runs.includes(run)) return placeOf(run);
  return Math.max(
    0,
    groups().findIndex(({ runs }) => runs.includes(run)),
  );
}

/** `summaries` are those of the runs on show. */
export function showGroups(summaries) {
  // A run that is new, or has started again, may have another config.
  basis = JSON.stringify(summaries.map(({ settings, record }) => [settings, record?.group]));
  const states = new Map(summaries.map(({ run, state }) => [run, state]));
  const menu = byId("chart-group-menu");
  menu.hidden = view.runs.length < 2;
  if (answer) showGroupMenu(menu, answer.choices, isAnswered() ? answer.by : view.by);
  const problems = isGrouped() && isAnswered() ? answer.problems : [];
  fill(
    byId("legend"),
    isGrouped() && groups().map((group, place) => legendEntry(group, place, states)),
    problems.map((text) => h("li", null, h("span.chip.nonfinite", null, text))),
  );
  if (summaries.length) fetchGroups();
}

const fetchGroups = job("groups", async () => {
  const isWanted = isGrouped() || byId("chart-group-menu").open;
  if (!isWanted || view.runs.length < 2 || (isAnswered() && answer.basis === basis)) return;
  const asked = { stamp: stamp(), basis };
  answer = { ...(await get("groups", { run: view.runs, by: view.by })), ...asked };
  preview({});
});

/** A line for each group, in the form that series.js describes. */
export function groupSources(summaries) {
  const versions = new Map(summaries.map(({ run, version }) => [run, version]));
  return groups().flatMap(({ name, runs }, place) => {
    const run = runs.filter((each) => versions.has(each));
    const version = run.map((each) => versions.get(each)).join();
    return run.length
      ? { id: `group ${name}`, label: name, place, version, route: "mean", query: { run } }
      : [];
  });
}

/** From each run's latest value, each group's mean. The server writes a NaN or an inf as text. */
export function groupValues(latest) {
  const values = new Map(latest.map(({ label, value }) => [label, value]));
  return groups().flatMap(({ name, runs }, place) => {
    const own = runs.filter((run) => values.has(run)).map((run) => values.get(run));
    const spoiled = own.find((value) => typeof value === "string");
    const value = spoiled ?? own.reduce((sum, each) => sum + each / own.length, 0);
    return own.length ? { label: name, place, value } : [];
  });
}

function legendEntry({ name, runs }, place, states) {
  const marks = stateCounts(runs.map((run) => states.get(run)));
  const size = counted(runs.length, "run") + (runs.length === 1 ? ", so no interval" : "");
  return h("li", null, h("b", null, swatch(place), name), h("span.muted", null, size), marks);
}

byId("chart-group-menu").ontoggle = fetchGroups;
