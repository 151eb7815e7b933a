// A run's state and its problems, in words.

import { counted, duration, h, some, whole } from "./dom.js";
import { chips } from "./findings.js";
import { link } from "./view.js";

const UNFINISHED = { failed: "nonfinite", stopped: "silent", running: "fine", waiting: "partial" };

export function status({ error, state, workers, guests, iteration, is_stale }) {
  if (error) return h("span.status.nonfinite", null, "Unreadable");
  if (state === "failed") return h("span.status.nonfinite", null, "Failed");
  if (is_stale && (workers.live || guests)) return h("span.status", null, "Unknown");
  if (workers.live || guests) return h("span.status.fine", null, "Running");
  if (state === "stopped") return h("span.status.silent", null, "Stopped");
  const isWaiting = state === "waiting" || (iteration === null && !workers.closed);
  return h("span.status", null, isWaiting ? "Waiting" : "Finished");
}

export function problems(summary) {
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
export function troubles({ run, findings = [], nonfinite: keys = [] }) {
  if (findings.length) return chips(findings, link({ runs: [run], tab: "workers" }));
  return keys.length ? [h("span.chip.nonfinite", null, `NaN or inf in ${some(keys, 1)}`)] : [];
}

export function headcount({ workers = {}, guests, world_size }) {
  const size = world_size ?? Object.values(workers).reduce((a, b) => a + b, 0);
  const live = workers.live && workers.live !== size ? `${whole(workers.live)} of ` : "";
  return live + counted(size, "worker") + (guests ? `, ${counted(guests, "guest")}` : "");
}

export const updated = ({ idle_s }) =>
  idle_s == null ? "" : idle_s < 10 ? "just now" : `${duration(idle_s)} ago`;

/** A chip for each state but "finished" among a group's runs. */
export function stateCounts(states) {
  return Object.entries(UNFINISHED).map(([state, tone]) => {
    const count = states.filter((each) => each === state).length;
    return count > 0 && h(`span.chip.${tone}`, null, `${whole(count)} ${state}`);
  });
}
