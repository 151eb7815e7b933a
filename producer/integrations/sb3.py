"""A callback for Stable-Baselines3.

It is not a KVWriter, which gets averages, `train/*` one dump late, and at uneven steps.
"""

import weakref
from numbers import Real
from typing import Any, NamedTuple

from runfold.config.extras import import_extra
from runfold.producer.integrations.managed import Integration, ManagedProducer, shielded
from runfold.producer.process.identity import whole_number
from runfold.producer.worker import CLOSE_TIMEOUT_S

_BaseCallback: Any = import_extra(
    "stable_baselines3.common.callbacks", package="stable-baselines3"
).BaseCallback

_COLLECT, _UPDATE = "time/collect", "time/update"


class _Paused(NamedTuple):
    """Where a call of `learn` stopped, with its Producer still open."""

    managed: ManagedProducer
    model: "weakref.ref[Any]"
    timesteps: int


# Scripts call `learn` in a loop. To go on within an iteration, the Producer has to stay open.
_PAUSED: dict[tuple[str, object], _Paused] = {}


class SB3Callback(Integration, _BaseCallback):  # type: ignore[misc]
    """Logs every episode and update. Iteration N ends at timestep N × `every_n_steps`.

    Args:
        run: The run's name. Default: `RUNFOLD_RUN`.
        every_n_steps: Timesteps in an iteration, over all of the model's environments.
        **options: For the `Producer`.
    """

    def __init__(
        self, run: str | None = None, *, every_n_steps: int = 2048, **options: Any
    ) -> None:
        super().__init__()
        self._managed = ManagedProducer(run, options).checked()
        self._every = whole_number(every_n_steps, "every_n_steps", 1)
        self._counted = 0  # The timestep up to which steps have been logged.
        self._stepped = 0  # The timestep of the last step seen.
        self._updates = 0

    @shielded
    def _on_training_start(self) -> None:
        self._counted = self._stepped = steps = self.model.num_timesteps
        self._updates = self.model._n_updates
        if not self._managed.enabled:
            return
        if paused := _PAUSED.pop(self._name(), None):
            if paused.model() is self.model and paused.timesteps == steps:
                self._managed.producer = paused.managed.producer
                return
            paused.managed.close()
        self._managed.open(resume_from=steps // self._every if steps else None)

    @shielded
    def _on_rollout_start(self) -> None:
        self._end_update()
        self._managed.start(_COLLECT)

    def _on_step(self) -> bool:
        self._log_step()
        return True

    @shielded
    def _on_rollout_end(self) -> None:
        self._managed.stop(_COLLECT)
        self._managed.start(_UPDATE)

    @shielded
    def _on_training_end(self) -> None:
        self._end_update()
        self._flush()
        if self._managed.enabled:
            _PAUSED[self._name()] = _Paused(self._managed, weakref.ref(self.model), self._stepped)
        self.metrics.drain(CLOSE_TIMEOUT_S)

    @shielded
    def _log_step(self) -> None:
        # An iteration is flushed only at the next one's first step, so its last update is in it.
        if self._iteration(self.num_timesteps) > self._iteration(self._stepped):
            self._flush()
        self._stepped = self.num_timesteps
        for info in self.locals["infos"]:
            if episode := info.get("episode"):
                self.metrics.log_value("episode/return", episode["r"], reduce="percentiles")
                self.metrics.log_value("episode/length", episode["l"], reduce="percentiles")
                if (success := info.get("is_success")) is not None:
                    self.metrics.log_value("episode/success", success, reduce="pooled_mean")

    def _end_update(self) -> None:
        # Before `learning_starts` no update follows a rollout, and old values stay until a dump.
        updates, self._updates = self._updates, self.model._n_updates
        if updates == self._updates:
            self._managed.cancel(_UPDATE)
            return
        self._managed.stop(_UPDATE)
        for key, value in self.model.logger.name_to_value.items():
            if key.startswith("train/") and isinstance(value, Real):
                reduce = "max" if key == "train/n_updates" else "mean"
                self.metrics.log_value(key, value, reduce=reduce)

    def _flush(self) -> None:
        if steps := self._stepped - self._counted:
            self._counted = self._stepped
            self.metrics.log_value("steps", steps, reduce="sum", with_throughput=True)
            self.metrics.log_value("timesteps", self._stepped, reduce="max")
            self.metrics.flush(self._iteration(self._stepped))

    def _iteration(self, timestep: int) -> int:
        return -(-timestep // self._every)

    def _name(self) -> tuple[str, object]:
        return self._managed.target()[1], self._managed.options.get("worker")
