"""A logger for Tianshou's trainers.

It overrides the four `log_*_data` methods, because `write` gets only a sample of the steps.
"""

from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any

import numpy as np

from runfold.config.extras import import_extra
from runfold.config.redis.client import Server
from runfold.core.epochs.shapes import is_summary
from runfold.core.stored.keys import RunKeys
from runfold.core.stored.text import parse
from runfold.producer.integrations.managed import (
    Integration,
    ManagedProducer,
    is_number,
    leaves,
    shielded,
)
from runfold.producer.process.identity import whole_number
from runfold.producer.warner import log

_BaseLogger: Any = import_extra("tianshou.utils", package="tianshou").BaseLogger

_CHECKPOINT = ("checkpoint/epoch", "checkpoint/env_step", "checkpoint/update_step")
_RAW = {"returns": "return", "lens": "length"}
_NOT_LOSSES = ("smoothed_loss", "train_time")
_TOTALS = ("n_collected_steps", "n_collected_episodes", "collect_time")


class TianshouLogger(Integration, _BaseLogger):  # type: ignore[misc]
    """Logs every episode and update, and an `EpochStats`. The iteration is the epoch.

    Args:
        run: The run's name. Default: `RUNFOLD_RUN`.
        save_interval: Epochs between calls of the trainer's `save_checkpoint_fn`.
        **options: For the `Producer`.
    """

    _has_finalized = False

    def __init__(self, run: str | None = None, *, save_interval: int = 1, **options: Any) -> None:
        super().__init__()
        self.save_interval = whole_number(save_interval, "save_interval", 1)
        self._managed = ManagedProducer(run, options).checked()
        self._forget_training()

    def _forget_training(self) -> None:
        self._is_open = self._has_tested = False
        self._resume_from: int | None = None
        self._saved_epoch = self._ended_epoch = 0
        self._update_step = 0  # Above 0 once this training has made an update.
        self._collected: dict[str, list[Mapping[str, Any]]] = {"train": [], "test": []}
        self._last_update: Mapping[str, Any] | None = None  # Of this epoch.

    @shielded
    def log_training_data(self, log_data: Mapping[str, Any], step: int) -> None:
        self._open()
        self._collected["train"].append(self._log_episodes("train", log_data))
        steps = log_data["n_collected_steps"]
        self._managed.producer.log_value(
            "train/steps", steps, reduce="lifetime_sum", with_throughput=True
        )
        if "collect_time" in log_data:  # An offline trainer collects nothing.
            self._managed.log_seconds("time/collect", log_data["collect_time"])

    @shielded
    def log_test_data(self, log_data: Mapping[str, Any], step: int) -> None:
        if step == 0 and self._update_step and self._last_update is None:
            self.finalize()  # Another training has begun, and no trainer says so.
        self._open()
        if self._has_tested:
            self._collected["test"].append(self._log_episodes("test", log_data))
            return
        # A trainer tests once before it trains. After a resume, that repeats a test already kept.
        self._has_tested = True
        if self._resume_from is None:
            self._log_episodes("test", log_data)
            self._managed.flush(0)

    @shielded
    def log_update_data(self, log_data: Mapping[str, Any], step: int) -> None:
        if step < self._update_step:
            self.finalize()  # As above, for a trainer with no tests.
        self._open()
        self._last_update, self._update_step = log_data, step
        self._managed.log_seconds("time/update", log_data["train_time"])
        own = {name: _mean_of(value) for name, value in log_data.items() if name not in _NOT_LOSSES}
        for key, value in leaves(own, "update"):
            if is_number(value):
                self._managed.log(key, value)

    @shielded
    def log_info_data(self, log_data: Mapping[str, Any], step: int) -> None:
        self._open()
        collected, self._collected = self._collected, {"train": [], "test": []}
        update, self._last_update = self._last_update, None
        with self._managed.shield("logging the epoch's report"):
            sections = {f"{name}_collect_stat": _total(each) for name, each in collected.items()}
            report = {"epoch": step, "info_stat": log_data, "training_stat": update, **sections}
            self._managed.producer.log_stats(report)
        self._ended_epoch = step
        self._managed.flush(step)

    def save_data(
        self,
        epoch: int,
        env_step: int,
        update_step: int,
        save_checkpoint_fn: Callable[[int, int, int], object] | None = None,
    ) -> None:
        """A trainer saves checkpoints only through this. The user's function is not shielded."""
        if save_checkpoint_fn is None or epoch - self._saved_epoch < self.save_interval:
            return
        save_checkpoint_fn(epoch, env_step, update_step)
        self._saved_epoch = epoch
        with self._managed.shield("noting the checkpoint"):
            for key, value in zip(_CHECKPOINT, (epoch, env_step, update_step), strict=True):
                self._managed.producer.log_value(key, value, reduce="max")
            self._managed.flush(epoch)  # Now, since the job may be killed in the test that follows.

    def restore_data(self) -> tuple[int, int, int]:
        """The counters of the run's last checkpoint, for `resume_from_log=True`."""
        with self._managed.shield("reading the last checkpoint's counters, so they start at 0,"):
            if counters := self._stored_counters():
                self.finalize()
                self._resume_from = self._saved_epoch = counters[0]
                return counters
        return 0, 0, 0

    @shielded
    def finalize(self) -> None:
        self._has_finalized = self._has_finalized or self._is_open
        self._managed.close()
        self._forget_training()

    @shielded
    def write(self, step_type: str, step: int, data: Mapping[str, Any]) -> None:
        """For values of your own, which go into the current epoch; after training, the last."""
        if not self._has_finalized:
            self._open()
        self.metrics.log_dict(data)

    def prepare_dict_for_logging(self, log_data: dict[str, Any]) -> dict[str, Any]:
        return log_data

    @staticmethod
    def restore_logged_data(log_path: str) -> dict[str, Any]:
        raise NotImplementedError("runfold keeps no log folder; use runfold.Reader(run).history()")

    def _open(self) -> None:
        if not self._is_open:
            self._is_open = True
            self._managed.open_training(self._resume_from, finish=self._flush_unfinished_epoch)
            self._ended_epoch = self._resume_from or 0

    def _flush_unfinished_epoch(self) -> None:
        if self._last_update is not None or any(self._collected.values()):
            self._managed.flush(self._ended_epoch + 1)

    def _log_episodes(self, phase: str, collected: Mapping[str, Any]) -> dict[str, Any]:
        """Returns what the epoch's report needs, without the large arrays that come along."""
        raw = {name: np.ravel(collected.get(name, ())) for name in _RAW}
        for name, label in _RAW.items():
            self._managed.producer.log_values(f"{phase}/{label}", raw[name], reduce="percentiles")
        return raw | {name: collected.get(name, 0) for name in _TOTALS}

    def _stored_counters(self) -> tuple[int, int, int] | None:
        if not self._managed.enabled:
            return None
        settings, run = self._managed.target()
        with closing(Server(settings)) as server:
            stored = server.client.hmget(RunKeys(settings.prefix, run).current.latest, _CHECKPOINT)
        if not all(stored):
            log.warning("runfold: run %r has no checkpoint yet, so its counters start at 0", run)
            return None
        epoch, env_step, update_step = (int(parse(text.decode())) for text in stored)
        return epoch, env_step, update_step


def _mean_of(value: Any) -> Any:
    return value["mean"] if isinstance(value, Mapping) and is_summary(value) else value


def _total(collections: list[Mapping[str, Any]]) -> dict[str, Any] | None:
    """All of an epoch's collections as one; Tianshou's own report has only the last."""
    if not collections:
        return None
    totals = {name: sum(each[name] for each in collections) for name in _TOTALS}
    raw = {f"{name}_stat": np.concatenate([each[name] for each in collections]) for name in _RAW}
    return totals | raw
