// Talking to the server.

import { report, request } from "./connection.js";

const RETRY_MS = 2000;
const PATIENCE_MS = 60_000;
const AT_ONCE = 4; // Of a browser's six connections to a host, the overviews have one.
const MOST_IN_BATCH = 25;

export async function get(route, parameters) {
  const pairs = Object.entries(parameters).flatMap(([name, values]) =>
    [values]
      .flat()
      .filter((value) => value != null && value !== "")
      .map((value) => [name, value]),
  );
  const url = `api/${route}?${new URLSearchParams(pairs)}`;
  return (await request(url, AbortSignal.timeout(PATIENCE_MS))).json();
}

/**
 * The answer to each of `requests`, {route, query}, or its Error. Those that differ only in their
 * one `run` are sent in batches, since a request costs more than most answers do.
 */
export async function getAll(requests) {
  const answers = new Map();
  await inTurns(batchesOf(requests), async (batch) => {
    const found = await getBatch(batch).catch((error) => batch.map(() => error));
    batch.forEach((request, place) => answers.set(request, found[place]));
  });
  return requests.map((request) => answers.get(request));
}

function batchesOf(requests) {
  const size = Math.min(Math.ceil(requests.length / AT_ONCE), MOST_IN_BATCH);
  const kindOf = ({ route, query: { run, ...rest } }, place) =>
    typeof run === "string" ? JSON.stringify([route, rest]) : place;
  return [...Map.groupBy(requests, kindOf).values()].flatMap((alike) => [
    ...Map.groupBy(alike, (_, place) => Math.floor(place / size)).values(),
  ]);
}

async function getBatch(batch) {
  const [{ route, query }] = batch;
  if (batch.length === 1) return [await get(route, query)];
  const answers = await get(`each/${route}`, { ...query, run: batch.map((each) => each.query.run) });
  return answers.map((answer) => (answer.fault ? new Error(answer.fault) : answer));
}

/** The results of `work` on each item, of which only a few are under way at once. */
export async function inTurns(items, work) {
  const [results, waiting] = [[], items.entries()];
  const lane = async () => {
    for (const [place, item] of waiting) results[place] = await work(item);
  };
  await Promise.all(Array.from({ length: AT_ONCE }, lane));
  return results;
}

/**
 * A function that asks for `work` to be done. Asking while it runs leads to one more run, not to a
 * queue, so a slow server is never asked faster than it answers. `work` returns true to go again.
 */
export function job(name, work) {
  let isWanted = false;
  let isRunning = false;
  return async () => {
    isWanted = true;
    if (isRunning) return;
    isRunning = true;
    while (isWanted) {
      isWanted = false;
      try {
        if ((await work()) && !document.hidden) isWanted = true;
        report(name, null);
      } catch (error) {
        report(name, error.message);
        await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
        isWanted = true;
      }
    }
    isRunning = false;
  };
}
