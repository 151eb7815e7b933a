"""A callback for RLlib. Only the driver talks to Redis."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from runfold.config.extras import import_extra
from runfold.producer.integrations.managed import (
    Integration,
    ManagedProducer,
    is_number,
    leaves,
    shielded,
)

_Callback: Any = import_extra("ray.rllib.callbacks.callbacks", package="'ray[rllib]'").RLlibCallback

# Env runners send each episode's values under this key, along with their other metrics.
_EPISODES = "runfold_episodes"
_NOT_METRICS = frozenset({"config", "pid", "timestamp", "training_iteration"})
_OUTSIDE_TUNE = "default"


class RLlibCallback(Integration, _Callback):  # type: ignore[misc]
    """Forwards each training result, with exact percentiles of returns over all env runners.

    RLlib makes one in every process, so give it the class, or a function that returns one.

    Args:
        run: The run's name. Default: `RUNFOLD_RUN`. Under Tune, the trial's id is added to it.
        **options: For the `Producer`.
    """

    def __init__(self, run: str | None = None, **options: Any) -> None:
        super().__init__()
        self._managed = ManagedProducer(
            run, options
        )  # Not checked: an env runner may lack the settings.
        self._iteration: int | None = None

    @shielded
    def on_episode_end(
        self,
        *,
        episode: Any,
        prev_episode_chunks: Sequence[Any] | None = None,
        metrics_logger: Any = None,
        **_: Any,
    ) -> None:
        if metrics_logger is not None and self._managed.enabled:
            chunks = [*(prev_episode_chunks or ()), episode]  # One for each call of `sample`.
            values = {
                "episode_return": float(sum(chunk.get_return() for chunk in chunks)),
                "episode_len": sum(map(len, chunks)),
            }
            for name, value in values.items():
                metrics_logger.log_value((_EPISODES, name), value, reduce="item_series")

    @shielded
    def on_train_result(self, *, algorithm: Any, result: dict[str, Any], **_: Any) -> None:
        if not self._managed.enabled:
            return
        iteration, last = int(result["training_iteration"]), self._iteration
        trial = getattr(algorithm, "trial_id", _OUTSIDE_TUNE)
        trial = None if trial == _OUTSIDE_TUNE else trial
        goes_on = last is not None and iteration > last and trial == self._managed.trial
        if not (goes_on and self._managed.is_training):  # The first result, or one after a restore.
            resume_from = iteration - 1 if iteration > 1 else None
            self._managed.open_training(resume_from, config=result.get("config"), trial=trial)
        self._iteration = iteration
        metrics = {name: value for name, value in result.items() if name not in _NOT_METRICS}
        for key, value in leaves(metrics):
            with self._managed.shield(f"logging {key!r}"):
                self._log(key, value)
        self._managed.flush(iteration)
        _remove_episodes(result)

    def _log(self, key: str, value: Any) -> None:
        if f"{_EPISODES}/" in key:
            # RLlib gives a series of one as its element, and an empty one as [] or NaN.
            if isinstance(value, list) or not math.isnan(value):
                name = key.replace(f"{_EPISODES}/", "")
                self._managed.producer.log_values(name, np.ravel(value), reduce="percentiles")
        elif (
            isinstance(value, list) or getattr(value, "ndim", None) == 1
        ):  # Tune's loggers show a histogram.
            if all(map(_is_metric, value)):
                self._managed.producer.log_values(key, value)
        elif _is_metric(value) and not math.isnan(value):
            is_total = key.endswith(("_lifetime", "_total", "_total_s")) or "_lifetime/" in key
            self._managed.producer.log_value(key, value, reduce="item" if is_total else "mean")


def _is_metric(value: Any) -> bool:
    return is_number(value) and not isinstance(value, bool | np.bool_)


def _remove_episodes(result: Mapping[str, Any]) -> None:
    """Keeps the raw values out of Tune's own logs."""
    for part in (result.get("env_runners"), result.get("evaluation", {}).get("env_runners")):
        if part:
            part.pop(_EPISODES, None)
