"""Very many workers on one run, through a `runfold aggregate` process that keeps a history.

CROWD_WORKERS (10,000), CROWD_SECONDS (300), CROWD_EVERY_S (1) and CROWD_LAG (0 iterations) set
the load.
"""

import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from functools import partial
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
import psutil
import redis
from harness import duration, heading, race, ratios, row, spread, timed
from live import cpu_s, daemon
from workloads import Served

from runfold import Reader
from runfold.core.limits import MIB
from runfold.core.options import Options
from runfold.core.stored.keys import RunKeys
from runfold.core.stored.records import stored_state
from runfold.core.wire.snapshot import Body
from support.crowd import Crowd, generate

_PROCESSES = 2
_START_UP_S = 4.0  # For their imports.
_SPANS = 6
_WAIT_S = 120.0


class _Sample(NamedTuple):
    """The aggregator and Redis at one moment."""

    at: float
    cpu_s: float
    redis_cpu_s: float
    memory: int
    redis_memory: int
    clients: int
    waited_s: float  # How long the oldest snapshot that is not committed has.


def _sample(url: str, keys: RunKeys, aggregator: psutil.Process) -> _Sample:
    with redis.Redis.from_url(url) as client:  # Anew, as a reader that comes by would.
        pipe = client.pipeline().info().hget(keys.meta, "cursor")
        info, cursor = pipe.execute()
        oldest = client.xrange(keys.snapshots, b"(" + cursor if cursor else "-", count=1)
    now = time.time()
    return _Sample(
        now,
        cpu_s(aggregator),
        info["used_cpu_sys"] + info["used_cpu_user"],
        aggregator.memory_info().rss,
        info["used_memory"],
        info["connected_clients"],
        now - int(oldest[0][0].partition(b"-")[0]) / 1000 if oldest else 0.0,
    )


def _print_spans(samples: list[_Sample]) -> None:
    ends = sorted({(len(samples) - 1) * n // _SPANS for n in range(_SPANS + 1)})
    for start, stop in [*pairwise(ends), (0, ends[-1])]:
        first, *_, last = span = samples[start : stop + 1]
        seconds = last.at - first.at
        row(
            f"{first.at - samples[0].at:.0f} to {last.at - samples[0].at:.0f} s",
            f"{(last.cpu_s - first.cpu_s) / seconds:.3f}",
            f"{max(each.memory for each in span) / MIB:,.0f} MiB",
            f"{(last.redis_cpu_s - first.redis_cpu_s) / seconds:.3f}",
            f"{max(each.redis_memory for each in span) / MIB:,.0f} MiB",
            f"{max(each.clients for each in span):,}",
            f"{max(each.waited_s for each in span):.2f} s",
        )


def main(url: str) -> None:
    workers = int(os.environ.get("CROWD_WORKERS", 10_000))
    seconds, lag = int(os.environ.get("CROWD_SECONDS", 300)), int(os.environ.get("CROWD_LAG", 0))
    every_s = float(os.environ.get("CROWD_EVERY_S", 1))
    iterations, keys = int(seconds / every_s), RunKeys("runfold", "crowd")
    crowd = Crowd(url, keys.run, workers, iterations, tick_s=every_s, lag=lag)
    if resource.getrlimit(resource.RLIMIT_NOFILE)[1] < workers / _PROCESSES + 100:
        raise SystemExit(f"{workers:,} workers need a higher `ulimit -Hn`")
    with (
        tempfile.TemporaryDirectory() as history,
        daemon(url, history=history) as aggregator,
        ProcessPoolExecutor(_PROCESSES, multiprocessing.get_context("spawn")) as pool,
    ):
        begins_at, shares = time.time() + _START_UP_S, range(min(_PROCESSES, workers))
        jobs = [
            pool.submit(generate, crowd, range(n, workers, _PROCESSES), begins_at) for n in shares
        ]
        time.sleep(_START_UP_S)
        samples = [_sample(url, keys, aggregator)]
        while wait(jobs, timeout=0.7).not_done:  # Not a whole tick, so at every point of one.
            samples.append(_sample(url, keys, aggregator))
        ledger, *others = [job.result() for job in jobs]
        for other in others:
            ledger.absorb(other)
        reader = Reader(crowd.run, url=url)
        for iteration in range(iterations):
            reader.wait(iteration, _WAIT_S, complete=True)
        samples.append(_sample(url, keys, aggregator))
        give_up_at = time.time() + _WAIT_S  # Lifetime totals follow a laggard's values in passes.
        while mistakes := ledger.mistakes([reader.get(n) for n in range(iterations)]):
            assert time.time() < give_up_at, mistakes[:5]
            time.sleep(1)
    client = redis.Redis.from_url(url)
    state = stored_state(*client.hmget(keys.meta, "layout", "state"))
    assert (state.refused, state.lost) == (0, 0), state

    laggard = f", one of them {lag} behind" if lag else ""
    columns = "Aggregator: cores", "Its memory", "Redis: cores", "Its memory", "Clients", "Backlog"
    heading(f"{workers:,} workers × 100 scalars every {every_s:g} s{laggard}", "Time", *columns)
    _print_spans(samples)
    each = duration((samples[-1].cpu_s - samples[0].cpu_s) / (workers * iterations))
    print(
        f"\nAll {iterations} results equal the ledger. A flush cost the aggregator {each}. "
        f"Workers connected {ledger.connections:,} times, and were at most "
        f"{ledger.behind_s:.1f} s behind their schedule. Redis turned "
        f"{client.info('stats')['rejected_connections']} clients away."
    )


def joining(url: str, workers: int = 1_000, batch: int = 100) -> None:
    """The joins and the first three flushes, while the verdict on who is one start still moves."""
    title = f"{workers:,} workers joining, {batch} snapshots at a time"
    heading(title, "They give", "The aggregator's CPU", "Against ranks (quartiles)")
    body = Body()
    body.add_columns([f"key_{n}" for n in range(100)], Options("mean").resolve(), np.ones((2, 100)))

    def job(identity: Callable[[int], dict[str, object]]) -> float:
        with tempfile.TemporaryDirectory() as history:
            served, seconds, started = Served(url, history=history), 0.0, dict[int, float]()
            for seq, first in product(range(1, 5), range(0, workers, batch)):
                payloads = []
                for n in range(first, first + batch):
                    header = {"worker": f"node{n}-7-0a1b2c", "process": f"{n:08x}-7-{n:012x}000000"}
                    header |= {"started": started.setdefault(n, time.time()), "time": time.time()}
                    header |= {"seq": seq, **identity(n)}
                    own = {"iteration": seq - 2} if seq > 1 else {"kind": "join"}
                    payloads.append((body if seq > 1 else Body()).encode(header | own))
                served.append(payloads)
                seconds += timed(served.catch_up, time.thread_time)
            seconds += timed(served.drain, time.thread_time)
            served.feed.run.save()
            assert [served.reader.get(n).workers for n in range(3)] == [workers] * 3
        return seconds

    identities = {
        "a rank and the world size": lambda n: {"worker": str(n), "world_size": workers},
        "the world size alone": lambda n: {"world_size": workers},
        "neither": lambda n: {"lone": True},
    }
    seconds = race({name: partial(job, each) for name, each in identities.items()}, 5)
    ranked = next(iter(seconds.values()))
    for name, own in seconds.items():
        row(name, duration(own), spread(ratios(own, ranked)))
