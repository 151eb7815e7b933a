"""How time and memory grow with the work."""

import gc
import tracemalloc
from collections.abc import Callable

from harness import Contender, duration, figure, heading, race, ratios, repeated, row, spread, timed
from workloads import Job, Served, rllib_pickles, runfold_result, samples, scalars

_MIB = 2**20


def scaling(url: str) -> None:
    heading("Ten times the work", "Work", "Smaller", "Larger", "Time grows (quartiles)")

    def compare(work: str, small: Contender, large: Contender, rounds: int = 7) -> None:
        seconds = race({"small": small, "large": large}, rounds)
        growth = spread(ratios(seconds["large"], seconds["small"]))
        row(work, duration(seconds["small"]), duration(seconds["large"]), growth)

    def merging(job: Job) -> Contender:
        payloads = job.snapshots()
        return repeated(lambda: runfold_result(payloads))

    def means(workers: int, keys: int, own_keys: int = 0) -> Contender:
        return merging(Job(scalars(workers, keys, own_keys), "mean"))

    compare("Workers: 500 and 5,000, with 100 keys", means(500, 100), means(5_000, 100))
    compare("Keys: 5,000 and 50,000, on 8 workers", means(8, 5_000), means(8, 50_000))
    compare(
        "Samples: 10 × 100,000 and 10 × 1,000,000",
        *(merging(Job(samples(10, each), "percentiles")) for each in (100_000, 1_000_000)),
    )
    compare(
        "Workers whose key sets all differ: 100 and 1,000, with 10 of 100 keys their own",
        means(100, 100, own_keys=10),
        means(1_000, 100, own_keys=10),
    )
    compare("Iterations through Redis: 500 and 5,000", _backlog(url, 500), _backlog(url, 5_000), 3)
    compare("A worker 500 and 5,000 iterations behind", _lag(url, 500), _lag(url, 5_000), 3)


def _backlog(url: str, iterations: int) -> Contender:
    job = Job(scalars(4, 10), "mean")

    def contender() -> float:
        served = Served(url)
        served.append(each for n in range(iterations) for each in job.snapshots(n))
        seconds = timed(served.catch_up)
        assert served.reader.wait(iterations - 1, timeout=0, complete=True)
        return seconds

    return contender


def _lag(url: str, iterations: int) -> Contender:
    """Each late snapshot revises its iteration, and changes the lifetime totals of all later."""
    values = scalars(2, 10)
    job = Job(values, "lifetime_sum")

    def contender() -> float:
        served = Served(url)
        served.append(job.snapshot(0, n) for n in range(iterations))
        served.catch_up()
        served.feed.run.drain(served.store.now() - 2)  # Long enough ago to be revised at once.
        seconds = 0.0
        for start in range(0, iterations, 10):
            served.append(job.snapshot(1, n) for n in range(start, start + 10))
            seconds += timed(served.catch_up)
        seconds += timed(served.drain)
        last = served.reader.wait(iterations - 1, timeout=0, complete=True)
        for key in values[0]:
            expected = iterations * sum(own[key].item() for own in values)
            assert abs(last[key] - expected) < 1e-6
        return seconds

    return contender


def sealing(url: str) -> None:
    columns = "Iterations", "Snapshots sent", "The stream in Redis", "The aggregator's heap"
    heading("Memory once sealing begins, at `seal_bytes` = 4 MiB", *columns)
    job, served = Job(scalars(4, 20), "lifetime_sum"), Served(url, seal_bytes=4 * _MIB)
    sent = 0
    tracemalloc.start()
    for stop in range(20, 10_001, 20):
        payloads = [each for n in range(stop - 20, stop) for each in job.snapshots(n)]
        sent += sum(map(len, payloads))
        served.append(payloads)
        served.catch_up()
        if stop in (500, 1_000, 2_000, 5_000, 10_000):
            gc.collect()
            heap = tracemalloc.get_traced_memory()[0]
            stream = served.client.memory_usage(served.keys.snapshots, samples=0)
            row(f"{stop:,}", *(f"{figure(size / _MIB)} MiB" for size in (sent, stream, heap)))
    tracemalloc.stop()


def sizes(url: str) -> None:
    heading("Sizes", "What", "Size", "Beside it")
    for name, job in (
        ("1,000 workers × 100 scalars", Job(scalars(1_000, 100), "mean")),
        ("10 × 100,000 samples", Job(samples(10, 100_000), "percentiles")),
    ):
        served, payloads = Served(url), job.snapshots()
        served.append(payloads)
        peak, size = _peak_bytes(served.catch_up), sum(map(len, payloads))
        against = f"{peak / size:.2f}× its snapshots' bytes"
        row(f"The aggregator's peak for a window of {name}", f"{peak / _MIB:.1f} MiB", against)

    values = scalars(8, 100)
    job, (theirs,) = Job(values, "mean"), rllib_pickles(values[:1], "mean")
    ours = job.snapshot(0, 0)
    row("A snapshot of 100 means", f"{len(ours):,} B", f"RLlib's pickle: {len(theirs):,} B")
    for state, seal_bytes in (("unsealed", 256 * _MIB), ("sealed", 1)):
        served = Served(url, seal_bytes=seal_bytes)
        served.append(each for n in range(500) for each in job.snapshots(n))
        served.drain()
        keys = list(served.client.scan_iter(f"{served.keys.base}:*", count=10_000))
        used = sum(served.client.memory_usage(key, samples=0) for key in keys)
        row(f"Redis per {state} iteration of 8 workers × 100 means", f"{used // 500:,} B", "")


def _peak_bytes(work: Callable[[], None]) -> int:
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak
