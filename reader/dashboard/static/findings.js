// A run's findings: in full with their stacks, or in brief. The server has made every verdict.

import { counted, h } from "./dom.js";

const MOST_CHIPS = 3;

export const KINDS = {
  failed: { title: "Failed", tone: "nonfinite" },
  hung: { title: "Hung", tone: "nonfinite" },
  silent: { title: "Silent", tone: "silent" },
  slow: { title: "Slow", tone: "slow" },
  nonfinite: { title: "NaN or inf", tone: "nonfinite" },
  diverged: { title: "Diverged", tone: "nonfinite" },
};

/** Links to `href`, one for each of the first few findings. */
export function chips(findings, href, whose) {
  // Findings about different keys may read the same in brief.
  const distinct = new Map(findings.map((each) => [`${each.kind} ${each.who}`, each]));
  return [...distinct.values()].slice(0, MOST_CHIPS).map(({ kind, who }) => {
    const { title, tone } = KINDS[kind];
    return h(`a.chip.${tone}`, { href }, who ? `${title}: ${who}` : title, whose);
  });
}

/** `when` names the iterations that were judged, unless they are all. */
export function verdicts({ findings, more_findings }, when) {
  if (!findings.length) return h("article.verdict.fine", null, `Nothing is found wrong${when}`);
  return [
    when && h("p.muted", null, `What was wrong${when}:`),
    findings.map(verdict),
    more_findings > 0 &&
      h("p.muted", null, `and ${counted(more_findings, "more finding")}; see runfold why --all`),
  ];
}

function verdict({ kind, lines: [first, ...rest], groups, more_groups }) {
  const { title, tone } = KINDS[kind];
  const stacks = groups.filter(({ where, stack }) => where || stack.length);
  return h(
    `article.verdict.${tone}`,
    { dataset: { kind } },
    h("header", null, h("h3", null, title), h("b", null, first)),
    rest.length > 0 && h("pre", null, rest.join("\n")),
    stacks.length > 0 && h("div.stacks", null, stacks.map(group)),
    more_groups > 0 && h("p", null, `and ${counted(more_groups, "more group")}`),
  );
}

function group({ who, workers, role, where, stack, timers }) {
  const facts = [role === "waiting" && "held up", workers > 2 && counted(workers, "worker")];
  const frames = stack.length ? stack : [where];
  const spot = where.match(/\(.+?:\d+\)/)?.[0]; // The user's own file and line.
  return h(
    `section.stack.${role}`,
    { dataset: { role } },
    h("h4", null, who, h("span.muted", null, facts.filter(Boolean).join(" · "))),
    timers.length > 0 && h("p", null, `inside ${timers.join(" › ")}`),
    // Innermost first, so that the line that matters needs no scrolling.
    h(
      "ol.text",
      { tabIndex: 0, ariaLabel: `The stack of ${who}, innermost first` },
      frames.toReversed().map((frame) => h(spot && frame.endsWith(spot) ? "li.own" : "li", null, frame)),
    ),
  );
}
