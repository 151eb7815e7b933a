"""A callback for Lightning's Trainer.

It sees every step, where a Logger gets a sample of them, and only after a device sync.
What the hooks don't tell, it learns by listening to a few of the Trainer's methods.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial, wraps
from typing import Any

from runfold.config.extras import import_extra
from runfold.producer.integrations.lightning_logger import PACKAGE, LightningLogger
from runfold.producer.integrations.lightning_logs import Logged, SelfLogs
from runfold.producer.integrations.managed import Integration, ManagedProducer, place_in, shielded
from runfold.producer.process.identity import whole_number

_Callback: Any = import_extra(PACKAGE, package="lightning").Callback
_batch_size = import_extra(f"{PACKAGE}.utilities.data").extract_batch_size
_torch = import_extra("torch", package="lightning")

_LOSS, _SAMPLES = "train/loss", "train/samples"
_WAIT, _FORWARD, _STEP = "time/data_wait", "time/forward", "time/step"


def _attached(hook: Callable[..., None]) -> Callable[..., None]:
    """For a method that needs the `_Stage`, and has nothing to do without one."""

    @shielded
    @wraps(hook)
    def call(self: "LightningCallback", *args: Any, **kwargs: Any) -> None:
        if self._stage:
            hook(self, self._stage, *args, **kwargs)

    return call


class LightningCallback(Integration, _Callback):  # type: ignore[misc]
    """Logs every rank's loss, times and `self.log` values. The iteration is `global_step`.

    Args:
        run: The run's name. Default: `RUNFOLD_RUN`.
        every_n_steps: Optimiser steps between flushes. Default: the Trainer's `log_every_n_steps`.
        weight: What a batch weighs, such as its tokens, given the batch. Default: its size.
        **options: For the `Producer`.
    """

    _stage: "_Stage | None" = None

    def __init__(
        self,
        run: str | None = None,
        *,
        every_n_steps: int | None = None,
        weight: Callable[[Any], Any] | None = None,
        **options: Any,
    ) -> None:
        self._managed = ManagedProducer(run, options).checked()
        self._every = (
            None if every_n_steps is None else whole_number(every_n_steps, "every_n_steps", 1)
        )
        self._weigh = weight or _batch_size
        self._flushed_step = 0
        self._loaded_step: int | None = None
        self._has_unflushed = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy is attached to no Trainer."""
        return vars(self) | {"_stage": None}

    @shielded
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._managed.patches.undo()
        self._stage = None
        if trainer.fast_dev_run or not self._managed.enabled:  # Lightning's loggers are off too.
            return
        self._stage = _Stage(trainer)
        for logger in trainer.loggers:
            if isinstance(logger, LightningLogger):
                self._stage.config |= logger._give_way_to(self._managed)

        def listen(owner: Any, name: str, listener: Callable[..., None]) -> None:
            @_torch.compiler.disable  # type: ignore[untyped-decorator]
            def guarded(*args: Any, **kwargs: Any) -> None:
                # The Tuner takes all callbacks away for its trial steps.
                if self in trainer.callbacks and not trainer.sanity_checking:
                    with self._managed.shield(f"following {name}"):
                        listener(*args, **kwargs)

            self._managed.patches.after(owner, name, guarded)

        training = trainer.fit_loop.epoch_loop
        listen(training._results, "log", partial(self._stage.training.note, training._results))
        for loop in (training.val_loop, trainer.validate_loop, trainer.test_loop):
            listen(loop._results, "log", partial(self._stage.evaluation.note, loop._results))
        # No hook comes after the module's own at the end of a batch or an epoch, but these do.
        connector = trainer._logger_connector
        listen(connector, "update_train_step_metrics", self._end_batch)
        listen(connector, "update_eval_step_metrics", self._end_evaluated_batch)
        listen(connector, "update_train_epoch_metrics", self._end_epoch)
        if trainer.loggers and trainer.is_global_zero:
            listen(trainer.loggers[0], "log_metrics", self._log_what_the_logger_got)

    @_attached
    def on_train_start(self, stage: "_Stage", trainer: Any, pl_module: Any) -> None:
        # The first hook at which the ranks are launched and a checkpoint's step is restored.
        self._flushed_step, self._has_unflushed = trainer.global_step, False
        self._managed.open_training(
            trainer.global_step or None,
            config=stage.config | _logged_hyperparameters(pl_module, trainer.datamodule),
            **place_in(trainer.global_rank, trainer.world_size),
        )

    @_attached
    def on_train_epoch_start(self, stage: "_Stage", trainer: Any, pl_module: Any) -> None:
        if trainer.global_step == 0 and (
            early := stage.training.take_epoch(trainer.logged_metrics)
        ):
            self._log_all(early)
            self._flush(0)
        self._managed.start(_WAIT)

    @shielded
    def on_train_batch_start(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        self._managed.stop(_WAIT)
        self._managed.start(_STEP, pl_module.device)
        self._managed.start(_FORWARD, pl_module.device)

    @shielded
    def on_before_backward(self, *_: Any) -> None:
        self._managed.stop(_FORWARD)

    @_attached
    def on_train_batch_end(
        self, stage: "_Stage", trainer: Any, pl_module: Any, outputs: Any, batch: Any, *_: Any
    ) -> None:
        self._managed.stop(_STEP)
        self._has_unflushed = True
        stage.batch_weight = weight = self._weight_of(batch, stage.training)
        self._managed.log(_SAMPLES, weight, reduce="lifetime_sum", with_throughput=True)
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if loss is not None:  # Lightning has divided it by the accumulation count.
            scale = trainer.accumulate_grad_batches
            self._managed.log(_LOSS, loss if scale == 1 else loss * scale, weight=weight)

    @_attached
    def on_validation_start(self, stage: "_Stage", trainer: Any, pl_module: Any) -> None:
        if trainer.sanity_checking:
            return
        stage.evaluated_step = trainer.global_step
        if trainer.state.fn != "fit":
            self._managed.open_evaluation(f"evaluation-{trainer.global_rank}")
            if self._loaded_step is not None:
                stage.evaluated_step = self._loaded_step
        stage.rename = self._managed.renamer(stage.evaluated_step)

    @_attached
    def on_validation_batch_end(
        self, stage: "_Stage", trainer: Any, pl_module: Any, outputs: Any, batch: Any, *_: Any
    ) -> None:
        stage.batch_weight = self._weight_of(batch, stage.evaluation)

    @_attached
    def on_validation_end(self, stage: "_Stage", trainer: Any, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            self._log_all(stage.evaluation.take_epoch(stage.values), stage.rename)
            self._flush(stage.evaluated_step)
            stage.rename = str
            if self._managed.is_training:
                self._managed.start(_WAIT)

    on_test_start = on_validation_start
    on_test_batch_end = on_validation_batch_end
    on_test_end = on_validation_end

    @shielded
    def on_save_checkpoint(self, trainer: Any, *_: Any) -> None:
        self._managed.cancel(_WAIT)  # The time to write it is no wait for data.
        if self._has_unflushed:  # So that a resume from it archives none of the steps before it.
            self._flush(trainer.global_step)

    @shielded
    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        # Only `fit` restores the Trainer's step. A second checkpoint is the Tuner's.
        if self._loaded_step is None:
            self._loaded_step = checkpoint.get("global_step")

    @shielded
    def teardown(self, trainer: Any, *_: Any, **__: Any) -> None:
        if self._has_unflushed:
            self._flush(trainer.global_step)
        self._stage = self._loaded_step = None
        self._managed.patches.undo()
        self._managed.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._managed.note_failure(exception)
        self.teardown(trainer, pl_module, exception)

    @_attached
    def _end_batch(self, stage: "_Stage") -> None:
        self._log_all(stage.training.take_batch(stage.values, stage.batch_weight))
        step, every = stage.trainer.global_step, self._every or stage.trainer.log_every_n_steps or 1
        # A checkpoint may have flushed this step, before the last of its values came.
        is_due = step // every > self._flushed_step // every or not self._has_unflushed
        if is_due:
            self._flush(step)
        self._managed.start(_WAIT)

    @_attached
    def _end_evaluated_batch(self, stage: "_Stage", *_: Any) -> None:
        self._log_all(stage.evaluation.take_batch(stage.values, stage.batch_weight), stage.rename)

    @_attached
    def _end_epoch(self, stage: "_Stage") -> None:
        step = stage.trainer.global_step
        if logged := stage.training.take_epoch(stage.values):
            self._log_all(logged, self._managed.renamer(step))
        if logged or self._has_unflushed:
            self._flush(step)

    @_attached
    def _log_what_the_logger_got(
        self, stage: "_Stage", metrics: Mapping[str, Any], *_: Any, **__: Any
    ) -> None:
        """For `LearningRateMonitor`, and all else that writes to loggers without `self.log`."""
        for name, value in metrics.items():
            if name in stage.training.names or name in stage.evaluation.names:
                continue
            if name != "epoch":
                self._managed.log_reported(stage.rename(_key_for(name)), value)
            elif self._managed.is_training:
                self._managed.log(name, value, reduce="max")

    def _log_all(self, values: Iterable[Logged], rename: Callable[[str], str] = str) -> None:
        for name, value, options in values:
            self._managed.log(rename(_key_for(name)), value, **options)

    def _flush(self, step: int) -> None:
        self._flushed_step, self._has_unflushed = step, False
        self._managed.flush(step)

    def _weight_of(self, batch: Any, logs: SelfLogs) -> Any:
        if self._weigh is _batch_size and logs.batch_size is not None:
            return logs.batch_size
        with self._managed.shield("weighing a batch, which therefore counts as 1,"):
            return self._weigh(batch)
        return 1


class _Stage:
    """What the callback knows during one call of `fit`, `validate` or `test`."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.config: dict[str, Any] = {}  # What a `LightningLogger` was given beforehand.
        self.training, self.evaluation = SelfLogs(), SelfLogs()
        self.batch_weight: Any = 1
        self.evaluated_step = 0
        self.rename: Callable[[str], str] = str  # Within an evaluation, to keys that are free.

    @property
    def values(self) -> Mapping[str, Any]:
        """Each name's last value. The public `logged_metrics` would compute epochs early."""
        values: Mapping[str, Any] = self.trainer._logger_connector._logged_metrics
        return values


def _key_for(name: str) -> str:
    return f"logged/{name}" if name in (_LOSS, _SAMPLES, _WAIT, _FORWARD, _STEP) else name


def _logged_hyperparameters(*owners: Any) -> dict[str, Any]:
    """Those that Lightning gives to its loggers."""
    shown = [each.hparams_initial for each in owners if each is not None and each._log_hyperparams]
    return {name: own[name] for own in shown for name in own if name != "_class_path"}
