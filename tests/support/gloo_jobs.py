"""Real DDP jobs over gloo on loopback, with faults that strike where and when a test says.

The ranks are forked from a process that has imported torch, and their steps mostly sleep, so that
many jobs fit on two cores.
"""

import ctypes
import logging
import multiprocessing
import os
import random
import signal
import socket
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import NamedTuple

import torch
import torch._dynamo  # DDP imports it, which would take each rank seconds.
import torch.distributed as dist

from runfold import Producer

PLACES = ("read_batch", "forward", "before_reduce")
# What each does to a rank, by the name of its function below, and the finding that it should give.
KINDS = {
    "sleep_for_ever": "hung",
    "wait_for_event": "hung",
    "read_socket": "hung",
    "raise_error": "failed",
    "be_killed": "silent",
    "hold_gil": "silent",
    "drag": "slow",
}

_FORK = multiprocessing.get_context("fork")
_LONGEST_S = 120  # No rank outlives this, whatever becomes of its launcher.


class Fault(NamedTuple):
    how: str
    rank: int
    place: str
    step: int


@dataclass(frozen=True)
class Job:
    run: str
    ranks: int
    faults: tuple[Fault, ...] = ()
    step_s: float = 0.15
    drag_s: float = 0.1
    unevenness: float = 0.15  # The standard deviation of a step's logarithm.
    has_timers: bool = False
    uses_with: bool = True
    stops_the_rest: bool = False  # As torchrun does, once a rank has died.
    warm_up_s: float = 0.0
    # Rank 0 alone does these: each is (function's name, every how many steps, seconds).
    chores: tuple[tuple[str, int, float], ...] = ()


def sleep_for_ever(job):
    time.sleep(_LONGEST_S)


def wait_for_event(job):
    threading.Event().wait()


def read_socket(job):
    ours, _theirs = socket.socketpair()
    ours.recv(1)


def raise_error(job):
    raise ValueError("a shard is damaged")


def be_killed(job):
    os.kill(os.getpid(), signal.SIGKILL)


def hold_gil(job):
    ctypes.PyDLL(None).sleep(_LONGEST_S)


def drag(job):
    time.sleep(job.drag_s)


def evaluate(seconds):
    time.sleep(seconds)


def save_checkpoint(seconds):
    time.sleep(seconds)


def score_samples(seconds):
    """Nothing in its name says that it is a chore, but its stack moves."""
    for _ in range(round(seconds / 0.1)):
        time.sleep(0.06)
        time.sleep(0.04)


def upload(seconds):
    """Neither its name nor its stack says anything. Only its earlier pauses do."""
    time.sleep(seconds)


class _Rank(torch.nn.Module):
    def __init__(self, job, rank, struck_at):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)
        self.job, self.rank, self.struck_at, self.step = job, rank, struck_at, 0
        self.random = random.Random(f"{job.run} {rank}")

    def pass_through(self, place, share):
        for fault in self.job.faults:
            if (fault.rank, fault.place) == (self.rank, place) and self.step >= fault.step:
                self.struck_at[self.rank] = self.struck_at[self.rank] or time.time()
                globals()[fault.how](self.job)
        time.sleep(share * self.job.step_s * self.random.lognormvariate(0, self.job.unevenness))

    def read_batch(self):
        self.pass_through("read_batch", 0.4)
        return torch.ones(4, 8)

    def forward(self, batch):
        self.pass_through("forward", 0.5)
        return self.layer(batch).mean()

    def before_reduce(self, loss):
        self.pass_through("before_reduce", 0.1)
        return loss.detach().clone()


def _train(job, rank, struck_at, metrics):
    module = _Rank(job, rank, struck_at)
    model = torch.nn.parallel.DistributedDataParallel(module)
    timed = metrics.log_time if job.has_timers else lambda key: nullcontext()
    time.sleep(job.warm_up_s * (rank + 1) / job.ranks)
    for step in range(10**6):
        module.step = step
        with timed("time/data"):
            batch = module.read_batch()
        with timed("time/forward"):
            loss = model(batch)
        with timed("time/backward"):
            loss.backward()
        with timed("time/metrics"):
            total = module.before_reduce(loss)
            dist.all_reduce(total)
        metrics.log_value("loss", total.item())
        metrics.flush(step)
        for name, every, seconds in job.chores if rank == 0 else ():
            if step % every == every - 1:
                globals()[name](seconds * (2.5 if name == "upload" and step > every else 1))


def _main(job, rank, url, folder, struck_at):
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_LONGEST_S)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # The tracebacks are intended.
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "RUNFOLD_SPOOL_DIR": folder}
    logging.disable()
    torch.set_num_threads(1)
    store = dist.FileStore(f"{folder}/store", job.ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=job.ranks)
    metrics = Producer(job.run, url=url)
    with metrics if job.uses_with else nullcontext():
        _train(job, rank, struck_at, metrics)


def _stop_the_rest(processes):
    wait([each.sentinel for each in processes])
    time.sleep(0.1)  # torchrun looks this often.
    for each in processes:
        each.terminate()


@contextmanager
def running(job, url):
    """Gives, for each rank, the time at which a fault struck it, or 0. It ends them all."""
    struck_at = _FORK.RawArray("d", job.ranks)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        processes = [
            _FORK.Process(target=_main, args=(job, rank, url, folder, struck_at))
            for rank in range(job.ranks)
        ]
        for process in processes:
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        if job.stops_the_rest:
            launcher = threading.Thread(target=_stop_the_rest, args=[processes])
            launcher.start()
            stack.callback(launcher.join)
            stack.callback(processes[0].kill)
        yield struck_at


def seeded_job(seed):
    """One or two faults. All of them, and the job's size and pace, vary with the seed."""
    draw = random.Random(seed)
    ranks, step_s = draw.randint(2, 8), draw.uniform(0.04, 0.12)
    how = draw.choices(list(KINDS), weights=(2, 2, 2, 4, 2, 1, 5))[0]
    step, culprits = draw.randint(5, 40), draw.sample(range(ranks), 2)
    faults = [Fault(how, culprits[0], draw.choice(PLACES), step)]
    if ranks > 2 and draw.random() < 0.3:
        alike = [each for each, kind in KINDS.items() if kind == KINDS[how]]
        faults.append(Fault(draw.choice(alike), culprits[1], draw.choice(PLACES), step))
    return Job(
        f"fault-{seed}",
        ranks,
        tuple(faults),
        step_s,
        drag_s=step_s * draw.uniform(1, 4),
        has_timers=draw.random() < 0.5,
        uses_with=draw.random() < 0.5,
        stops_the_rest=draw.random() < 0.5,
    )
