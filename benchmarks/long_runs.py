"""History: what it costs the aggregator, the disk and Redis, and how fast a long run reads.

BENCH_SHARE=0.05 makes every run that share of its size, to try the benchmarks out.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow.parquet as pq
import redis
from harness import duration, figure, heading, race, ratios, repeated, row, spread

from runfold.config.history import HistoryAddress
from runfold.config.settings import load_settings
from runfold.core.options import Options
from runfold.core.stored.keys import RunKeys
from runfold.core.stored.tiers import MARK_FIELD, HistoryMark
from runfold.core.wire.snapshot import Body
from runfold.history.folder import History
from runfold.history.names import RECORDS, RESULTS, WORKERS
from runfold.history.rows import Rows
from runfold.history.writing import Edit
from runfold.reader.sources.opening import open_source
from support import releases
from support.servers import poll

_SHARE = float(os.environ.get("BENCH_SHARE", 1))
_MIB = 2**20
_BURST = 200  # Iterations that are sent at once.

# Prints its CPU seconds, how far its peak memory rose, and the frame's memory.
_MEASURED = """
import json, os, sys, time, pandas, pyarrow.parquet, psutil
from runfold import Reader
from runfold.cli.main import execute
url, run, work = sys.argv[1:]
before, start = psutil.Process().memory_info().rss, time.process_time()
if work == "to_pandas":
    frame = Reader(run, url=url).to_pandas()
else:
    assert not execute(["export", run, "--url", url, "--to", "parquet", "--out", work])
seconds = time.process_time() - start
peak = next(int(l.split()[1]) for l in open("/proc/self/status") if "VmHWM" in l) * 1024
if work != "to_pandas":
    frame = pandas.read_parquet(work)
    os.remove(work)
print(json.dumps([seconds, peak - before, int(frame.memory_usage().sum()), frame["key_7"].sum()]))
"""


class _LongRun:
    """Workers' random means, sent in bursts to a `runfold aggregate` process."""

    def __init__(self, url: str, process: psutil.Process, workers: int, keys: int) -> None:
        self.client = redis.Redis.from_url(url)
        self.keys = RunKeys("runfold", f"long-{os.urandom(4).hex()}")
        self.process = process
        self.sent = 0
        self._workers = workers
        self._started = time.time()
        self._names = [f"key_{number}" for number in range(keys)]
        self._random = np.random.default_rng(0)

    def send_until(self, iterations: int) -> None:
        """Returns when all are published. One burst waits in the stream while the next is made."""
        while (start := self.sent) < iterations:
            self.sent = min(start + _BURST, iterations)
            pipe = self.client.pipeline(transaction=False)
            for iteration in range(start, self.sent):
                for worker in range(self._workers):
                    pipe.xadd(self.keys.snapshots, {"data": self._snapshot(worker, iteration)})
            pipe.zadd("runfold:runs", {self.keys.run: int(time.time())}).execute()
            self._wait_for(start - 1)
        self._wait_for(iterations - 1)

    def finish(self) -> None:
        """Closes the workers, and returns when history has all, if there is one."""
        for worker in range(self._workers):
            header = self._header(worker, self.sent) | {"kind": "close"}
            self.client.xadd(self.keys.snapshots, {"data": Body().encode(header)})
        self.wait_for_mark(lambda mark: not mark.is_behind)

    def wait_for_mark(self, condition: Callable[[HistoryMark], bool]) -> None:
        def is_met() -> bool:
            packed = self.client.hget(self.keys.meta, MARK_FIELD)
            return packed is None or condition(HistoryMark.unpack(packed))

        poll(is_met, 120)

    def cpu_s(self) -> float:
        return float(sum(self.process.cpu_times()[:2]))

    def _wait_for(self, iteration: int) -> None:
        latest = self.keys.current.latest
        poll(lambda: int(self.client.hget(latest, ":iteration") or -1) >= iteration, 120)

    def _snapshot(self, worker: int, iteration: int) -> bytes:
        states = np.ones((2, len(self._names)))
        states[1] = self._random.normal(size=len(self._names))
        body = Body()
        body.add_columns(self._names, Options("mean").resolve(), states)
        return body.encode(self._header(worker, iteration) | {"iteration": iteration})

    def _header(self, worker: int, sent: int) -> dict[str, Any]:
        header = {"worker": str(worker), "process": f"process-{worker}", "started": self._started}
        return header | {"world_size": self._workers, "seq": sent + 1, "time": time.time()}


@contextmanager
def _long_run(url: str, workers: int, keys: int, **settings: Any) -> Iterator[_LongRun]:
    client = redis.Redis.from_url(url)
    client.flushall()
    command = [sys.executable, "-m", "runfold.cli", "aggregate", "--url", url]
    variables = {f"RUNFOLD_{name.upper()}": str(value) for name, value in settings.items()}
    with subprocess.Popen(command, env=os.environ | variables, stderr=subprocess.DEVNULL) as child:
        try:
            poll(lambda: client.hlen("runfold:aggregators"), 120)
            yield _LongRun(url, psutil.Process(child.pid), workers, keys)
        finally:
            child.kill()


def reading(url: str) -> None:
    iterations = int(100_000 * _SHARE)
    heading(f"History of {iterations:,} iterations × 100 means", "What", "Figure", "Beside it")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        history = folder / "history"
        with _long_run(url, 1, 100, history=history, seal_bytes="16 MiB") as long:
            long.send_until(iterations)
            long.finish()
        run, client = long.keys.run, long.client
        in_redis = client.memory_usage(long.keys.current.result(0), samples=0) / 100
        for table, beside in ((RESULTS, f"{figure(in_redis)} B in Redis"), ("", "")):
            files = [path for path in (history / f"run={run}" / table).rglob("*") if path.is_file()]
            each = sum(path.stat().st_size for path in files) / iterations / 100
            what = "Results" if table else "The whole folder"
            row(f"{what}, for a key and iteration", f"{figure(each)} B, {len(files)} files", beside)
        _one_curve(history, run, iterations)
        _whole_run(folder, history.as_uri(), url, long)
        _slow_run(folder / "slow")


def _one_curve(history: Path, run: str, iterations: int) -> None:
    def ours() -> None:
        with closing(open_source(load_settings(url=history.as_uri()))) as source:
            stored = source.run(run)
            column = stored.columns(stored.iterations(), ["key_7"])["key_7"]
            assert column.is_number.sum() == iterations

    def alone() -> None:
        wanted = {"columns": ["iteration", "value"], "filters": [("field", "=", "key_7")]}
        assert len(pq.read_table(history / f"run={run}" / RESULTS, **wanted)) == iterations

    seconds = race({"ours": repeated(ours), "alone": repeated(alone)}, 7)
    against = spread(ratios(seconds["ours"], seconds["alone"]))
    row("One key's whole curve", duration(seconds["ours"]), f"{against} the time of pyarrow alone")


def _whole_run(folder: Path, files_url: str, redis_url: str, long: _LongRun) -> None:
    """Each in a fresh process: this release from the files and through Redis, then the first."""
    releases.unpack(releases.FIRST, folder / "first")

    def measure(url: str, work: str, cwd: Path) -> list[float]:
        command = [sys.executable, "-c", _MEASURED, url, long.keys.run, work]
        done = subprocess.run(command, cwd=cwd, capture_output=True, check=True)
        return list(json.loads(done.stdout.splitlines()[-1]))

    works = {"`to_pandas()`": "to_pandas", "A Parquet export": "run.parquet"}
    urls = {"from files": files_url, "through Redis": redis_url}
    ours = {(w, how): measure(urls[how], works[w], folder) for w in works for how in urls}
    long.client.delete(long.keys.meta)  # The first release reads the same hashes, but not this.
    first = {what: measure(redis_url, work, folder / "first") for what, work in works.items()}
    for (what, how), (seconds, rise, frame_bytes, total) in ours.items():
        first_s, _, _, first_total = first[what]
        assert total == first_total
        faster = f"{figure(first_s / seconds)}× as fast as the first release"
        memory = f"{rise / frame_bytes:.2f}× the frame's memory"
        row(f"{what}, {how}", duration(seconds), f"{faster}, in {memory}")


def _slow_run(folder: Path) -> None:
    """Each iteration is saved by itself, as it is when they come a minute apart for two days."""
    saves = int(2 * 24 * 60 * _SHARE)
    writer = History(HistoryAddress.parse(str(folder)), "runfold").writer("slow")
    random = np.random.default_rng(0)
    for n in range(saves):
        own = {f"key_{key}": repr(value) for key, value in enumerate(random.random(100).tolist())}
        fields = own | {key + suffix: own[key] for key in own for suffix in (":pooled", ":count")}
        tables = {
            RESULTS: Rows.of_hashes({n: fields}),
            WORKERS: Rows.of_workers({n: {"0": own}}),
            RECORDS: Rows.of_records({n: {"layers": os.urandom(64)}}),
        }
        writer.save({table: Edit([n], rows) for table, rows in tables.items()})
    files = sum(path.is_file() for path in folder.rglob("*"))
    row(f"Files after {saves:,} saves of one iteration each", files, "")


def cpu(url: str) -> None:
    iterations = int(8_000 * _SHARE)
    columns = "Workers", "Without", "With", "More by (quartiles)"
    heading(f"The aggregator's CPU for each of {iterations:,} iterations of 100 means", *columns)

    def serve(workers: int, has_history: bool) -> float:
        with tempfile.TemporaryDirectory() as folder:
            settings = {"history": folder} if has_history else {}
            with _long_run(url, workers, 100, **settings) as long:
                long.send_until(_BURST)
                long.wait_for_mark(lambda mark: mark.serial > 0)  # Past the imports.
                before = long.cpu_s()
                long.send_until(_BURST + iterations)
                long.finish()
                return (long.cpu_s() - before) / iterations

    for workers in (1, 8):
        pairs = [(serve(workers, False), serve(workers, True)) for _ in range(3)]
        without, with_history = zip(*pairs, strict=True)
        more = [100 * (ratio - 1) for ratio in ratios(with_history, without)]
        row(workers, duration(without), duration(with_history), spread(more, "%"))


def memory(url: str) -> None:
    title = "Memory with `redis_iterations` = 1,000 and `seal_bytes` = 4 MiB, for 20 means"
    heading(title, "Iterations", "Redis, at its peak", "The aggregator, at its peak")
    settings = {"redis_iterations": 1_000, "seal_bytes": "4 MiB"}
    with (
        tempfile.TemporaryDirectory() as folder,
        _long_run(url, 1, 20, history=folder, **settings) as long,
    ):
        step = max(40, int(40_000 * _SHARE))
        for start in range(0, 5 * step, step):
            used = []
            for stop in range(start + step // 40, start + step + 1, step // 40):
                long.send_until(stop)
                in_redis = long.client.info("memory")["used_memory"]
                used.append((in_redis, long.process.memory_info().rss))
            peaks = (f"{figure(max(sizes) / _MIB)} MiB" for sizes in zip(*used, strict=True))
            row(f"{start:,} to {long.sent:,}", *peaks)
