// The first page: all the runs, as a table or by what their settings did.
// The server filters, groups and sorts them.

import { get, job } from "./api.js";
import { byId, counted, fill, h, whole } from "./dom.js";
import { effectsImage, effectsNumbers, showEffects } from "./effects.js";
import { showColumnMenu, showGroupMenu } from "./menus.js";
import { csvFile, download } from "./saving.js";
import { runsTable, tableNumbers } from "./table.js";
import { adjust, link, linkToRuns, view } from "./view.js";

const VIEWS = { "": "Table", settings: "What matters" };
const PAGE = 100;

let overview = null;
let judged = []; // The summaries of the most recently active runs.
let table = null; // The last answer, with the query and the overview that it was asked for.
let pages = 1;

const query = () => ({
  where: view.where,
  col: view.col,
  by: view.by,
  sort: view.sort,
  desc: view.desc,
  metric: view.metric,
  effects: view.show === "settings",
});

/** Until then, the address knows of a choice that the table does not. */
const isAnswered = () => table.stamp === JSON.stringify(query());

/** `latest` is null until the server's first overview, for which the table does not wait. */
export function showSweep(latest, summaries) {
  [overview, judged] = [latest, summaries];
  render();
  fetchTable();
}

const fetchTable = job("runs", async () => {
  const asked = { stamp: JSON.stringify(query()), overview };
  if (view.runs.length || (table?.stamp === asked.stamp && table.overview === overview)) return;
  const answer = await get("runs", query());
  if (table?.stamp !== asked.stamp) pages = 1;
  table = { ...answer, ...asked };
  render();
});

function render() {
  const isEmpty = table?.total === 0;
  byId("sweep").hidden = !table || isEmpty;
  fill(byId("welcome"), isEmpty && overview && welcome(overview.server));
  if (!table || isEmpty || view.runs.length) return;
  const isTable = view.show !== "settings";
  byId("sweep").dataset.show = isTable ? "table" : "settings";
  showHead();
  showGroupMenu(byId("group-menu"), table.choices, isAnswered() ? table.by : view.by);
  showColumnMenu(table, isAnswered() || !view.col.length ? null : view.col);
  if (isTable) showTable();
  else if (table.effects !== undefined) showEffects(table);
}

function showHead() {
  const { runs, total, groups, problems } = table;
  const count = (runs.length < total ? `${whole(runs.length)} of ` : "") + counted(total, "run");
  const parts = [count, groups && `in ${counted(groups.length, "group")}`];
  byId("sweep-count").textContent = parts.filter(Boolean).join(" ");
  byId("sweep-server").textContent = overview ? `on ${overview.server}` : "";
  fill(
    byId("sweep-views"),
    Object.entries(VIEWS).map(([show, title]) => {
      const ariaCurrent = (show === "settings") === (view.show === "settings") ? "page" : null;
      return h("a", { href: link({ show }), ariaCurrent }, title);
    }),
  );
  if (byId("where").value !== view.where) byId("where").value = view.where;
  byId("exact").checked = view.exact;
  fill(
    byId("sweep-problems"),
    problems.map((text) => h("p", null, text[0].toUpperCase() + text.slice(1))),
  );
  const chosen = view.pick.length ? view.pick : runs.map(({ run }) => run);
  const overlay = byId("overlay");
  overlay.hidden = !chosen.length;
  overlay.href = linkToRuns(chosen);
  overlay.textContent = view.pick.length
    ? `Overlay ${whole(chosen.length)} ticked`
    : `Overlay ${counted(chosen.length, "run")}`;
  byId("unpick").hidden = !view.pick.length;
}

function showTable() {
  const { runs, groups, problems } = table;
  const rest = (groups ?? runs).length - pages * PAGE;
  const none = !problems.length && h("p.placeholder", null, "No run passes all of the filter.");
  fill(byId("sweep-table"), runs.length ? runsTable(table, judged, pages * PAGE) : none);
  byId("sweep-more").hidden = rest <= 0;
  byId("sweep-more").textContent = `Show more (${counted(rest, groups ? "group" : "run")} left)`;
  const picked = new Set(view.pick);
  for (const box of byId("sweep-table").querySelectorAll("input")) {
    const ticks = runsOf(box).map((run) => picked.has(run));
    box.checked = ticks.every(Boolean);
    box.indeterminate = !box.checked && ticks.some(Boolean);
  }
}

/** The runs that a checkbox stands for: one, a group's, or all that pass the filter. */
function runsOf({ dataset: { run, group } }) {
  if (run !== undefined) return [run];
  if (group !== undefined) return table.groups.find(({ name }) => name === group).runs;
  return table.runs.map((each) => each.run);
}

function welcome(server) {
  const example = `from runfold import Producer

with Producer(run="first", url=${JSON.stringify(server)}) as metrics:
    for iteration in range(100):
        metrics.log_value("loss", 1 / (1 + iteration))
        metrics.flush(iteration)`;
  const code = (text) => h("code", null, text);
  return h(
    "div.welcome",
    null,
    h("h1", null, "No runs yet"),
    h("p", null, "A run appears here as soon as a worker joins it. To try it:"),
    h("pre", { tabIndex: 0 }, example),
    h(
      "p.muted",
      null,
      ["Results need an aggregator: ", code("runfold up"), " and ", code("runfold run")],
      [" include one, and ", code("runfold aggregate"), " starts one."],
    ),
  );
}

byId("sweep-table").onchange = ({ target }) => {
  const own = new Set(runsOf(target));
  const others = view.pick.filter((run) => !own.has(run));
  adjust({ pick: target.checked ? [...others, ...own] : others });
};
byId("where").oninput = ({ target }) => adjust({ where: target.value });
byId("exact").onchange = ({ target }) => adjust({ exact: target.checked });
byId("unpick").onclick = () => (adjust({ pick: [] }), byId("overlay").focus());
byId("sweep-more").onclick = () => (pages++, render());
byId("sweep-numbers").onclick = () => {
  const isEffects = view.show === "settings" && table.effects;
  download(csvFile(isEffects ? effectsNumbers() : tableNumbers(table)), "runs", "csv");
};
byId("sweep-image").onclick = async () => download(await effectsImage(), "settings", "png");
