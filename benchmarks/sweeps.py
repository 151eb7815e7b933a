"""A sweep of 1,000 runs as a table and ranked, and what their summaries cost the aggregator.

BENCH_SHARE=0.1 makes that share of the runs, to try it out.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import redis
from harness import duration, figure, heading, ratios, row, spread

from runfold import Producer
from runfold.aggregator.publish.bests import Bests
from runfold.aggregator.service.daemon import Aggregator
from runfold.config.settings import load_settings
from runfold.core.stored.keys import RunKeys, runs_key

_COPIES = round(100 * float(os.environ.get("BENCH_SHARE", 1)))
_RATES, _ITERATIONS, _KEYS, _ROUNDS = 10, 500, 20, 3

# Prints the seconds, by the wall and of CPU, of each piece of work.
_MEASURED = """
import json, sys, time
def timed(work):
    began = time.perf_counter(), time.process_time()
    done = work()
    seconds.append([time.perf_counter() - began[0], time.process_time() - began[1]])
    return done
url, count, seconds = sys.argv[1], int(sys.argv[2]), []
timed(lambda: exec("import pandas; from runfold import Reader, runs", globals()))
frame = timed(lambda: runs("sweep-*", url=url).to_pandas())
ranked = timed(lambda: runs("sweep-*", url=url).compare("key_7", min=True, group_by="lr"))
some = frame.index[:: max(1, count // 10)]
lowest = timed(lambda: [Reader(name, url=url).to_pandas()["key_7"].min() for name in some])
assert len(frame) == sum(row.runs for row in ranked.rows) == count
assert frame.loc[some, "key_7:best_min"].tolist() == lowest
seconds[-1] = [each * count / len(some) for each in seconds[-1]]
print(json.dumps(seconds))
"""


def main(url: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for rate in range(_RATES):
            _train(url, f"sweep-{rate}-0", _ITERATIONS, _KEYS, {"lr": 2**-rate, "layers": 4})
        Aggregator(
            load_settings(url=url, history=folder, redis_iterations=10, seal_bytes=1)
        ).drain()
        _copy(url, Path(folder))
        _reading({"Redis": url, "`file://`": Path(folder).as_uri()})
    _keeping(url)


def _train(url: str, run: str, iterations: int, keys: int, config: Any = None) -> None:
    curves = np.random.default_rng(list(run.encode())).normal(size=(iterations, keys)).cumsum(0)
    names = [f"key_{n}" for n in range(keys)]
    with Producer(run, url=url, worker=0, world_size=1, config=config, tags=["a"]) as metrics:
        for values in curves.tolist():
            for name, value in zip(names, values, strict=True):
                metrics.log_value(name, value)
            metrics.flush()


def _copy(url: str, history: Path) -> None:
    with redis.Redis.from_url(url) as client:
        for rate in range(_RATES):
            first, pipe = RunKeys("runfold", f"sweep-{rate}-0"), client.pipeline(transaction=False)
            keys = [key.decode() for key in client.keys(f"{first.base}:*")]
            for seed in range(1, _COPIES):
                copy = RunKeys("runfold", f"sweep-{rate}-{seed}")
                for key in set(keys) - {first.notices}:
                    pipe.copy(key, key.replace(first.base, copy.base))
                pipe.zadd(runs_key("runfold"), {copy.run: 0}).execute()
                folders = (history / f"run={each.run}" for each in (first, copy))
                shutil.copytree(*folders, copy_function=os.link)


def _reading(urls: dict[str, str]) -> None:
    count = _RATES * _COPIES
    works = "Imports", "`runs().to_pandas()`", "`runs().compare()`", "A `Reader` for each"
    heading(f"A sweep of {count:,} runs", "From", "Work", "Time", "CPU", "A Reader for each takes")
    for place, url in urls.items():
        command = [sys.executable, "-P", "-c", _MEASURED, url, str(count)]
        rounds = np.array([json.loads(subprocess.check_output(command)) for _ in range(_ROUNDS)])
        for at, work in enumerate(works):
            wall, cpu = rounds[:, at].T.tolist()
            ratio = spread(ratios(rounds[:, -1, 0].tolist(), wall)) if at in (1, 2) else ""
            row(place, work, duration(wall), duration(cpu), ratio)


def _keeping(url: str) -> None:
    heading("Keeping the extremes", "Keys", "Aggregator's CPU a result", "Of that", "Share")
    for keys, iterations in ((5, 2_000), (100, 1_000), (2_000, 50)):
        _train(url, run := f"cost-{keys}", iterations, keys)
        spent = [0.0]
        with ExitStack() as stack:
            for name in ("note", "settle", "changes"):
                stack.enter_context(mock.patch.object(Bests, name, _timed(name, spent)))
            began = time.thread_time()
            Aggregator(load_settings(url=url), only_run=run).drain()
            whole = time.thread_time() - began
        each = (duration(seconds / iterations) for seconds in (whole, spent[0]))
        row(f"{keys:,}", *each, f"{figure(100 * spent[0] / whole)}%")


def _timed(name: str, spent: list[float]) -> Callable[..., Any]:
    method = getattr(Bests, name)

    def call(*arguments: Any) -> Any:
        before, began = spent[0], time.thread_time()
        result = method(*arguments)
        spent[0] = before + time.thread_time() - began  # A call inside this one counts once.
        return result

    return call
