"""This checkout against a release, in turns: each has a process that does the same work on request.

`RELEASE` names the commit. The work goes through each one's own `workloads.py`.
"""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[1]
_ROUNDS = 21

Work = Callable[[], float]  # Returns the CPU seconds that count.


def main(url: str) -> None:
    from harness import race, ratio_heading, ratio_row

    from support import releases

    commit = os.environ.get("RELEASE", releases.FIRST)
    ratio_heading(f"Against {commit}, in CPU time")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        old, new = releases.unpack(commit, Path(folder, "old")), Path(folder, "new", "runfold")
        new.parent.mkdir()
        new.symlink_to(_ROOT)
        ours, theirs = (stack.enter_context(_contestant(tree, url)) for tree in (new, old))
        for name in _WORKS:
            seconds = race({"ours": partial(ours, name), "theirs": partial(theirs, name)}, _ROUNDS)
            ratio_row(name, seconds["ours"], commit, seconds["theirs"])


@contextmanager
def _contestant(tree: Path, url: str) -> Iterator[Callable[[str], float]]:
    paths = os.pathsep.join(map(str, (tree.parent, tree / "benchmarks")))
    with subprocess.Popen(
        [sys.executable, "-P", __file__, url, tree],
        env=os.environ | {"PYTHONPATH": paths},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:

        def ask(name: str) -> float:
            assert process.stdin and process.stdout
            print(name, file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield ask


def _cpu_s(work: Callable[[], object], clock: Callable[[], float] = time.process_time) -> float:
    start = clock()
    work()
    return clock() - start


def _logging(url: str, calls: int = 50_000) -> Work:
    from runfold import Producer

    producer = Producer(f"calls-{os.getpid()}", url=url, guest=True)

    def log() -> None:
        for _ in range(calls):
            producer.log_value("loss", 0.5, reduce="mean")
        producer.peek("loss")

    return lambda: _cpu_s(log) / calls


def _flushing(url: str, clock: Callable[[], float], flushes: int = 200) -> Work:
    from runfold import Producer

    producer = Producer(f"flushes-{os.urandom(4).hex()}", url=url, worker=0, world_size=1)
    values = {f"train_metric_{number}": float(number) for number in range(100)}

    def flush() -> None:
        for key, value in values.items():
            producer.log_value(key, value, reduce="mean")
        producer.flush()
        if clock is time.process_time:
            producer.drain()

    def work() -> float:
        total_s = 0.0
        for _ in range(flushes):
            total_s += _cpu_s(flush, clock)
            producer.drain()
        return total_s / flushes

    return work


def _merging(url: str, workers: int, size: int, reduce: str, iterations: int = 0) -> Work:
    """With `iterations`, those wait in the stream for the daemon's loop, and Redis's CPU counts."""
    from workloads import Job, Served, runfold_result, samples, scalars

    job = Job((samples if reduce == "percentiles" else scalars)(workers, size), reduce)
    if not iterations:
        return partial(_cpu_s, partial(runfold_result, job.snapshots()))
    served, numbers = Served(url), itertools.count()

    def both_s() -> float:
        cpu = served.client.info("cpu")
        return float(time.process_time() + cpu["used_cpu_user"] + cpu["used_cpu_sys"])

    def work() -> float:
        for iteration in itertools.islice(numbers, iterations):
            served.append(job.snapshots(iteration))
        seconds = _cpu_s(served.catch_up, both_s)
        assert served.reader.latest().iteration == iteration
        return seconds / iterations

    return work


_WORKS: dict[str, Callable[[str], Work]] = {
    "`log_value`": _logging,
    "100 keys logged and flushed, training thread": partial(_flushing, clock=time.thread_time),
    "The same, whole process": partial(_flushing, clock=time.process_time),
    "Merging 1,000 × 100 means": lambda url: _merging(url, 1_000, 100, "mean"),
    "The same through Redis": lambda url: _merging(url, 1_000, 100, "mean", 2),
    "Merging 10 × 100,000 samples": lambda url: _merging(url, 10, 100_000, "percentiles"),
    "8 × 100 means through Redis": lambda url: _merging(url, 8, 100, "mean", 50),
    "1 × 10 means through Redis": lambda url: _merging(url, 1, 10, "mean", 200),
    "2 × 10 lifetime sums through Redis": lambda url: _merging(url, 2, 10, "lifetime_sum", 200),
}


def _serve(url: str, tree: str) -> None:
    import logging

    import runfold

    assert Path(runfold.__file__).parent == Path(tree)
    logging.getLogger("runfold").setLevel(logging.ERROR)
    works: dict[str, Work] = {}
    for name in map(str.strip, sys.stdin):
        if name not in works:
            works[name] = _WORKS[name](url)
        print(works[name](), flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
