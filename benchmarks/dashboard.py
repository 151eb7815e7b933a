"""How soon the dashboard shows a long run, and what an update costs.

    python benchmarks/dashboard.py [--iterations N] [--keys N] [--repeats N]

The history is written straight into hashes, each key as a `mean` with its three fields. At the
default size Redis needs about 1 GiB. Every repeat has a new dashboard process and an empty
browser cache.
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

import numpy as np

from runfold.core.stored.keys import RunKeys

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.browser import chromium, drawn
from support.long_history import command_counts, store_results
from support.servers import RedisServer, poll

KEYS = RunKeys("runfold", "long")
WATCHED, SPIKE = "group0/key0", 500.0
PATIENCE_S = 300

# Notes, by the page's own clock, the frames in which the first and the last chart on screen show.
STOPWATCH = """
window.shownAt = {};
(function look() {
  const isOnScreen = (plot) => plot.getBoundingClientRect().top < innerHeight;
  const plots = [...document.querySelectorAll("#groups .plot")].filter(isOnScreen);
  const count = plots.filter((plot) => plot.querySelector(".js-line")).length;
  if (count) shownAt.first ??= performance.now() / 1000;
  if (!count || count < plots.length) return requestAnimationFrame(look);
  Object.assign(shownAt, { all: performance.now() / 1000, count });
})();
"""


def result(values):
    fields = {}
    for number, value in enumerate(values):
        key, text = f"group{number // 10}/key{number % 10}", repr(value)
        fields.update({key: text, f"{key}:pooled": text, f"{key}:count": "8"})
    return fields


def write_history(client, iterations, keys, spike_at):
    rng = np.random.default_rng(0)
    for start in range(0, iterations, 500):
        batch = range(start, min(start + 500, iterations))
        results = {n: result((np.exp(-n / iterations) + rng.random(keys)).tolist()) for n in batch}
        if spike_at in results:
            results[spike_at][WATCHED] = SPIKE
        store_results(client, KEYS, results)


@contextmanager
def dashboard(redis_url, folder):
    main = "from runfold.cli.main import main; main()"
    command = [sys.executable, "-c", main, "dashboard", "--url", redis_url, "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=folder) as process:
        try:
            yield json.loads(process.stdout.readline())["url"]
        finally:
            process.terminate()


def measure(page, url, client, spike_at, newest, keys):
    def until(condition):
        return poll(condition, PATIENCE_S, every_s=0.1)

    page.add_init_script(STOPWATCH)
    client.config_resetstat()
    page.goto(f"{url}?run={KEYS.run}")
    page.wait_for_selector("#groups .js-line", state="attached")
    shown = until(lambda: page.evaluate("shownAt.all && shownAt"))
    until(lambda: page.locator("#progress").is_hidden() and spike_at in drawn(page, WATCHED))
    exact_s = page.evaluate("performance.now() / 1000")
    assert drawn(page, WATCHED)[spike_at] == SPIKE
    load_commands = sum(command_counts(client).values())

    store_results(client, KEYS, {newest: result([1.0] * keys)})
    client.config_resetstat()
    started = time.perf_counter()
    until(lambda: newest in drawn(page, WATCHED))
    return {
        "charts on screen": shown["count"],
        "first chart, s": shown["first"],
        "all charts on screen, s": shown["all"],
        "exact, s": exact_s,
        "Redis commands until exact": load_commands,
        "a new iteration is drawn, s": time.perf_counter() - started,
        "Redis commands for that update": sum(command_counts(client).values()),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--iterations", type=int, default=100_000)
    parser.add_argument("--keys", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    spike_at, rows = int(args.iterations * 0.6151), []
    with tempfile.TemporaryDirectory() as folder, RedisServer(folder) as server:
        write_history(server.client, args.iterations, args.keys, spike_at)
        memory = server.client.info("memory")["used_memory_human"]
        print(f"{args.iterations:,} iterations × {args.keys} keys, {memory} in Redis", flush=True)
        with chromium() as browser:
            for newest in range(args.iterations, args.iterations + args.repeats):
                page = browser.new_page(viewport={"width": 1440, "height": 900})
                page.set_default_timeout(1000 * PATIENCE_S)
                with dashboard(server.url, folder) as url, closing(page):
                    rows.append(measure(page, url, server.client, spike_at, newest, args.keys))

    print(f"{'':32}{'median':>10}{'least':>10}{'most':>10}")
    for name in rows[0]:
        values, digits = [row[name] for row in rows], 2 * name.endswith(", s")
        figures = statistics.median(values), min(values), max(values)
        print(f"{name:32}" + "".join(f"{figure:>10,.{digits}f}" for figure in figures))


if __name__ == "__main__":
    main()
