"""How soon the dashboard shows a table of runs, an overlay of many, and one long run.

    python benchmarks/dashboard.py [table] [overlay] [long] [tensorboard] [--share S] [--repeats N]

Runs are written straight into a history, each key as a `mean` with its three fields, and Redis
has what it keeps of a run whose results have left it. Every repeat has a new dashboard process and
an empty browser cache. Times are by the page's own clock, from the start of its navigation.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlencode

import numpy as np

from runfold.core.stored.keys import RunKeys

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import beside_tensorboard

from support.browser import chromium, drawn, point_at
from support.long_history import command_counts, store_results
from support.servers import RedisServer, poll
from support.written_runs import write_run

WATCHED, SPIKE = "group0/key0", 500.0
PATIENCE_S = 300

# `await seenAt(test)` is the time of the first frame at which `test()` holds.
STOPWATCH = """
window.seenAt = (test) => new Promise(function look(resolve) {
  requestAnimationFrame(() => (test() ? resolve(performance.now() / 1000) : look(resolve)));
});
window.plots = () => [...document.querySelectorAll("#groups .plot")]
  .filter((plot) => plot.getBoundingClientRect().top < innerHeight);
window.linesIn = (plot) =>
  plot.querySelector(".js-line") ? plot.data.filter(({ meta }) => meta?.kind === "line") : [];
"""

NOTE_FRAMES = """() => {
  window.frameTimes = [];
  requestAnimationFrame(function note(now) { frameTimes.push(now); requestAnimationFrame(note); });
}"""


def until(condition):
    return poll(condition, PATIENCE_S, every_s=0.1)


def long_run(iterations):
    """Its curves, and the iteration of the one spike in them."""
    random, trend = np.random.default_rng(0), np.exp(-np.arange(iterations) / iterations)
    curves = {f"group{n // 10}/key{n % 10}": trend + random.random(iterations) for n in range(100)}
    spike_at = int(iterations * 0.6151)
    curves[WATCHED][spike_at] = SPIKE
    return curves, spike_at


def write_sweep(folder, client, runs, iterations, keys):
    random, names = np.random.default_rng(0), [f"sweep-{n}" for n in range(runs)]
    for n, name in enumerate(names):
        config = {f"fixed{at}": at for at in range(17)}
        config |= {"lr": 10.0 ** -(n // 5 % 4), "width": 64 << n // 20 % 5, "seed": n % 5}
        trend = np.exp(-np.arange(iterations) / iterations * random.uniform(1, 5))
        curves = {key: trend + 0.05 * random.random(iterations) for key in keys}
        write_run(folder, name, curves, config, client)
    return names


class Bench:
    """A Redis server, a browser, and a new dashboard for each look."""

    def __init__(self, folder, server, browser, repeats):
        self.folder, self.client, self.browser = Path(folder), server.client, browser
        self._url, self._repeats = server.url, repeats

    def report(self, title, measure):
        rows = [measure(repeat) for repeat in range(self._repeats)]
        print(f"\n{title:56}{'median':>10}{'least':>10}{'most':>10}")
        for name in rows[0]:
            values, digits = [row[name] for row in rows], 2 * name.endswith(", s")
            figures = statistics.median(values), min(values), max(values)
            print(f"  {name:54}" + "".join(f"{each:>10,.{digits}f}" for each in figures))
        sys.stdout.flush()
        self.client.flushall()

    @contextmanager
    def page(self):
        with closing(self.browser.new_page(viewport={"width": 1440, "height": 900})) as page:
            page.set_default_timeout(1000 * PATIENCE_S)
            page.add_init_script(STOPWATCH)
            yield page

    @contextmanager
    def look(self, query, **tests):
        """Gives the page, when each of `tests` first held, and the command's time to start."""
        command = [sys.executable, "-m", "runfold.cli", "dashboard", "--url", self._url]
        with self.page() as page:
            for name, test in tests.items():
                page.add_init_script(f"window.{name} = seenAt(() => {test})")
            began = time.perf_counter()
            arguments = [*command, "--port", "0", "--json"]
            with subprocess.Popen(arguments, stdout=subprocess.PIPE, cwd=self.folder) as process:
                try:
                    url = json.loads(process.stdout.readline())["url"]
                    start_s = time.perf_counter() - began
                    page.goto(f"{url}?{urlencode(query, doseq=True)}", wait_until="commit")
                    yield page, {name: page.evaluate(f"window.{name}") for name in tests}, start_s
                finally:
                    process.terminate()


def table(bench, share):
    runs, keys = max(2, int(1_000 * share)), ["loss", *(f"key{n}" for n in range(19))]
    write_sweep(bench.folder / "table", bench.client, runs, 10, keys)

    def measure(_):
        query, test = {"sort": "loss:best_min"}, "document.querySelector('#sweep-table tbody tr')"
        with bench.look(query, shown=test) as (page, at, _):
            assert page.locator("#sweep-count").inner_text() == f"{runs:,} runs"
            return {"the table shows, sorted by the lowest loss, s": at["shown"]}

    bench.report(f"{runs:,} runs with 20 settings and 20 keys", measure)


def overlay(bench, share):
    runs, iterations = max(5, int(100 * share)), 10_000
    keys = ["loss", *(f"key{n}" for n in range(4))]
    names = write_sweep(bench.folder / "overlay", bench.client, runs, iterations, keys)

    def lines(count):
        whole = f"linesIn(plot).filter(({{ x }}) => x.at(-1) === {iterations - 1})"
        exact = "!document.getElementById('progress').textContent"
        return f"plots().some((plot) => {whole}.length === {count}) && {exact}"

    def measure(_):
        query = {"run": names, "chart": "loss"}
        with bench.look(query, shown=lines(runs)) as (page, at, _):
            page.evaluate(NOTE_FRAMES)
            page.mouse.move(*point_at(page, "loss", 0.05))
            page.mouse.move(*point_at(page, "loss", 0.95), steps=100)
            page.locator("#tooltip").wait_for()
            frames_ms = np.diff(page.evaluate("frameTimes"))
            page.evaluate(f"window.means = seenAt(() => {lines(-(-runs // 5))}); null")
            asked_at = page.evaluate("""async () => {
              (await import("./static/view.js")).adjust({ by: [":seeds"] });
              return performance.now() / 1000;
            }""")
            return {
                "every line is drawn, exact, s": at["shown"],
                "a frame while hovering, median, ms": np.median(frames_ms),
                "a frame while hovering, 95th percentile, ms": np.percentile(frames_ms, 95),
                "then the means of groups of five seeds, s": page.evaluate("means") - asked_at,
            }

    bench.report(f"{runs} runs of {iterations:,} iterations on one chart", measure)


def long(bench, share):
    iterations, keys = int(100_000 * share), RunKeys("runfold", "long")
    curves, spike_at = long_run(iterations)
    write_run(bench.folder / "long", keys.run, curves, client=bench.client)
    tests = {
        "first": "plots().some((plot) => linesIn(plot).length)",
        "exact": f"""plots().every((plot) => linesIn(plot).length)
          && plots().some((plot) => linesIn(plot)[0].y.includes({SPIKE}))
          && !document.getElementById("progress").textContent""",
    }

    def measure(repeat):
        with bench.look({"run": keys.run}, **tests) as (page, at, start_s):
            assert drawn(page, WATCHED)[spike_at] == SPIKE
            newest = iterations + repeat
            bench.client.zadd(keys.unsaved, {newest: newest})
            store_results(bench.client, keys, {newest: dict.fromkeys(curves, 1)})
            bench.client.config_resetstat()
            began = time.perf_counter()
            until(lambda: newest in drawn(page, WATCHED))
            return {
                "charts on screen": page.evaluate("plots().length"),
                "the first chart shows, s": at["first"],
                "all on screen show, exact, s": at["exact"],
                "the same, with the command's own start, s": start_s + at["exact"],
                "a new iteration is drawn, s": time.perf_counter() - began,
                "Redis commands for that update": sum(command_counts(bench.client).values()),
            }

    bench.report(f"A run of {iterations:,} iterations × 100 keys", measure)


def tensorboard(bench, share):
    """Once with its default sample of each curve, and once with every point."""
    iterations = int(100_000 * share)
    curves, spike_at = long_run(iterations)
    logdir = bench.folder / "tensorboard"
    beside_tensorboard.write_events(logdir, curves)
    for title, samples in (("by default", None), ("told to keep every point", iterations)):
        with bench.page() as page:
            found = beside_tensorboard.look(page, logdir, WATCHED, iterations - 1, samples)
        spike = "with" if found.points.get(spike_at) == SPIKE else "without"
        print(f"\nTensorBoard on the long run, {title}")
        print(f"  {len(found.points):,} points a curve, {spike} the spike")
        print(f"  {'the command has read the run, s':54}{found.loaded_s:>10.2f}")
        print(f"  {'then the first chart shows, s':54}{found.first_s:>10.2f}")
        print(f"  {f'all {found.charts} on screen show, s':54}{found.all_s:>10.2f}", flush=True)


SECTIONS = {each.__name__: each for each in (table, overlay, long, tensorboard)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; by default all")
    parser.add_argument("--share", type=float, default=1.0, help="of the full size, to try it out")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.sections) - SECTIONS.keys():
        parser.error(f"there is no section {min(unknown)}")
    with (
        tempfile.TemporaryDirectory() as folder,
        RedisServer(folder) as server,
        chromium() as browser,
    ):
        for name in args.sections or SECTIONS:
            SECTIONS[name](Bench(folder, server, browser, args.repeats), args.share)


if __name__ == "__main__":
    main()
