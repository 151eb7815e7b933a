// Talking to the server.

import { byId } from "./dom.js";

const RETRY_MS = 2000;

const faults = new Map();

/** Shows what went wrong with one source, or with `null`, that it works again. */
export function report(source, message) {
  if (message) faults.set(source, message);
  else faults.delete(source);
  byId("fault").textContent = faults.get("events") ?? [...faults.values()][0] ?? "";
  byId("fault").hidden = !faults.size;
}

export async function get(route, parameters) {
  const pairs = Object.entries(parameters).flatMap(([name, values]) =>
    [values]
      .flat()
      .filter((value) => value != null && value !== "")
      .map((value) => [name, value]),
  );
  const response = await fetch(`api/${route}?${new URLSearchParams(pairs)}`);
  if (!response.ok) throw new Error(await response.text());
  return response.json();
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

let stream = null;

/** Listens for overviews of `runs`. A hidden tab hangs up: browsers allow few connections to a host. */
export function listen(runs, onOverview, onState) {
  const url = `api/events?${new URLSearchParams(runs.map((run) => ["run", run]))}`;
  if (stream?.url === url && !document.hidden) return;
  stream?.source.close();
  stream = null;
  if (document.hidden) return;
  const source = new EventSource(url);
  stream = { url, source };
  source.onmessage = (event) => {
    const overview = JSON.parse(event.data);
    report("events", overview.fault && `${overview.fault}. Trying again…`);
    onState(!overview.fault);
    if (!overview.fault) onOverview(overview);
  };
  source.onerror = () => {
    const isRefused = source.readyState === EventSource.CLOSED;
    const remedy = isRefused
      ? "refuses this page. Open its link again."
      : "does not answer. Trying again…";
    report("events", `The dashboard's server ${remedy}`);
    onState(false);
  };
}
