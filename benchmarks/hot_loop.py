"""What logging costs the training thread."""

import math
import pickle
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torchmetrics
from harness import race, ratio_heading, ratio_row, ratios, row, spread, timed
from workloads import agree, rllib_logger

from runfold import Producer, Reader
from runfold.aggregator.service.daemon import Aggregator
from runfold.config.settings import load_settings

_ROUNDS = 21
_CALLS = 50_000
_FLUSHES = 200

Logger = Callable[[Sequence[Any]], Any]  # Logs the values, reduces them and returns the answer.


def main(url: str) -> None:
    ratio_heading("Logging")
    floats = np.random.default_rng(0).normal(5, 1, _CALLS).tolist()
    gains = []
    for reduce in ("mean", "ema", "sum", "max", "percentiles"):
        contenders = {"runfold": _runfold(url, reduce), "RLlib": _rllib(reduce)}
        if reduce == "mean":
            contenders["handle"] = _runfold(url, reduce, bound=True)
        seconds = _per_call(contenders, floats)
        ratio_row(f"`log_value`, `{reduce}`", seconds["runfold"], "RLlib", seconds["RLlib"])
        if reduce == "mean":
            ratio_row("`metric()` handle, `mean`", seconds["handle"], "RLlib", seconds["RLlib"])
        gains.append(ratios(seconds["RLlib"], seconds["runfold"]))
    means = [math.prod(each) ** (1 / len(each)) for each in zip(*gains, strict=True)]
    row("Geometric mean of the five reducers", "", "RLlib", "", spread(means))

    tensors = list(torch.tensor(floats[:10_000], dtype=torch.float32))
    contenders = {"runfold": _runfold(url, "mean"), "RLlib": _rllib("mean"), "torch": _torchmetrics}
    seconds = _per_call(contenders, tensors, tolerance=1e-4)  # Those two add up in float32.
    ratio_row("`log_value`, CPU tensor", seconds["runfold"], "RLlib", seconds["RLlib"])
    ratio_row("", seconds["runfold"], "torchmetrics' `MeanMetric`", seconds["torch"])
    _flushing(url)


def _per_call(
    loggers: dict[str, Logger], values: Sequence[Any], tolerance: float = 1e-9
) -> dict[str, list[float]]:
    answers = {}

    def contender(name: str) -> Callable[[], float]:
        def log() -> None:
            answers[name] = loggers[name](values)

        return lambda: timed(log) / len(values)

    seconds = race({name: contender(name) for name in loggers}, _ROUNDS)
    np.testing.assert_allclose(list(answers.values()), answers["runfold"], rtol=tolerance)
    return seconds


def _runfold(url: str, reduce: str, bound: bool = False) -> Logger:
    producer = Producer("hot-loop", url=url, guest=True)
    keys = (f"loss_{number}" for number in range(_ROUNDS + 1))

    def log(values: Sequence[Any]) -> Any:
        key = next(keys)
        if bound:
            record = producer.metric(key, reduce=reduce)
            for value in values:
                record(value)
        else:
            for value in values:
                producer.log_value(key, value, reduce=reduce)
        return producer.peek(key)  # Folds what is still buffered.

    return log


def _rllib(reduce: str) -> Logger:
    def log(values: Sequence[Any]) -> Any:
        logger = rllib_logger()
        for value in values:
            logger.log_value("loss", value, reduce=reduce)
        answer = logger.peek("loss")
        return answer[50] if reduce == "percentiles" else answer

    return log


def _torchmetrics(values: Sequence[Any]) -> Any:
    metric = torchmetrics.MeanMetric()
    for value in values:
        metric.update(value)
    return metric.compute().item()


def _flushing(url: str) -> None:
    """Each flush is sent before the next, as in training; so nothing is saved by batching."""
    values = {f"train_metric_{number}": float(number) for number in range(100)}
    producer, logger = Producer("flushes", url=url, worker=0, world_size=1), rllib_logger()
    process_s: dict[str, list[float]] = {"runfold": [], "RLlib": []}

    def with_runfold() -> None:
        for key, value in values.items():
            producer.log_value(key, value, reduce="mean")
        producer.flush()

    def with_rllib() -> bytes:
        for key, value in values.items():
            logger.log_value(key, value, reduce="mean")
        return pickle.dumps(logger.reduce())

    def contender(name: str, work: Callable[[], object]) -> Callable[[], float]:
        def run() -> float:
            thread_s, start = 0.0, time.process_time()
            for _ in range(_FLUSHES):
                thread_s += timed(work, time.thread_time)
                producer.drain()
            process_s[name].append((time.process_time() - start) / _FLUSHES)
            return thread_s / _FLUSHES

        return run

    both = {"runfold": contender("runfold", with_runfold), "RLlib": contender("RLlib", with_rllib)}
    seconds = race(both, _ROUNDS)
    Aggregator(load_settings(url=url), only_run="flushes").drain()
    ours, theirs = Reader("flushes", url=url).get(0), pickle.loads(with_rllib())
    assert ours is not None
    agree([ours[key] for key in values], [theirs[key].peek() for key in values])
    against = "RLlib's log, reduce, pickle"
    work = "100 keys logged and flushed"
    ratio_row(f"{work}, training thread", seconds["runfold"], against, seconds["RLlib"])
    ratio_row(f"{work}, process CPU", process_s["runfold"][1:], against, process_s["RLlib"][1:])
