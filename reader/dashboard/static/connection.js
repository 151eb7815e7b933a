// The stream of overviews, and whether what the page shows is current.

import { byId, fill, h } from "./dom.js";

const RETRY_MS = 1000;
const SILENT_MS = 8000; // The server sends an overview every 1 to 3 s.
const GIVE_UP_MS = 30_000;
const NO_ANSWER = "The dashboard's server does not answer.";

const faults = new Map();
let stream = null; // {url, abort}.
let heard = null; // What the open stream is of: "Live", or "History" for files.

export const isConnected = () => heard !== null && !faults.has("events");

/** Shows what went wrong with one source, or with `null`, that it works again. */
export function report(source, message) {
  if (message) faults.set(source, message);
  else faults.delete(source);
  const shown = faults.get("events") ?? [...faults.values()][0];
  fill(byId("fault"), shown);
  byId("fault").hidden = !shown;
  const word = faults.has("events") ? "Offline" : shown ? "Trouble" : (heard ?? "Connecting");
  byId("connection").textContent = word;
  byId("connection").className = `status ${shown ? "nonfinite" : word === "Live" ? "fine" : ""}`;
}

/** The response, if it is a good one. Otherwise it throws, with words for the user. */
export async function request(url, signal) {
  const response = await fetch(url, { signal }).catch(() => {
    throw new Error(NO_ANSWER);
  });
  if (response.ok) return response;
  // The dashboard explains itself in plain text. Anything else is a proxy's page.
  const isOwn = response.headers.get("content-type")?.startsWith("text/plain");
  const words = isOwn && (await response.text());
  const { status } = response;
  throw Object.assign(new Error(words || `${NO_ANSWER} A proxy gives ${status}.`), { status });
}

/**
 * Listens for overviews of `runs`, and calls `onSilence` now and then while there are none. A
 * hidden tab hangs up: browsers allow few connections to a host.
 */
export function listen(runs, onOverview, onSilence) {
  const url = `api/events?${new URLSearchParams(runs.map((run) => ["run", run]))}`;
  if (stream?.url === url && !document.hidden) return;
  stream?.abort();
  stream = heard = null;
  report("events", faults.get("events"));
  if (document.hidden) return;
  const controller = new AbortController();
  stream = { url, abort: () => controller.abort() };
  follow(url, controller.signal, onOverview, onSilence);
}

/** An EventSource would give up for good at a proxy's 502, and can't tell that from a 401. */
async function follow(url, signal, onOverview, onSilence) {
  const fail = (...words) => {
    if (signal.aborted) return;
    report("events", words);
    onSilence();
  };
  while (!signal.aborted) {
    const attempt = new AbortController();
    let heardAt = performance.now();
    const watch = setInterval(() => {
      if (performance.now() - heardAt > SILENT_MS) fail(`${NO_ANSWER} Trying again…`);
      if (performance.now() - heardAt > GIVE_UP_MS) attempt.abort();
    }, RETRY_MS);
    try {
      const response = await request(url, AbortSignal.any([signal, attempt.signal]));
      for await (const overview of events(response.body)) {
        if (signal.aborted) break;
        heardAt = performance.now();
        if (overview.fault) fail(`${overview.fault}. Trying again…`);
        else hear(overview, onOverview);
      }
      fail(`${NO_ANSWER} Trying again…`);
    } catch ({ status, message }) {
      if (status === 401) fail(message, " ", h("a", { href: "" }, "Enter it"));
      else fail(`${status ? message : NO_ANSWER} Trying again…`);
    }
    clearInterval(watch);
    attempt.abort();
    await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
  }
}

function hear(overview, onOverview) {
  heard = overview.is_live ? "Live" : "History";
  report("events", null);
  queueMicrotask(() => onOverview(overview)); // A fault in showing it is not the connection's.
}

async function* events(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    const newest = lines.findLast((line) => line.startsWith("data: "));
    if (newest) yield JSON.parse(newest.slice("data: ".length));
  }
}
