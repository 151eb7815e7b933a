// What the lines of the charts are, and fetching them.
//
// A source gives one line to every chart: {id, label, place, version, route, query}. `place` is its
// colour, and it is asked again when `version` changes. That of one run also has `run`, and
// `attempt` if it is an earlier one.
//
// `api/ROUTE` gets the source's `query`, each `key`, and x, low, high, points, bands, smoothing, log.
// It answers {progress, curves, resumes}, with a curve for each key. A curve needs only `x` and `y`.
// For a mean over runs it adds `count`, how many stand behind each point, and `bands`:
// [{label, low, high}], null where there is none. All of these have a place for each x.
// A source whose `query` has one `run` also needs `api/each/ROUTE`, which api.js asks about many.
// So a new kind of line is a route, and its sources in `sourcesOf`.
//
// A series is a source with its `curve` and `resumes` for one key.

import { get, getAll, inTurns } from "./api.js";
import { groupSources, isGrouped } from "./groups.js";
import { placeOf, view } from "./view.js";

const MOST_POINTS = 600;
const FEWEST_POINTS = 150;
const POINTS_IN_A_CHART = 18_000;
const EVERY_POINT = 1e9;
const NO_MARKS = { count: 0, iteration: [], x: [], y: [] };

/** `summaries` are those of the runs on show that can be read. */
export function sourcesOf(summaries) {
  if (isGrouped()) return groupSources(summaries);
  return summaries.flatMap(({ run, version, attempt: newest }) => {
    const source = (attempt, label, version) => ({
      id: JSON.stringify([run, attempt]),
      label,
      place: placeOf(run),
      version,
      route: "charts",
      query: { run, attempt },
      run,
      attempt,
    });
    const earlier = Array.from({ length: view.attempts ? newest : 0 }, (_, attempt) =>
      source(attempt, `${run}, attempt ${attempt}`, version),
    );
    return [source(undefined, run, version), ...earlier];
  });
}

/** Each bucket keeps its extremes, so fewer points for many lines lose no spike. */
export function queryFor({ x, from, to }, sources) {
  const share = Math.floor(POINTS_IN_A_CHART / sources.length);
  const points = Math.min(Math.max(share, FEWEST_POINTS), MOST_POINTS);
  const { bands, smooth: smoothing, log } = view;
  return { x, low: from, high: to, points, bands, smoothing, log };
}

const stampOf = (source, query) => JSON.stringify([source, query]);

const ownSeries = (chart, { id }) => chart.series.find((each) => each.id === id);

/** Whether a chart has the exact series of `sources`, and no others. */
export const isCurrent = (chart, sources, query) =>
  chart.series.length === sources.length &&
  sources.every((source, place) => chart.series[place].stamp === stampOf(source, query));

/**
 * The series of each of `charts`, of which only those that have changed are fetched. A source that
 * fails is left out, so that it hides no other; `fault` is then the first error.
 */
export async function fetchSeries(charts, sources, query) {
  const asked = sources.flatMap((source) => {
    const stamp = stampOf(source, query);
    const stale = charts.filter((chart) => ownSeries(chart, source)?.stamp !== stamp);
    const key = stale.map((chart) => chart.key);
    return key.length ? { source, stamp, stale, ...requestOf(source, key, query) } : [];
  });
  const answers = await getAll(asked);
  const news = new Map(); // Source → its series by chart, or null if it has failed.
  let [unread, fault] = [0, null];
  asked.forEach(({ source, stamp, stale }, place) => {
    const answer = answers[place];
    unread += 1 - (answer.progress ?? 0);
    if (answer instanceof Error) {
      fault ??= answer;
      return news.set(source, null);
    }
    const series = seriesIn(answer, source);
    for (const each of series) each.stamp = answer.progress === 1 ? stamp : null;
    news.set(source, new Map(stale.map((chart, at) => [chart, series[at]])));
  });
  const working = sources.filter((source) => news.get(source) !== null);
  const series = charts.map((chart) =>
    working.flatMap((source) => news.get(source)?.get(chart) ?? ownSeries(chart, source) ?? []),
  );
  return { series, progress: 1 - unread / (sources.length || 1), fault };
}

/** A chart's series with no point left out, however long that takes to read. */
export function wholeSeries({ key, series, axis }) {
  const query = queryFor(axis, series);
  return inTurns(series, async (source) => {
    const ask = (points) => get(source.route, requestOf(source, key, { ...query, points }).query);
    while ((await ask(FEWEST_POINTS)).progress < 1);
    for (;;) {
      const answer = await ask(EVERY_POINT);
      if (answer.progress === 1) return seriesIn(answer, source)[0];
    }
  });
}

const requestOf = (source, key, query) => ({
  route: source.route,
  query: { ...source.query, key, ...query },
});

const seriesIn = ({ curves, resumes }, source) =>
  curves.map((curve) => ({
    ...source,
    curve: { bands: [], partial: NO_MARKS, nonfinite: NO_MARKS, ...curve },
    resumes: (source.attempt === undefined && resumes) || [],
  }));
