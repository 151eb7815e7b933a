// The table of runs, from the server's rows.

import { isConnected } from "./connection.js";
import { counted, h, number, whole } from "./dom.js";
import { problems, stateCounts, status, troubles, updated } from "./status.js";
import { link, linkToRuns, view } from "./view.js";

const NONFINITE = { nan: "NaN", inf: "inf", "-inf": "-inf" };
const HIGHER_IS_BETTER = /acc|return|reward|score|f1|auroc|precision|recall|per_s/i;

/** `judged` has the summaries of the most recently active runs, with their findings. */
export function runsTable(table, judged = [], most = Infinity) {
  const summaries = new Map(judged.map((summary) => [summary.run, summary]));
  const lines = new Map(table.runs.map((line) => [line.run, line]));
  const is_stale = !isConnected();
  const shares = table.columns.map((column, at) => column.id === table.sort && sharesOf(table, at));
  const runRow = (run) =>
    row({ ...summaries.get(run), ...lines.get(run), is_stale }, table.columns, shares);
  const bodies = table.groups
    ? table.groups.slice(0, most).map((group) => {
        const members = view.open.includes(group.name) ? group.runs.map(runRow) : [];
        return h("tbody.grouped", null, groupRow(group, lines, table.columns, shares), members);
      })
    : h("tbody", null, [...lines.keys()].slice(0, most).map(runRow));
  const head = h(
    "tr",
    null,
    h("th.tick", null, h("span.unseen", null, "Ticked"), box("Tick all runs", {})),
    heading({ id: ":name", title: table.groups ? "Group" : "Run", kind: "name" }, table.sort),
    heading({ id: ":state", title: "State", kind: "about" }, table.sort),
    table.columns.map((column) => heading(column, table.sort)),
  );
  return h(
    "div.table",
    { tabIndex: 0 },
    h("table", { ariaLabel: "Runs" }, h("thead", null, head), bodies),
  );
}

/** The table as rows of cells, with a heading first. Metrics are numbers where they can be. */
export function tableNumbers({ columns, runs, groups }) {
  const title = ({ id, title, kind }) => (kind === "about" ? title : id.replace(/^:/, ""));
  const groupOf = new Map(groups?.flatMap(({ name, runs }) => runs.map((run) => [run, name])));
  return [
    ["Run", "State", ...(groups ? ["Grouped as"] : []), ...columns.map(title)],
    ...runs.map(({ run, state, cells }) => [
      ...[run, state ?? "unreadable", ...(groups ? [groupOf.get(run)] : [])],
      ...cells.map((text, at) => (columns[at].kind === "about" ? text : numberOrText(text))),
    ]),
  ];
}

/** A cell for a CSV, in which text that starts with a minus would be guarded as a formula. */
export function numberOrText(text) {
  if (/^-?\d+$/.test(text)) return BigInt(text);
  return text && Number.isFinite(+text) && /^-/.test(text) ? +text : text;
}

function box(ariaLabel, dataset) {
  const input = { type: "checkbox", ariaLabel, dataset };
  return h("label", null, h("input", input));
}

function heading({ id, title, kind, which }, sort) {
  const isSorted = id === sort;
  const isHighFirst = which === "highest" || (which === "last" && HIGHER_IS_BETTER.test(title));
  const href = link({ sort: id, desc: isSorted ? !view.desc : isHighFirst });
  return h(
    `th.${kind}`,
    { scope: "col", ariaSort: isSorted ? (view.desc ? "descending" : "ascending") : null },
    h("a", { href }, title, which && h("small", null, ` ${which}`)),
  );
}

function row(line, columns, shares) {
  const { run, cells } = line;
  return h(
    `tr.${line.state === "failed" ? "failed" : ""}`,
    { dataset: { run } },
    h("td.tick", null, box(`Tick ${run}`, { run })),
    h("th.name", { scope: "row" }, h("a", { href: linkToRuns([run]) }, run)),
    h("td.state", null, status(line), troubles(line), problems(line)),
    columns.map((column, at) => marked(cell(column, cells[at], line, shares[at]), column, line)),
  );
}

function groupRow({ name, runs, cells, diverged, shorter }, lines, columns, shares) {
  const isOpen = view.open.includes(name);
  const open = isOpen ? view.open.filter((each) => each !== name) : [...view.open, name];
  const toggle = { href: link({ open }), ariaExpanded: isOpen };
  return h(
    "tr.summary",
    { dataset: { group: name } },
    h("td.tick", null, box(`Tick the runs of ${name}`, { group: name })),
    h("th.name", { scope: "rowgroup" }, h("a", toggle, name)),
    h(
      "td.state",
      null,
      h("span.muted", null, counted(runs.length, "run")),
      stateCounts(runs.map((run) => lines.get(run).state)),
      shorter > 0 && h("span.chip.partial", null, `${whole(shorter)} shorter`),
    ),
    columns.map((column, at) => {
      if (!cells[at]) return column.kind === "metric" ? cell(column, null) : h("td");
      const element = cell(column, cells[at].text, lines.get(runs[0]), shares[at]);
      if (column.kind === "metric") element.append(spread(cells[at], runs.length));
      return marked(element, column, { diverged });
    }),
  );
}

/** A lowest or highest value says so if its key has ended badly, which is why it is sorted late. */
function marked(element, { id }, { diverged }) {
  if (diverged.includes(id)) element.append(h("small.nonfinite", null, " then NaN or inf"));
  return element;
}

function spread({ text, interval, runs }, size) {
  const [low, high] = interval ?? [];
  const reach = view.exact ? `${low} to ${high}` : `± ${number(+(high - text).toPrecision(2))}`;
  const words = [interval && reach, runs < size && `of ${counted(runs, "run")}`];
  const title = interval ? `95% interval: ${low} to ${high}` : "";
  return h("small", { title }, words.filter(Boolean).join(", "));
}

function cell({ id, kind }, text, line, shareOf) {
  if (text === null) {
    const words = { metric: "not logged", setting: "not set" }[kind] ?? "none";
    const dash = h("span", { ariaHidden: true }, "–");
    return h(`td.${kind}.muted`, { title: words }, dash, h("span.unseen", null, words));
  }
  if (kind === "setting") return h("td.setting", null, h("div", null, text));
  if (kind === "about") return h(`td.about.of-${id.slice(1)}`, null, about(id, text, line));
  if (NONFINITE[text]) return h("td.metric.nonfinite", null, h("span", null, NONFINITE[text]));
  const style = shareOf ? { "--share": `${(4 + 96 * shareOf(+text)).toFixed(1)}%` } : {};
  return h(
    `td.metric.${shareOf ? "barred" : ""}`,
    { title: text, style },
    h("span", null, view.exact ? text : number(+text)),
  );
}

function about(id, text, { tags, is_stale }) {
  if (id === ":tags") return tags.map((tag) => h("span.tag", null, tag));
  if (id === ":updated") return is_stale ? "unknown" : updated({ idle_s: +text });
  if (id === ":iteration" || id === ":workers") return whole(BigInt(text));
  return h("div", null, text);
}

/** Gives what says where a value lies between a metric's lowest and highest. */
function sharesOf({ runs, columns }, at) {
  const values = runs.map(({ cells }) => +(cells[at] ?? NaN)).filter(Number.isFinite);
  if (columns[at].kind !== "metric" || values.length < 2) return null;
  const [low, high] = [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b)));
  return high > low ? (value) => (value / 2 - low / 2) / (high / 2 - low / 2) : null;
}
