// Shows the page again whenever the view changes or the server sends an overview.

import { TABS } from "./address.js";
import { showCharts } from "./charts.js";
import { isConnected, listen } from "./connection.js";
import { Cursor } from "./cursor.js";
import { byId, fill, h } from "./dom.js";
import { showGroups } from "./groups.js";
import { warmUp } from "./plot.js";
import { showConfig, showHeader, showRunList } from "./runs.js";
import { showSweep } from "./sweep.js";
import { showSystem } from "./system.js";
import { adjust, link, linkToRuns, onChange, view } from "./view.js";
import { showWorkers } from "./workers.js";

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
let overview = null; // The last one, with the runs that it was asked for.

function show() {
  const asked = view.runs.join("\n");
  const hear = (next) => {
    overview = { ...next, asked, at: Date.now() };
    render();
  };
  listen(view.runs, hear, render);
  if (view.runs.length && view.tab !== "charts") warmUp(); // The charts choose their own moment.
  const focused = document.activeElement;
  render();
  Cursor.tidyUp();
  // The control that led here has gone, and the keyboard must not start over from the top.
  const hasTwin = ![focused, document.body].includes(document.activeElement);
  if (!focused.checkVisibility() && !hasTwin) byId("content").focus({ preventScroll: true });
}

/** The runs' summaries. While no newer ones come, they age, and are marked as unconfirmed. */
function aged({ runs, at }) {
  if (isConnected()) return runs;
  const sinceS = (Date.now() - at) / 1000;
  const age = ({ idle_s }) => (idle_s == null ? null : idle_s + sinceS);
  return runs.map((summary) => ({ ...summary, idle_s: age(summary), is_stale: true }));
}

function render() {
  const isCurrent = overview?.asked === view.runs.join("\n");
  const all = overview ? aged(overview) : [];
  const summaries = view.runs.flatMap((run) => all.find((each) => each.run === run) ?? []);
  showTheme();
  document.title = [...view.runs, "runfold"].join(" · ");
  byId("home").href = linkToRuns([]);
  byId("overview").hidden = view.runs.length > 0;
  byId("run").hidden = !view.runs.length;
  if (overview) showRunList(overview.names);
  if (!view.runs.length) return showSweep(isCurrent ? overview : null, all);
  showTabs();
  showHeader(isCurrent ? summaries : null, overview?.hints);
  showGroups(summaries);
  showCharts(summaries);
  showWorkers(summaries);
  showSystem(summaries);
  if (view.tab === "config" && isCurrent) showConfig(summaries);
}

function showTabs() {
  const links = Object.entries(TABS).map(([tab, title]) => {
    byId(`${tab}-tab`).hidden = tab !== view.tab;
    return h(
      "a",
      { href: link({ tab, key: "", until: null }), ariaCurrent: tab === view.tab ? "page" : null },
      title,
    );
  });
  fill(byId("tabs"), links);
  fill(byId("tab-title"), TABS[view.tab]);
}

function showTheme() {
  const isDark = view.theme ? view.theme === "dark" : prefersDark.matches;
  document.documentElement.dataset.theme = isDark ? "dark" : "light";
  byId("theme").textContent = isDark ? "Light" : "Dark";
}

byId("theme").onclick = () => adjust({ theme: byId("theme").textContent.toLowerCase() });
byId("skip").onclick = (event) => {
  event.preventDefault(); // A fragment in the URL would be a step for Back.
  byId("content").focus();
};
byId("run-filter").oninput = render;
prefersDark.onchange = render;
document.addEventListener("visibilitychange", show);
onChange(show);
show();
