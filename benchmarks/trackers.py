"""One dict a step, as most people log: its cost to the training thread, beside other trackers'."""

import itertools
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import partial
from unittest import mock

import numpy as np
from harness import race, ratio_heading, ratio_row
from live import daemon
from workloads import agree

from runfold import Producer, Reader
from support.servers import poll

_ROUNDS = 9
_STEPS = 100
_PAUSE_S = 0.002
_KEYS = [f"train/metric_{number}" for number in range(100)]

Log = Callable[[dict[str, float], int], object]  # Takes the values and the step.


def main(url: str) -> None:
    ratio_heading("One dict a step, on the training thread")
    rows = np.random.default_rng(0).normal(size=(_STEPS, len(_KEYS)))
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, _environment(folder), clear=True))
        stack.enter_context(daemon(url))
        with redirect_stdout(sys.stderr), ExitStack() as opened:
            trackers = {
                "runfold": _runfold(url),
                "Trackio": _trackio(),
                "W&B offline": _wandb(folder),
                "TensorBoard": _tensorboard(folder),
            }
            contenders = {
                name: partial(_steps, opened.enter_context(tracker), rows, itertools.count())
                for name, tracker in trackers.items()
            }
            seconds = race(contenders, _ROUNDS)
        reader, last = Reader("steps", url=url), (_ROUNDS + 1) * _STEPS - 1
        result = poll(lambda: reader.get(last))
        agree([result[key] for key in _KEYS], rows[-1])
    ours, work = seconds.pop("runfold"), "`log_dict` of 100 floats and `flush`, 2 ms apart"
    for name, theirs in seconds.items():
        ratio_row(work, ours, name, theirs)
        work = ""


def _environment(folder: str) -> dict[str, str]:
    """Nothing leaves the machine, whatever accounts its user has."""
    theirs = ("WANDB_", "TRACKIO_", "SPACE_")
    return {name: value for name, value in os.environ.items() if not name.startswith(theirs)} | {
        "RUNFOLD_HISTORY": f"{folder}/history",
        "TRACKIO_DIR": f"{folder}/trackio",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_SILENT": "true",
    }


def _steps(log: Log, rows: np.ndarray, numbers: Iterator[int]) -> float:
    """The thread's CPU time for a step. The pause lets the caches go cold, as training would."""
    total_s = 0.0
    for row, step in zip(rows, numbers, strict=False):
        time.sleep(_PAUSE_S)
        values = dict(zip(_KEYS, row.tolist(), strict=True))
        start = time.thread_time()
        log(values, step)
        total_s += time.thread_time() - start
    return total_s / len(rows)


@contextmanager
def _runfold(url: str) -> Iterator[Log]:
    with Producer("steps", url=url, worker=0, world_size=1) as producer:

        def log(values: dict[str, float], step: int) -> None:
            producer.log_dict(values)
            producer.flush(step)

        yield log


@contextmanager
def _trackio() -> Iterator[Log]:
    import trackio

    run = trackio.init("steps", embed=False, auto_log_gpu=False, auto_log_cpu=False)
    yield run.log
    trackio.finish()


@contextmanager
def _wandb(folder: str) -> Iterator[Log]:
    import wandb

    settings = wandb.Settings(console="off", x_disable_stats=True, x_disable_meta=True)
    with wandb.init(dir=folder, project="steps", settings=settings) as run:
        yield lambda values, step: run.log(values, step, commit=True)
    wandb.teardown()


@contextmanager
def _tensorboard(folder: str) -> Iterator[Log]:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(f"{folder}/events") as writer:

        def log(values: dict[str, float], step: int) -> None:
            for key, value in values.items():
                writer.add_scalar(key, value, step)

        yield log
