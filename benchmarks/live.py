"""With `runfold aggregate` running as a process: latency, many runs, and whole training jobs."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import redis
from harness import duration, figure, heading, race, ratios, row, spread, timed

from runfold import Producer, Reader
from runfold.core.stored.keys import RunKeys
from support.ports import free_port
from support.servers import poll

_EXAMPLES = Path(__file__).parent.parent / "examples"


@contextmanager
def daemon(url: str, **settings: object) -> Iterator[psutil.Process]:
    command = [sys.executable, "-m", "runfold.cli", "aggregate", "--url", url]
    variables = os.environ | {f"RUNFOLD_{name.upper()}": str(v) for name, v in settings.items()}
    with subprocess.Popen(command, env=variables, stderr=subprocess.DEVNULL) as process:
        try:
            poll(lambda: redis.Redis.from_url(url).hlen("runfold:aggregators"), 90)
            yield psutil.Process(process.pid)
        finally:
            process.terminate()


def cpu_s(process: psutil.Process) -> float:
    return float(sum(process.cpu_times()[:2]))


def latency(url: str) -> None:
    columns = "Keys", "Median", "p99", "Redis round trip", "Median in round trips"
    heading("From the last of 8 workers' flushes to a subscriber's notice", *columns)
    client = redis.Redis.from_url(url, protocol=2)
    with daemon(url):
        for keys in (10, 100):
            run = f"latency-{keys}"
            workers = [Producer(run, url=url, worker=rank, world_size=8) for rank in range(8)]
            notices = client.pubsub()
            notices.subscribe(RunKeys("runfold", run).notices)
            notices.get_message(timeout=10)
            waits, trips = [], []
            for iteration in range(1_100):
                for worker in workers:
                    for number in range(keys):
                        worker.log_value(f"train_metric_{number}", iteration / 7)
                for worker in workers[:-1]:
                    worker.flush(iteration)
                    worker.drain()
                time.sleep(0.002)  # The last worker is last by more than the aggregator's work.
                start = time.perf_counter()
                workers[-1].flush(iteration)
                assert b'"complete"' in notices.get_message(timeout=10)["data"]
                waits.append(time.perf_counter() - start)
                trips += [timed(client.ping) for _ in range(5)]
            for worker in workers:
                worker.close()
            notices.close()
            median, trip = statistics.median(waits[100:]), statistics.median(trips)
            p99 = statistics.quantiles(waits[100:], n=100)[-1]
            row(keys, duration(median), duration(p99), duration(trip), figure(median / trip))


def many_runs(url: str, runs: int = 200, seconds: int = 10) -> None:
    heading(f"{runs} runs on one aggregator", "Runs are", "Share of one core", "Memory", "Results")
    with tempfile.TemporaryDirectory() as history, daemon(url, history=history) as process:

        def report(state: str, flushes_per_s: int, workers: list[Producer], seconds: int) -> None:
            before, start = cpu_s(process), time.monotonic()
            for tick in range(seconds * flushes_per_s):
                for worker in workers:
                    for number in range(20):
                        worker.log_value(f"train_metric_{number}", tick / 7)
                    worker.flush()
                time.sleep(max(0.0, start + (tick + 1) / flushes_per_s - time.monotonic()))
            if flushes_per_s:
                for reader in readers:
                    reader.wait(seconds * flushes_per_s, timeout=60, complete=True)
            else:
                time.sleep(seconds)
            elapsed_s = time.monotonic() - start
            share, memory = (cpu_s(process) - before) / elapsed_s, process.memory_info().rss / 2**20
            results = f"{len(workers) * seconds * flushes_per_s / elapsed_s:.0f} a second"
            row(state, f"{share:.1%}", f"{memory:.0f} MiB", results)

        workers = [Producer(f"many-{n}", url=url, worker=0, world_size=1) for n in range(runs)]
        readers = [Reader(f"many-{n}", url=url) for n in range(runs)]
        for worker, reader in zip(workers, readers, strict=True):
            worker.flush(0)
            reader.wait(0, timeout=60)
        report("busy: each flushes 20 keys twice a second", 2, workers, seconds)
        report("idle, with live workers: the first minute", 0, workers, 60)
        report("idle for longer", 0, workers, 3 * seconds)
        for worker in workers:
            worker.close()
        poll(lambda: process.num_threads() < 20, timeout_s=60)
        report("finished", 0, [], seconds)


def examples(url: str) -> None:
    columns = "Example", "The aggregator is", "Logging on", "`enabled=False`", "Longer by"
    heading("The examples' training loops", *columns)
    with daemon(url):
        _overhead(url, "cartpole.py", "on the same cores")
        _overhead(url, "ddp.py", "on the same cores")
    _overhead(url, "ddp.py", "not running")


def _overhead(url: str, example: str, where: str) -> None:
    def train(*flags: str) -> float:
        torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        launcher = [*torchrun, f"--master-port={free_port()}"] if example == "ddp.py" else []
        command = [sys.executable, *launcher, str(_EXAMPLES / example), *flags]
        own = {"RUNFOLD_URL": url, "RUNFOLD_RUN": os.urandom(4).hex(), "GLOO_SOCKET_IFNAME": "lo"}
        done = subprocess.run(command, env=os.environ | own, capture_output=True, check=True)
        return float(re.findall(rb"trained in ([\d.]+) s", done.stdout)[-1])

    seconds = race({"on": train, "off": lambda: train("--no-metrics")}, 7)
    longer = [100 * (each - 1) for each in ratios(seconds["on"], seconds["off"])]
    row(example, where, duration(seconds["on"]), duration(seconds["off"]), spread(longer, "%"))
