// The keys of the runs on show, with their latest values.

import { getAll } from "./api.js";
import { CLOCKS } from "./readout.js";
import { view } from "./view.js";

const catalogs = new Map(); // [run, attempt] as JSON → {version, keys, derived, items, figures}.

const idOf = ({ run, attempt }) => JSON.stringify([run, attempt]);

/** {keys, derived, items}, each a Map to the latest value, and `figures`, to their kinds. */
export const catalogOf = (run, attempt) => catalogs.get(idOf({ run, attempt }));

export const numericKeys = (run) => [...(catalogOf(run)?.keys.keys() ?? [])];

/** The names in one of the three lists, of any run on show. */
export const named = (list) => [
  ...new Set([...catalogs.values()].flatMap((catalog) => [...catalog[list].keys()])),
];

/** `wanted` has {run, attempt, version} for each. */
export function keepCatalogs(wanted) {
  const ids = new Set(wanted.map(idOf));
  for (const id of catalogs.keys()) if (!ids.has(id)) catalogs.delete(id);
}

/** Fetches those that have changed. It throws the first error once it has all the others. */
export async function fetchCatalogs(wanted) {
  const stale = wanted.filter(({ run, attempt, version }) => {
    const known = catalogOf(run, attempt);
    return !known || known.version !== version;
  });
  const request = ({ run, attempt }) => ({ route: "keys", query: { run, attempt } });
  const answers = await getAll(stale.map(request));
  answers.forEach((answer, place) => {
    if (answer instanceof Error) return;
    const maps = Object.entries(answer).map(([name, pairs]) => [name, new Map(pairs)]);
    catalogs.set(idOf(stale[place]), { version: stale[place].version, ...Object.fromEntries(maps) });
  });
  const fault = answers.find((answer) => answer instanceof Error);
  if (fault) throw fault;
}

/** The view's {x, from, to}. If no run has that x, iterations, to which its zoom doesn't apply. */
export function axis() {
  const { x, from, to } = view;
  const has = ({ keys, derived }) => keys.has(x) || derived.has(x);
  const isUnknown = catalogs.size > 0 && ![...catalogs.values()].some(has);
  if (isUnknown && !Object.hasOwn(CLOCKS, x)) return { x: ":iteration", from: null, to: null };
  return { x, from, to };
}
