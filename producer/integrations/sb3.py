"""A callback for Stable-Baselines3.

It is not a KVWriter, which gets averages, `train/*` one dump late, and at uneven steps. It reads
episodes and updates as they happen, and takes all else from the logger's dumps.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from runfold.config.extras import import_extra
from runfold.producer.integrations.managed import Integration, ManagedProducer, is_number, shielded
from runfold.producer.process.identity import whole_number
from runfold.producer.worker import CLOSE_TIMEOUT_S

_BaseCallback: Any = import_extra(
    "stable_baselines3.common.callbacks", package="stable-baselines3"
).BaseCallback

_COLLECT, _UPDATE = "time/collect", "time/update"
_COUNTERS = frozenset(
    {
        "time/episodes",
        "time/iterations",
        "time/time_elapsed",
        "time/total_timesteps",
        "train/n_updates",
    }
)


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
        self._managed.finish()  # The last `learn` may have raised.
        self._managed.patches.undo()
        self._counted = self._stepped = steps = self.model.num_timesteps
        self._taken = self._latest_update()  # Logged already, and yet to be dumped.
        self._has_recorded = False  # Since the last flush. A dump may come before the first step.
        self._updates = self.model._n_updates
        if not self._managed.enabled:
            return
        paused = _PAUSED.pop(self._name(), None)
        is_same = paused and paused.model() is self.model and paused.timesteps == steps
        if paused and is_same and paused.managed.is_training:
            self._managed.go_on_from(paused.managed, self._flush)
        else:
            self._managed.open_training(steps // self._every if steps else None, finish=self._flush)
        self._managed.patches.wrap(self.logger, "dump", self._around_dump)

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
        self._managed.finish()
        self._managed.patches.undo()
        if self._managed.enabled:
            _PAUSED[self._name()] = _Paused(self._managed, weakref.ref(self.model), self._stepped)
        self._managed.producer.drain(CLOSE_TIMEOUT_S)

    def _around_dump(self, dump: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with self._managed.shield("logging what the model's logger shows"):
            self._catch_up()  # A callback that comes before this one may dump at a new step.
            for key, value in self.logger.name_to_value.items():
                if key not in self._taken or self._taken[key] is not value:
                    self._log_recorded(key, value)
            self._taken = {}
        dump(*args, **kwargs)

    def _log_recorded(self, key: str, value: Any) -> None:
        self._has_recorded = True
        self._managed.log_reported(key, value, "max" if key in _COUNTERS else "mean")

    def _catch_up(self) -> None:
        # An iteration is flushed only at the next one's first step, so its last update is in it.
        if self._iteration(self.model.num_timesteps) > self._iteration(self._stepped):
            self._flush()
        self._stepped = self.model.num_timesteps

    @shielded
    def _log_step(self) -> None:
        self._catch_up()
        log = self._managed.producer.log_value
        for info in self.locals["infos"]:
            if episode := info.get("episode"):
                log("episode/return", episode["r"], reduce="percentiles")
                log("episode/length", episode["l"], reduce="percentiles")
                if (success := info.get("is_success")) is not None:
                    log("episode/success", success, reduce="pooled_mean")

    def _end_update(self) -> None:
        # Before `learning_starts` no update follows a rollout, and old values stay until a dump.
        updates, self._updates = self._updates, self.model._n_updates
        if updates == self._updates:
            self._managed.cancel(_UPDATE)
            return
        self._managed.stop(_UPDATE)
        self._taken = self._latest_update()
        for key, value in self._taken.items():
            self._log_recorded(key, value)

    def _latest_update(self) -> dict[str, Any]:
        recorded = self.logger.name_to_value.items()
        return {
            key: value for key, value in recorded if key.startswith("train/") and is_number(value)
        }

    def _flush(self) -> None:
        if steps := self._stepped - self._counted:
            self._counted = self._stepped
            self._managed.producer.log_value("steps", steps, reduce="sum", with_throughput=True)
            self._managed.producer.log_value("timesteps", self._stepped, reduce="max")
        if steps or self._has_recorded:
            self._has_recorded = False
            self._managed.flush(self._iteration(self._stepped))

    def _iteration(self, timestep: int) -> int:
        return -(-timestep // self._every)

    def _name(self) -> tuple[str, object]:
        return self._managed.target()[1], self._managed.options.get("worker")
