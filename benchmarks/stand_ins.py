"""`add_scalar` and `wandb.log`, beside the originals'. W&B runs offline, and reports nothing."""

import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

from harness import duration, heading, race, ratios, row, spread

import runfold

_STEPS, _ROUNDS = 100, 5
_BURST = 10  # Steps that are timed together, since reading the clock costs more than one of ours.
_PAUSE_S = 0.02  # After each burst. Background threads do their work in it, as they do in training.
_SETTLE_S = 0.5  # Until they have caught up.

Step = Callable[[int], object]


def _by_scalars(writer: Any, values: dict[str, float]) -> Step:
    def step(number: int) -> None:
        for tag, value in values.items():
            writer.add_scalar(tag, value, number)

    return step


def _by_row(run: Any, values: dict[str, float]) -> Step:
    return lambda _: run.log(values)


class _Loop:
    """A contender for the calling thread's CPU time, which notes the whole process's too."""

    def __init__(self, step: Step) -> None:
        self.process_s: list[float] = []
        self._step, self._done = step, 0

    def __call__(self) -> float:
        own_s, began = 0.0, time.process_time()
        for first in range(self._done, self._done + _STEPS, _BURST):
            before = time.thread_time()
            for number in range(first, first + _BURST):
                self._step(number)
            own_s += time.thread_time() - before
            time.sleep(_PAUSE_S)
        time.sleep(_SETTLE_S)
        self._done += _STEPS
        self.process_s.append((time.process_time() - began) / _STEPS)
        return own_s / _STEPS


def _compare(call: str, scalars: int, ours: Step, theirs: Step) -> None:
    loops = {"ours": _Loop(ours), "theirs": _Loop(theirs)}
    own = race(loops, _ROUNDS)
    whole = [duration(loop.process_s[1:]) for loop in loops.values()]
    times = duration(own["ours"]), duration(own["theirs"])
    row(call, scalars, *times, spread(ratios(own["theirs"], own["ours"])), " and ".join(whole))


def main(url: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {f"WANDB_{each}_DIR": folder for each in ("CACHE", "CONFIG", "DATA")}
        os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
        os.environ["RUNFOLD_URL"] = url
        try:
            _run(folder)
        finally:
            del os.environ["RUNFOLD_URL"]


def _run(folder: str) -> None:
    import wandb
    from torch.utils.tensorboard import SummaryWriter

    columns = "runfold", "The original", "Ratio (quartiles)", "Each one's whole process"
    heading("Stand-ins: CPU of the training thread, for a step", "Call", "Scalars", *columns)
    quiet = wandb.Settings(console="off", silent=True, x_disable_stats=True, x_disable_meta=True)
    for scalars in (1, 10, 100):
        values = {f"train/metric_{n}": n / 7 for n in range(scalars)}
        with runfold.SummaryWriter(folder) as ours, SummaryWriter(folder) as theirs:
            _compare("`add_scalar`", scalars, *(_by_scalars(w, values) for w in (ours, theirs)))
        with runfold.wandb.init() as ours, wandb.init(dir=folder, settings=quiet) as theirs:
            _compare("`wandb.log`", scalars, *(_by_row(run, values) for run in (ours, theirs)))
    wandb.teardown()
