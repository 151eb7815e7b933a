"""A callback for Lightning's Trainer.

It is not a Logger, because a Logger gets a sample of the steps, and only after a device sync.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from runfold.config.extras import import_extra
from runfold.producer.integrations.managed import Integration, ManagedProducer, place_in, shielded
from runfold.producer.process.identity import whole_number

# Lightning is published under two names, and a Trainer refuses the other one's callbacks.
_IS_STANDALONE = "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules
_PACKAGE = "pytorch_lightning" if _IS_STANDALONE else "lightning.pytorch"
_Callback: Any = import_extra(_PACKAGE, package="lightning").Callback
_batch_size = import_extra(f"{_PACKAGE}.utilities.data").extract_batch_size

_LOSS, _SAMPLES = "train/loss", "train/samples"
_WAIT, _FORWARD, _STEP = "time/data_wait", "time/forward", "time/step"
_LOADER_MARK = "/dataloader_idx_"


class LightningCallback(Integration, _Callback):  # type: ignore[misc]
    """Logs every rank's loss, times and `self.log` values. The iteration is `global_step`.

    Args:
        run: The run's name. Default: `RUNFOLD_RUN`.
        every_n_steps: Optimiser steps between flushes. Default: the Trainer's `log_every_n_steps`.
        weight: What a batch weighs, such as its tokens, given the batch. Default: its size.
        **options: For the `Producer`.
    """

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
        self._is_fitting = self._has_unflushed = False
        self._seen: dict[str, Any] = {}  # The tensor that each `self.log` name last had.
        self._epoch_weight: Any = None  # Until the epoch's first batch.
        self._loader_weights: dict[int, Any] = defaultdict(int)

    @shielded
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        # The first hook at which the ranks are launched and a checkpoint's step is restored.
        self._flushed_step, self._epoch_weight = trainer.global_step, None
        self._seen, self._is_fitting = dict(trainer.logged_metrics), True  # The sanity check's.
        goes_on = trainer.ckpt_path or trainer.global_step  # The latter in a second `fit`.
        self._managed.open(
            **place_in(trainer.global_rank, trainer.world_size),
            resume_from=trainer.global_step if goes_on else None,
            config=pl_module.hparams,
        )

    @shielded
    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._end_epoch(trainer)  # No hook comes after the module's own `on_train_epoch_end`.
        self._managed.start(_WAIT)

    @shielded
    def on_train_batch_start(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        self._managed.stop(_WAIT)
        self._managed.start(_STEP, pl_module.device)
        self._managed.start(_FORWARD, pl_module.device)

    @shielded
    def on_before_backward(self, *_: Any) -> None:
        self._managed.stop(_FORWARD)

    @shielded
    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._managed.stop(_STEP)
        self._has_unflushed = True
        weight = self._weight_of(batch)
        self._epoch_weight = weight if self._epoch_weight is None else self._epoch_weight + weight
        with self._managed.shield("logging the loss"):
            self.metrics.log_value(_SAMPLES, weight, reduce="lifetime_sum", with_throughput=True)
            loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
            if loss is not None:  # Lightning has divided it by the accumulation count.
                scale = trainer.accumulate_grad_batches
                self.metrics.log_value(_LOSS, loss if scale == 1 else loss * scale, weight=weight)
        self._forward(trainer, lambda name: weight)
        every = self._every or max(trainer.log_every_n_steps, 1)
        if trainer.global_step // every > self._flushed_step // every:
            self._flush(trainer.global_step)
        self._managed.start(_WAIT)

    @shielded
    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._loader_weights.clear()
        if not (self._is_fitting or trainer.sanity_checking):
            # `validate` or `test` on its own adds to an iteration, and must not start an attempt.
            self._managed.open(guest=True, worker=f"evaluation-{trainer.global_rank}")

    @shielded
    def on_validation_batch_end(
        self,
        trainer: Any,
        pl_module: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if not trainer.sanity_checking:
            weight = self._weight_of(batch)
            self._loader_weights[dataloader_idx] = self._loader_weights[dataloader_idx] + weight
            self._forward(trainer, lambda name: weight)

    @shielded
    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.sanity_checking:
            return
        self._forward(trainer, self._evaluated_weight)
        if self._is_fitting:
            self._flush(trainer.global_step)
            self._managed.start(_WAIT)
        else:
            self._flush(trainer.global_step if self._loaded_step is None else self._loaded_step)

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
        self._loaded_step = checkpoint.get("global_step")  # Only `fit` restores the Trainer's.

    @shielded
    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._end_epoch(trainer)

    @shielded
    def teardown(self, trainer: Any, *_: Any, **__: Any) -> None:
        if self._has_unflushed:
            self._flush(trainer.global_step)
        self._is_fitting, self._loaded_step, self._seen = False, None, {}
        self._managed.close()

    on_exception = teardown

    def _end_epoch(self, trainer: Any) -> None:
        weight, self._epoch_weight = self._epoch_weight, None
        if self._forward(trainer, lambda name: 1 if weight is None else weight):
            self._flush(trainer.global_step)

    def _flush(self, step: int) -> None:
        self._flushed_step, self._has_unflushed = step, False
        self.metrics.flush(step)

    def _weight_of(self, batch: Any) -> Any:
        with self._managed.shield("weighing a batch, which therefore counts as 1,"):
            return self._weigh(batch)
        return 1

    def _evaluated_weight(self, name: str) -> Any:
        _, mark, loader = name.rpartition(_LOADER_MARK)
        weights = self._loader_weights
        return weights[int(loader)] if mark else sum(weights.values())

    def _forward(self, trainer: Any, weight_of: Callable[[str], Any]) -> bool:
        """Logs the `self.log` values that are new, and says whether there were any."""
        # Lightning keeps old values among the new ones, which alone have storage of their own.
        fresh = {
            name: value
            for name, value in trainer.logged_metrics.items()
            if name not in self._seen or self._seen[name].data_ptr() != value.data_ptr()
        }
        self._seen.update(fresh)
        for name, value in fresh.items():
            if name != _LOSS:
                with self._managed.shield(f"logging {name!r}"):
                    self.metrics.log_value(name, value, weight=weight_of(name))
        return bool(fresh)
