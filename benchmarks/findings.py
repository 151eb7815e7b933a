"""`runfold why`: real gloo jobs with faults and without, the watching's cost, 10,000 workers.

    python benchmarks/findings.py [--first SEED] [--count N] [--at-once N] [--record FOLDER]

runs only the seeded faults, and can keep each one's situation for the tests.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import redis
from harness import duration, figure, heading, row, timed
from live import daemon

from runfold import Producer, Reader
from runfold.config.settings import load_settings
from runfold.core.stored.keys import runs_key
from runfold.core.stored.reports import stamped
from runfold.reader.findings.finding import Finding
from runfold.reader.findings.gathering import gather
from runfold.reader.findings.verdicts import judge
from runfold.reader.sources.opening import open_source
from support import situations
from support.gloo_jobs import KINDS, Job, running, seeded_job
from support.servers import RedisServer
from support.simulation import Simulation

_FIRST_SEED = 1000  # The verdicts were worked out on seeds below this one.
_GIVE_UP_AFTER_S = 40
_HEALTHY_S = 60
_HEALTHY = {
    "uneven steps: a tenth take over 2.8 times the median": Job("", 4, unevenness=0.8),
    "the same with timers, on 2 ranks": Job("", 2, unevenness=0.8, has_timers=True),
    "8 ranks with timers": Job("", 8, unevenness=0.4, step_s=0.3, has_timers=True),
    "a warm-up of 8 to 25 s": Job("", 3, warm_up_s=25),
    "rank 0 evaluates for 20 s": Job("", 3, chores=(("evaluate", 30, 20),), has_timers=True),
    "the same, under another name": Job("", 2, chores=(("score_samples", 30, 20),)),
    "rank 0 saves for 1 s every 10 steps": Job("", 3, chores=(("save_checkpoint", 10, 1),)),
    "rank 0 pauses for 8 s, then for 20 s": Job("", 2, chores=(("upload", 30, 8),)),
    "a backlog: no aggregator at all": Job("backlog", 3, has_timers=True),
    "Redis is killed for 20 s": Job("outage", 3, has_timers=True),
}


class Outcome(NamedTuple):
    """Of one job with faults: the first finding that named anybody, whenever it came."""

    job: Job
    finding: Finding | None
    is_right: bool
    has_the_line: bool
    after_s: float


def _try_faults(url: str, record: Path | None, seed: int) -> Outcome:
    job, found = seeded_job(seed), []
    with running(job, url) as struck_at, closing(open_source(load_settings(url=url))) as source:
        began, run = time.time(), source.run(job.run)
        while not (found and found[0].workers):
            if time.time() > min(filter(None, struck_at), default=began) + _GIVE_UP_AFTER_S:
                break
            time.sleep(1)
            found = judge(situation := gather(run))
        after_s = time.time() - min(filter(None, struck_at), default=began)
        struck = {str(f.rank): f for f in job.faults if struck_at[f.rank]}
    if record:
        kept = {"faults": list(struck.values()), "situation": situations.dumped(situation)}
        (record / f"{job.run}.json").write_text(json.dumps(kept, separators=(",", ":")) + "\n")
    if not (found and (first := found[0]).workers):
        return Outcome(job, None, False, False, after_s)
    is_right = all(w in struck and KINDS[struck[w].how] == first.kind for w in first.workers)
    has_the_line = is_right and any(f"{struck[w].how} (" in first.detail for w in first.workers)
    return Outcome(job, first, is_right, has_the_line, after_s)


def _side_by_side(work: Callable[[Any], Any], inputs: Iterable[Any], at_once: int) -> list[Any]:
    with ProcessPoolExecutor(at_once, multiprocessing.get_context("fork")) as pool:
        return list(pool.map(work, inputs))


def faults(
    url: str, seeds: range | None = None, at_once: int = 7, record: Path | None = None
) -> None:
    seeds = seeds or range(_FIRST_SEED, _FIRST_SEED + 100)
    with daemon(url):
        outcomes = _side_by_side(partial(_try_faults, url, record), seeds, at_once)
    columns = "Jobs", "Culprit first", "With its line", "Nobody named", "Named after: median, most"
    heading(f"{len(seeds)} seeded faults in gloo jobs of 2 to 8 ranks", "Fault", *columns)
    for kind in (*dict.fromkeys(KINDS.values()), "all"):
        if alike := [each for each in outcomes if kind in ("all", KINDS[each.job.faults[0].how])]:
            times = [each.after_s for each in alike if each.is_right] or [float("nan")]
            row(
                kind,
                len(alike),
                sum(each.is_right for each in alike),
                sum(each.has_the_line for each in alike),
                sum(each.finding is None for each in alike),
                f"{statistics.median(times):.1f} s, {max(times):.1f} s",
            )
    for each in outcomes:
        if not each.is_right:
            print(f"\nMissed: {each.job}\n{each.finding and each.finding.detail}")


def _try_healthy(shared_url: str, name: str) -> tuple[int, int, list[str]]:
    """Looks every second. Returns the number of looks, the iterations, and what was found."""
    trouble, looks, found = _HEALTHY[name].run, 0, set()
    job = Job(**vars(_HEALTHY[name]) | {"run": name})
    with tempfile.TemporaryDirectory() as folder:
        own = RedisServer(folder, "--appendonly", "yes")
        url = own.start().url if trouble else shared_url
        command = [sys.executable, "-m", "runfold.cli", "aggregate", "--url", url]
        aggregator = trouble == "outage" and subprocess.Popen(command, stderr=subprocess.DEVNULL)
        try:
            with running(job, url), Reader(job.run, url=url) as reader:
                began = time.monotonic()
                while (elapsed_s := time.monotonic() - began) < _HEALTHY_S:
                    if trouble == "outage" and elapsed_s > 15:
                        own.kill()
                        time.sleep(20)
                        trouble = own.start() and ""
                    with suppress(redis.ConnectionError):  # The first look after the outage.
                        found |= {f"{f.kind}: {f.detail}" for f in reader.findings()}
                        looks += 1
                    time.sleep(1)
            with closing(open_source(load_settings(url=url))) as source:
                reports = source.run(job.run).reports().values()
            return looks, max(each.iteration or 0 for each in reports), sorted(found)
        finally:
            if aggregator:
                aggregator.kill()
                aggregator.wait()
            own.kill()


def healthy(url: str) -> None:
    with daemon(url):
        outcomes = _side_by_side(partial(_try_healthy, url), _HEALTHY, len(_HEALTHY))
    heading(f"Healthy jobs, for {_HEALTHY_S} s each", "Job", "Steps", "Looks", "Findings")
    for name, (looks, steps, found) in zip(_HEALTHY, outcomes, strict=True):
        row(name, steps, looks, f"{len(found)}: {found[0]!r}" if found else "none")


def _cpu_s(thread_name: str) -> float:
    [thread] = [each for each in threading.enumerate() if each.name == thread_name]
    return time.clock_gettime(time.pthread_getcpuclockid(thread.ident or 0))


def _deep_work(depth: int, seconds: float) -> None:
    """Python that never lets go of the GIL by itself, at a depth that keeps changing."""
    if depth:
        return _deep_work(depth - 1, seconds)
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        pass
    return None


def _watching_share(url: str, seconds: float, is_busy: bool) -> tuple[float, float]:
    """The sampler's share of a core, and the sender's for reports, as the watch itself runs."""
    from runfold.producer.delivery.sender import Sender
    from runfold.producer.watching.watch import Watch

    reporting_s = [0.0]

    def metered(call: Callable[[Any], None]) -> Callable[[Any], None]:
        def wrapper(self: Any) -> None:
            reporting_s[0] += timed(lambda: call(self), time.thread_time)

        return wrapper

    Watch.report_if_due = metered(Watch.report_if_due)
    Sender._post_bulletins = metered(Sender._post_bulletins)
    with Producer(f"cost-{is_busy}", url=url) as metrics:

        def train(seconds: float) -> None:
            for step in range(round(10 * seconds)):
                with metrics.log_time("time/step"):
                    _deep_work(40 + step % 20, 0.1) if is_busy else time.sleep(0.1)
                metrics.log_dict({f"metric/{n}": 1.0 for n in range(100)})
                metrics.flush()

        train(6)  # It reports more often at first.
        before, began = (_cpu_s("runfold-sampler"), reporting_s[0]), time.monotonic()
        train(seconds)
        elapsed_s = time.monotonic() - began
        sampling_s = _cpu_s("runfold-sampler") - before[0]
        return sampling_s / elapsed_s, (reporting_s[0] - before[1]) / elapsed_s


def cost(url: str) -> None:
    shares = _side_by_side(partial(_watching_share, url, 20), (False, True), 2)
    heading("The watching's share of a core", "Steps of 0.1 s", "Samples", "Reports", "Both")
    for name, each in zip(("that wait", "of Python, 40 to 60 calls deep"), shares, strict=True):
        row(name, *(f"{share:.2%}" for share in (*each, sum(each))))


def scale(url: str, workers: int = 10_000) -> None:
    with closing(Simulation(url)) as sim:
        sim.skip(time.time() - sim.now)
        senders = sim.ranks(workers)
        for sender in senders:
            sender.flush(13, loss=1.0)
        sim.drain()
        sim.client.zadd(runs_key(sim.keys.prefix), {sim.keys.run: 0})
        reports = {}
        for rank, sender in enumerate(senders):
            frames = situations.LOADER if rank == 1371 else situations.BACKWARD
            report = situations.full_report(sender.name, f"node{rank // 8}", frames)
            report.iteration, report.idle_s = 13, 66.0
            reports[rank] = stamped(time.time(), report.pack())
        sim.client.hset(sim.keys.reports, mapping=reports)
        command = [sys.executable, "-m", "runfold.cli", "why", sim.keys.run, "--url", url]
        calls, commands = [], []
        for _ in range(5):
            sim.client.hset(
                sim.keys.beats, mapping={s.name: int(1000 * time.time()) for s in senders}
            )
            calls.append(timed(sim.reader().findings))
            began = time.perf_counter()
            printed = subprocess.run(command, capture_output=True, text=True).stdout
            commands.append(time.perf_counter() - began)
            assert printed.startswith("hung  rank 1371 on node171"), printed
        each_bytes = sim.client.memory_usage(sim.keys.reports, samples=0) / workers
    columns = "`Reader.findings()`", "`runfold why`", "Lines", "Redis for each report"
    heading(f"{workers:,} simulated workers, one of them hung", *columns)
    row(duration(calls), duration(commands), printed.count("\n"), f"{figure(each_bytes)} B")


def main(url: str) -> None:
    for part in (cost, scale, healthy, faults):
        part(url)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=10)
    parser.add_argument("--at-once", type=int, default=4)
    parser.add_argument("--record", type=Path)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, RedisServer(folder) as server:
        os.environ["RUNFOLD_SPOOL_DIR"] = folder
        chosen = range(given.first, given.first + given.count)
        faults(server.url, chosen, given.at_once, given.record)
