"""A Logger for Lightning's Trainer and for Fabric.

Lightning calls a Logger on every rank; it is the usual loggers that ignore all but rank 0.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from runfold.config.extras import import_extra
from runfold.producer.integrations.managed import (
    Integration,
    ManagedProducer,
    calling,
    leaves,
    place_in,
    shielded,
)
from runfold.producer.process.identity import whole_number
from runfold.producer.producer import Producer
from runfold.producer.recording.configs import plain_config

# Lightning is published under two names, and a Trainer refuses the other one's callbacks.
_IS_STANDALONE = "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules
PACKAGE = "pytorch_lightning" if _IS_STANDALONE else "lightning.pytorch"
_lightning = import_extra(PACKAGE, package="lightning")
_Logger: Any = import_extra(f"{PACKAGE}.loggers").Logger


class _Call:
    """What the logger knows during one call of `fit`, `validate`, `test` or `predict`."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.callback: ManagedProducer | None = (
            None  # That logs this run, and hears all that we do.
        )
        self.first_step: int | None = None  # Known once a checkpoint is restored.
        self.early: list[tuple[Mapping[str, Any], int | None]] = []  # Logged before that.
        self.is_open = False
        self.rename: Callable[[str], str] = str  # In an evaluation, to keys that are free.


class LightningLogger(Integration, _Logger):  # type: ignore[misc]
    """Logs what Lightning's loggers get, from every rank. The iteration is their step.

    Args:
        run: The run's name. Default: `RUNFOLD_RUN`.
        **options: For the `Producer`.
    """

    def __init__(self, run: str | None = None, **options: Any) -> None:
        self._managed = ManagedProducer(run, options).checked()
        self._config: dict[str, Any] = {}
        self._call: _Call | None = None
        self._root: str | None = None  # The folder of the last Trainer, once there has been one.
        self._last_step: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy is attached to no Trainer."""
        return vars(self) | {"_call": None}

    # A Trainer keeps its checkpoints in SAVE_DIR/NAME/VERSION.

    @property
    def save_dir(self) -> str | None:
        return self._root

    @property
    def name(self) -> str:
        return "runfold"

    @property
    def version(self) -> str:
        return self._managed.target()[1] if self._managed.enabled else ""

    @property
    def metrics(self) -> Producer:
        """The Producer, for values of your own. They go to the next step that is logged."""
        if self._call and self._call.callback:
            return self._call.callback.for_user()
        with self._managed.shield("opening the logger"):
            self._open()
        return self._managed.for_user()

    @property
    def experiment(self) -> Producer:
        """As `metrics`. A Trainer asks for it before all else, which is how the logger meets it."""
        if self._call is None and (trainer := calling(_lightning.Trainer)):
            with self._managed.shield("meeting the Trainer"):
                self._meet(trainer)
        is_early = self._call and self._call.first_step is None and not self._call.callback
        return self._managed.producer if is_early else self.metrics

    @shielded
    def log_hyperparams(self, params: Any, *_: Any, **__: Any) -> None:
        config = self._config | plain_config(params)
        if self._managed.is_training and config.keys() != self._config.keys():
            self._managed.warn("config", "hyperparameters after the first value are not kept")
        self._config = config

    @shielded
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        call, managed = self._call, self._managed
        if call and call.callback:
            return
        if call and call.first_step is None:
            call.early.append((dict(metrics), step))
            return
        self._last_step = step = (
            self._next_step() if step is None else whole_number(step, "step", 0)
        )
        self._open()
        rename = call.rename if call and step == _step_of(call.trainer) else str
        for key, value in leaves(metrics):
            if key != "epoch":
                managed.log_reported(rename(key), value)
            elif managed.is_training:
                managed.log_reported(key, value, reduce="max")
        managed.flush(step)

    @shielded
    def finalize(self, status: str) -> None:
        call, self._call = self._call, None
        for metrics, step in call.early if call else ():  # It never began, so it replaces nothing.
            self.log_metrics(metrics, step)
        if call and call.callback:
            self._last_step = call.trainer.global_step
        if status == "failed" and (error := sys.exception()):
            self._managed.note_failure(error)
        self._managed.patches.undo()
        self._managed.close()

    def _give_way_to(self, callbacks: ManagedProducer) -> dict[str, Any]:
        """Keeps silent in this call if the callback has the same run, and hands it the config."""
        if (
            not (self._call and self._managed.enabled)
            or self._managed.target() != callbacks.target()
        ):
            return {}
        self._call.callback = callbacks
        return self._config

    def _meet(self, trainer: Any) -> None:
        self._managed.close()
        self._call, self._root = _Call(trainer), trainer.default_root_dir
        self._managed.patches.after(trainer._checkpoint_connector, "resume_end", self._begin)

    @shielded
    def _begin(self) -> None:
        call = self._call
        # The Tuner restores a checkpoint of its own, while the loggers are taken away.
        if call is None or call.callback or self not in call.trainer.loggers:
            return
        trainer = call.trainer
        # A checkpoint from within a step has counted it in `global_step`, but not yet for loggers.
        call.first_step = min(trainer.global_step, _step_of(trainer) + 1)
        if trainer.state.fn in ("validate", "test"):  # Now, before any rank can have logged.
            self._open()
            call.rename = self._managed.renamer(_step_of(trainer))
        early, call.early = call.early, []
        for metrics, step in early:
            self.log_metrics(metrics, step)

    def _open(self) -> None:
        call, managed = self._call, self._managed
        if call is None:
            if managed.is_open:
                return
            if self._root is None:  # It is Fabric's, which does not tell of a resume.
                managed.open_training(None, config=self._config, sparse=True, knows_start=False)
            else:  # The user adds to what a Trainer has logged.
                managed.open_evaluation(None)
        elif not (call.is_open or call.callback or call.first_step is None):
            call.is_open, trainer = True, call.trainer
            if trainer.state.fn != "fit":
                managed.open_evaluation(f"evaluation-{trainer.global_rank}")
                return
            managed.open_training(
                call.first_step - 1 if call.first_step else None,
                config=self._config,
                sparse=True,
                **place_in(trainer.global_rank, trainer.world_size),
            )

    def _next_step(self) -> int:
        """For a call that names none."""
        if self._call:
            return _step_of(self._call.trainer)
        if self._last_step is None:
            resumed = self._managed.options.get("resume_from")
            return 0 if resumed is None else int(resumed) + 1
        return self._last_step + (self._root is None)


def _step_of(trainer: Any) -> int:
    """The one that the Trainer gives its loggers."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)
