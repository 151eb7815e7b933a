// Shows the page again whenever the view changes or the server sends an overview.

import { TABS } from "./address.js";
import { listen } from "./api.js";
import { showCharts } from "./charts.js";
import { byId, fill, h } from "./dom.js";
import { plotly } from "./plot.js";
import { showConfig, showHeader, showOverview, showRunList } from "./runs.js";
import { showSystem } from "./system.js";
import { adjust, link, linkToRuns, onChange, view } from "./view.js";
import { showWorkers } from "./workers.js";

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
let overview = null; // The last one, with the runs that it was asked for.

function show() {
  const runs = view.runs;
  listen(
    runs,
    (next) => ((overview = { ...next, asked: runs.join("\n") }), render()),
    showConnection,
  );
  byId("tooltip").hidden = true;
  render();
}

function render() {
  const isCurrent = overview?.asked === view.runs.join("\n");
  const summaries = (overview?.runs ?? []).filter(({ run }) => view.runs.includes(run));
  showTheme();
  document.title = [...view.runs, "runfold"].join(" · ");
  byId("home").href = linkToRuns([]);
  byId("overview").hidden = view.runs.length > 0;
  byId("run").hidden = !view.runs.length;
  if (overview) showRunList(overview.names);
  if (!view.runs.length) return isCurrent && showOverview(overview);
  showTabs();
  showHeader(isCurrent ? summaries : null);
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
}

function showTheme() {
  const isDark = view.theme ? view.theme === "dark" : prefersDark.matches;
  document.documentElement.dataset.theme = isDark ? "dark" : "light";
  byId("theme").textContent = isDark ? "Light" : "Dark";
}

function showConnection(isLive) {
  byId("connection").textContent = isLive ? "Live" : "Offline";
  byId("connection").className = `status ${isLive ? "fine" : "nonfinite"}`;
}

byId("theme").onclick = () => adjust({ theme: byId("theme").textContent.toLowerCase() });
byId("run-filter").oninput = render;
prefersDark.onchange = render;
document.addEventListener("visibilitychange", show);
onChange(show);
show();
plotly().catch(() => {}); // It loads while the server reads. Drawing reports a failure.
