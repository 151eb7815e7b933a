"""The bookkeeping of a hand-written training loop."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import numpy as np

from runfold.core.epochs.shapes import flat_floats
from runfold.core.epochs.stats import EpochStats, InfoStats, SequenceSummaryStats
from runfold.core.reducers.base import Floats, require
from runfold.producer.process.identity import whole_number


class _Collected:
    """What one kind of collection has brought in this epoch."""

    def __init__(self) -> None:
        self.steps = 0
        self.returns: list[Floats] = []
        self.lens: list[Floats] = []

    def add(self, steps: int, returns: Any, lens: Any) -> tuple[int, Floats]:
        steps, returns = whole_number(steps, "steps", 0), flat_floats(returns)
        self.lens.append(flat_floats(lens))
        self.returns.append(returns)
        self.steps += steps
        return steps, returns

    def stats(self) -> dict[str, Any] | None:
        if not self.returns:
            return None
        returns, lens = np.concatenate(self.returns), np.concatenate(self.lens)
        return {
            "n_collected_steps": self.steps,
            "n_collected_episodes": len(returns),
            "returns": returns,
            "returns_stat": SequenceSummaryStats.from_sequence(returns),
            "lens": lens,
            "lens_stat": SequenceSummaryStats.from_sequence(lens),
        }


class EpochTracker:
    """Times the phases of a loop, counts its steps, and keeps its best test reward.

    >>> tracker = EpochTracker()
    >>> with tracker.collect():
    ...     tracker.collected(steps=200, returns=[10, 30])
    >>> with tracker.update():
    ...     pass
    >>> with tracker.test():
    ...     is_best = tracker.tested(steps=100, returns=[40, 60])
    >>> info = tracker.end_epoch(0).info_stat
    >>> info.train_step, info.gradient_step, info.best_reward, info.best_reward_std
    (200, 1, 50.0, 10.0)
    """

    def __init__(self) -> None:
        self._info = InfoStats()
        self._started = perf_counter()
        self._train, self._test = _Collected(), _Collected()

    @contextmanager
    def collect(self) -> Iterator[None]:
        """Times the collection of training data."""
        with self._timing("train_time_collect"):
            yield

    @contextmanager
    def update(self, gradient_steps: int = 1) -> Iterator[None]:
        """Times an update, and counts its gradient steps if it does not raise."""
        steps = whole_number(gradient_steps, "gradient_steps", 0)
        with self._timing("train_time_update"):
            yield
        self._info.gradient_step += steps

    @contextmanager
    def test(self) -> Iterator[None]:
        """Times a test."""
        with self._timing("test_time"):
            yield

    def collected(self, *, steps: int, returns: Any = (), lens: Any = ()) -> None:
        """Counts training steps, and the episodes that ended in them."""
        steps, returns = self._train.add(steps, returns, lens)
        self._info.train_step += steps
        self._info.train_episode += len(returns)

    def tested(
        self, *, steps: int, returns: Any, lens: Any = (), score: float | None = None
    ) -> bool:
        """Counts a test. True if its score, by default its mean return, is the best so far."""
        info = self._info
        steps, returns = self._test.add(steps, returns, lens)
        info.test_step += steps
        info.test_episode += len(returns)
        summary = SequenceSummaryStats.from_sequence(returns)
        score = summary.mean if score is None else float(score)
        usable = math.isfinite(score) and math.isfinite(summary.mean)
        if not usable or (info.best_score is not None and score <= info.best_score):
            return False
        info.best_score, info.best_reward, info.best_reward_std = score, summary.mean, summary.std
        return True

    def info(self) -> InfoStats:
        """The totals so far."""
        info = self._info.model_copy(deep=True)
        timing = info.timing
        timing.total_time += perf_counter() - self._started
        timing.train_time = max(timing.total_time - timing.test_time, 0.0)
        timing.update_speed = info.train_step / timing.train_time if timing.train_time else 0.0
        return info

    def end_epoch(self, epoch: int, training_stat: Any = None) -> EpochStats:
        """The report for `log_stats`: the totals, and what was collected since the last report."""
        report = EpochStats(
            epoch=epoch,
            info_stat=self.info(),
            train_collect_stat=self._train.stats(),
            test_collect_stat=self._test.stats(),
            training_stat=training_stat,
        )
        self._train, self._test = _Collected(), _Collected()
        return report

    def state_dict(self) -> dict[str, Any]:
        """The totals, as plain data for a checkpoint."""
        return self.info().model_dump()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a `state_dict()`. The time between the two does not count."""
        require(state.keys() == InfoStats.model_fields.keys(), "not an EpochTracker's state")
        self._info = InfoStats.model_validate(state)
        self._started = perf_counter()

    @contextmanager
    def _timing(self, name: str) -> Iterator[None]:
        start = perf_counter()
        try:
            yield
        finally:
            timing = self._info.timing
            setattr(timing, name, getattr(timing, name) + perf_counter() - start)
