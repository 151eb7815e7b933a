"""A callback for Keras 3.

A batch's logs are running means over the epoch, which Keras has already added up over the ranks. So
each rank's own values for a span of steps come from the totals and counts behind those means.

It has no hook at a batch's end, for which Keras would wait for the device at every step.
"""

import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from runfold.config.extras import import_extra
from runfold.producer.integrations.managed import (
    Integration,
    ManagedProducer,
    leaves,
    place_in,
    shielded,
)
from runfold.producer.process.identity import whole_number

_keras = import_extra("keras")
_Callback: Any = _keras.callbacks.Callback

_Sums = dict[str, tuple[float, float]]  # By metric, its total and its count.

_NO_STEP = (
    "fit begins at epoch {}, but neither the optimiser nor the data says at which step, so this "
    "training takes the run's place from step 0. Pass steps_per_epoch, or restore the optimiser"
)


class KerasCallback(Integration, _Callback):  # type: ignore[misc]
    """Logs every rank's means, and each epoch's logs. The iteration counts training batches.

    Args:
        run: The run's name. Default: `RUNFOLD_RUN`.
        every_n_steps: Batches between flushes, besides one at the end of each epoch.
        **options: For the `Producer`.
    """

    def __init__(self, run: str | None = None, *, every_n_steps: int = 50, **options: Any) -> None:
        _Callback.__init__(self)
        self._managed = ManagedProducer(run, options).checked()
        self._every = whole_number(every_n_steps, "every_n_steps", 1)
        self._trained: weakref.ref[Any] | None = None  # The model of the last `fit`.
        self._step = self._flushed_step = self._epoch_step = 0
        self._epoch_steps: int | None = None
        self._sums: _Sums | None = None  # As last read. None once they may have been reset.
        self._has_unread = False  # A batch has begun since.
        self._is_new_call = self._is_new_fit = False
        self._rename: Callable[[str], str] | None = None  # During an `evaluate` of its own.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_trained": None, "_rename": None}

    def set_params(self, params: Any) -> None:
        """Each `fit` or `evaluate` comes here, but the validation within a `fit` doesn't."""
        self.params, self._is_new_call = params, True

    @shielded
    def on_train_begin(self, logs: Any = None) -> None:
        # It opens with the first epoch, when `BackupAndRestore` has had its turn.
        self._managed.close()  # No hook tells of a `fit` that raised.
        self._managed.patches.undo()
        self._is_new_call, self._is_new_fit = False, self._managed.enabled
        self._epoch_steps = self.params.get("steps")

    @shielded
    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._is_new_fit:
            self._is_new_fit = False
            self._open(epoch)
        self._epoch_step = self._step

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if not self._managed.is_training:
            return
        with self._managed.shield("logging a batch"):
            self._step = self._epoch_step + batch
            if self._step // self._every > self._flushed_step // self._every:
                self._flush()
            if self._sums is None:
                self._sums = _sums_of(self.model)
            self._has_unread = True
            done = batch + self._model.steps_per_execution
            self._step = self._epoch_step + min(done, self._epoch_steps or done)

    @shielded
    def on_epoch_end(self, epoch: int, logs: Mapping[str, Any] | None = None) -> None:
        if self._managed.is_training:
            for key, value in leaves(logs or {}):
                self._managed.log_reported(key, value)
            self._managed.log("epoch", epoch, reduce="max")
            self._flush()

    @shielded
    def on_train_end(self, logs: Any = None) -> None:
        self._managed.close()
        self._managed.patches.undo()

    @shielded
    def on_test_begin(self, logs: Any = None) -> None:
        is_own_call, self._is_new_call = self._is_new_call, False
        if not (is_own_call and self._managed.enabled):
            return
        if not self._managed.is_training:
            self._managed.open_evaluation(f"evaluation-{_place().get('worker', 0)}")
            if not self._has_trained(self.model):
                self._step, self._trained = _batches_done(self.model), None
        self._rename = self._managed.renamer(self._step)

    @shielded
    def on_test_end(self, logs: Mapping[str, Any] | None = None) -> None:
        rename, self._rename = self._rename, None
        if rename:
            for key, value in leaves(logs or {}, "test"):
                self._managed.log_reported(rename(key), value)
            self._managed.flush(self._step)
            if not self._managed.is_training:
                self._managed.close()

    def _open(self, epoch: int) -> None:
        model = self.model
        # A new `compile` forgets the steps, and then only `initial_epoch` says that it goes on.
        by_epoch = epoch * (self._epoch_steps or 0)
        if epoch and not self._epoch_steps and self._has_trained(model):
            by_epoch = 0 if _batches_done(model) else self._step
        self._step = self._flushed_step = max(_batches_done(model), by_epoch)
        if epoch and not self._step:
            self._managed.warn("step", _NO_STEP.format(epoch))
        self._trained, self._sums, self._has_unread = weakref.ref(model), None, False
        config = {"model": model.name, "epochs": self.params.get("epochs")}
        with self._managed.shield("reading the optimiser's settings"):
            config["optimizer"] = model.optimizer and model.optimizer.get_config()
        self._managed.open_training(
            self._step or None, config=config, finish=self._flush_rest, **_place()
        )
        self._managed.patches.wrap(model, "reset_metrics", self._around_reset)

    def _has_trained(self, model: Any) -> bool:
        return self._trained is not None and self._trained() is model

    def _around_reset(self, reset_metrics: Callable[[], None]) -> None:
        """Any evaluation resets the training's metrics, also one that another callback makes."""
        with self._managed.shield("reading the metrics"):
            self._log_means()
        self._sums = None
        reset_metrics()

    def _log_means(self) -> None:
        """Of the batches since the last time."""
        has_unread, self._has_unread = self._has_unread, False
        model = self._trained() if self._trained else None
        if not has_unread or model is None:
            return
        before, self._sums = self._sums or {}, _sums_of(model)
        for name, (total, count) in self._sums.items():
            old_total, old_count = before.get(name, (0.0, 0.0))
            if (weight := count - old_count) > 0:
                self._managed.log(f"train/{name}", (total - old_total) / weight, weight=weight)
                if name == "loss":
                    options: Any = {"reduce": "lifetime_sum", "with_throughput": True}
                    self._managed.log("train/samples", weight, **options)
        if (rate := getattr(model.optimizer, "learning_rate", None)) is not None:
            self._managed.log("train/learning_rate", _number(rate))

    def _flush_rest(self) -> None:
        if self._step > self._flushed_step:
            self._flush()

    def _flush(self) -> None:
        self._flushed_step = self._step
        with self._managed.shield("reading the metrics"):
            self._log_means()
        self._managed.flush(self._step)


def _place() -> dict[str, Any]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return place_in(distributed.get_rank(), distributed.get_world_size())
    return {}


def _number(value: Any) -> float:
    return float(_keras.ops.convert_to_numpy(value))


def _batches_done(model: Any) -> int:
    optimizer = getattr(model, "optimizer", None)
    if optimizer is None:
        return 0
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)  # Under mixed precision.
    return int(_number(optimizer.iterations)) * (optimizer.gradient_accumulation_steps or 1)


def _sums_of(model: Any) -> _Sums:
    """Of the metrics that are plain means. An AUC, say, has no value for part of an epoch."""
    # JAX keeps the variables apart from the model while it trains.
    if hasattr(model, "jax_state_sync"):
        model.jax_state_sync()
    return {
        name: (_number(metric.total), _number(metric.count))
        for name, metric in _named_metrics(model)
        if type(metric).result is _keras.metrics.Mean.result
    }


def _named_metrics(model: Any) -> Iterator[tuple[str, Any]]:
    """By their names in the logs. Those given to `compile` are in one, which names them."""
    for metric in model.metrics:
        if metric is not model._compile_metrics:
            yield metric.name, metric
        elif metric.built:
            yield from zip(metric.result(), metric.metrics, strict=True)
