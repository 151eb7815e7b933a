"""A callback for transformers' Trainer.

A callback is told only a loss that is already averaged, with NaNs filtered out. So each rank's own
loss comes from hooks on the model, and its wait for data from the Trainer's `get_batch_samples`.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from numbers import Real
from typing import Any

from runfold.config.extras import import_extra
from runfold.producer.integrations.managed import Integration, ManagedProducer, place_in, shielded
from runfold.producer.process.identity import whole_number

_transformers = import_extra("transformers", package="'transformers[torch]'")
_torch = import_extra("torch", package="'transformers[torch]'")
_Callback: Any = _transformers.TrainerCallback

_WAIT, _FORWARD, _STEP = "time/data_wait", "time/forward", "time/step"
_NO_LABEL = -100
_NEAR_THE_LOSS = 12  # Nodes of the autograd graph, none of them past one of torch's own losses.


class TransformersCallback(Integration, _Callback):  # type: ignore[misc]
    """Logs every rank's loss, weighted by tokens, and its times. The iteration is `global_step`.

    Args:
        run: The run's name. Default: `RUNFOLD_RUN`.
        every_n_steps: Also flush at this interval, besides whenever the Trainer logs or saves.
        **options: For the `Producer`.
    """

    def __init__(
        self, run: str | None = None, *, every_n_steps: int | None = None, **options: Any
    ) -> None:
        self._managed = ManagedProducer(run, options).checked()
        self._every = (
            None if every_n_steps is None else whole_number(every_n_steps, "every_n_steps", 1)
        )
        self._undo: list[Callable[[], object]] = []
        self._is_training = self._has_unflushed = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy is attached to no model or Trainer, so it can't detach the original's hooks."""
        return vars(self) | {"_undo": [], "_is_training": False}

    @shielded
    def on_train_begin(self, args: Any, state: Any, control: Any, *, model: Any, **_: Any) -> None:
        self._detach()  # No hook tells of a `train` that raised.
        if not self._managed.enabled:
            return
        self._is_training = True
        self._managed.open(
            **place_in(args.process_index, args.world_size),
            resume_from=state.global_step or None,
            config=args.to_dict(),
        )
        probe = _Probe(self._managed, model, args.device)
        self._undo += [
            model.register_forward_pre_hook(probe.before_forward).remove,
            model.register_forward_hook(probe.after_forward, with_kwargs=True).remove,
        ]
        self._time_batches(_calling_trainer())

    @shielded
    def on_step_begin(self, args: Any, *_: Any, **__: Any) -> None:
        self._managed.start(_STEP, args.device)

    @shielded
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._managed.stop(_STEP)
        self._has_unflushed = True
        if self._every and state.global_step % self._every == 0 and not control.should_log:
            self._flush(state)

    @shielded
    def on_log(self, args: Any, state: Any, control: Any, *, logs: Any, **_: Any) -> None:
        is_first = state.is_world_process_zero  # The others have the same values.
        if is_first and not self._is_training:  # `evaluate` on its own must not start an attempt.
            self._managed.open(guest=True, worker="evaluation")
        for name, value in logs.items() if is_first else ():
            if isinstance(value, Real):
                key = name.replace("_", "/", 1) if name.startswith("eval_") else f"trainer/{name}"
                with self._managed.shield(f"logging {key!r}"):
                    self.metrics.log_value(key, value)
        self._flush(state)
        if not self._is_training:
            self._managed.close()

    @shielded
    def on_save(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if self._has_unflushed:  # So that a resume from it archives none of the steps before it.
            self._flush(state)

    @shielded
    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._detach()  # The Trainer has just logged its totals, which flushed the last steps.
        self._managed.close()

    def _flush(self, state: Any) -> None:
        self._has_unflushed = False
        self.metrics.flush(state.global_step)

    def _time_batches(self, trainer: Any) -> None:
        """The gap between steps won't do: it includes a gather, at which all ranks wait alike."""
        managed, get_batch_samples = self._managed, trainer.get_batch_samples

        def timed(batches: Iterator[Any]) -> Iterator[Any]:
            managed.start(_WAIT)
            for batch in batches:
                managed.stop(_WAIT)
                yield batch
                managed.start(_WAIT)

        def get_timed_samples(batches: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
            return get_batch_samples(timed(batches), *args, **kwargs)

        if "get_batch_samples" in vars(trainer):  # A user's own replacement is put back.
            self._undo.append(lambda: setattr(trainer, "get_batch_samples", get_batch_samples))
        else:
            self._undo.append(lambda: delattr(trainer, "get_batch_samples"))
        trainer.get_batch_samples = get_timed_samples

    def _detach(self) -> None:
        self._is_training = False
        while self._undo:
            self._undo.pop()()


class _Probe(Integration):
    """The hooks on the model. They are copied along with it, and a copy's log nothing."""

    def __init__(self, managed: ManagedProducer, model: Any, device: Any) -> None:
        self._managed = managed
        self._device = device
        generates = hasattr(model, "can_generate") and model.can_generate()
        self._is_causal = generates and not model.config.is_encoder_decoder

    @_torch.compiler.disable  # type: ignore[untyped-decorator]
    @shielded
    def before_forward(self, model: Any, args: Any) -> None:
        if model.training:
            self._managed.start(_FORWARD, self._device)

    @_torch.compiler.disable  # type: ignore[untyped-decorator]
    @shielded
    def after_forward(self, model: Any, args: Any, inputs: Mapping[str, Any], output: Any) -> None:
        if not (model.training and _torch.is_grad_enabled()):
            return
        self._managed.stop(_FORWARD)
        loss = output.get("loss") if isinstance(output, Mapping) else output[0]
        if loss is None or loss.ndim:
            raise ValueError("the model's output has no loss, so there is only trainer/loss")
        unit, count = self._count([*args, *inputs.values()], inputs, loss.device)
        own = loss.detach().float()
        total = inputs.get("num_items_in_batch")  # Over all ranks and accumulated batches.
        if total is not None:
            total = _torch.as_tensor(total, device=own.device)
            divided = _was_divided(loss, total, if_hidden=self._is_causal)
            own = _torch.where(divided, own * total / count, own)
        self.metrics.log_value("train/loss", own, weight=count)
        self.metrics.log_value(f"train/{unit}", count, reduce="lifetime_sum", with_throughput=True)

    def _count(self, values: list[Any], inputs: Mapping[str, Any], device: Any) -> tuple[str, Any]:
        """What the loss is a mean over, and how many of them the batch has."""
        labels: Any = inputs.get("shift_labels")
        if labels is None:
            labels = inputs.get("labels")
            if not _torch.is_tensor(labels) or labels.ndim < 2 or labels.is_floating_point():
                return "samples", next(len(v) for v in values if _torch.is_tensor(v) and v.ndim)
            if self._is_causal:
                labels = labels[..., 1:]  # Nothing predicts the first token.
        return "tokens", labels.ne(_NO_LABEL).sum().to(device)


def _was_divided(loss: Any, total: Any, if_hidden: bool) -> Any:
    """Whether a model divided its loss by `total`. Many take it, and yet return their own mean.

    The divisors are in the autograd graph, unless a fused or compiled loss or an offloading hook
    hides them. They are compared on the device, so the answer is a tensor.
    """
    divided = _torch.zeros_like(total, dtype=bool)
    nodes = [loss.grad_fn] if loss.requires_grad else []
    for node in nodes:
        divides = type(node).__name__ == "DivBackward0"
        # Reading a saved tensor would run its unpack hook, and some of those work only once.
        is_offloaded = divides and node._raw_saved_other.unpack_hook is not None
        if is_offloaded or isinstance(node, _torch.autograd.function.BackwardCFunction):
            divided = divided | if_hidden
        elif divides and (divisor := _torch.as_tensor(node._saved_other)).numel() == 1:
            divided = divided | (total == (divisor if divisor.is_cpu else divisor.to(total.device)))
        if len(nodes) < _NEAR_THE_LOSS and not hasattr(node, "_saved_reduction"):
            nodes += [each for each, _ in node.next_functions if each is not None]
    return divided


def _calling_trainer() -> Any:
    """Hooks are given the Trainer's parts, but never the Trainer."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if isinstance(caller := frame.f_locals.get("self"), _transformers.Trainer):
            return caller
    raise LookupError(f"no Trainer called this hook, so there is no {_WAIT}")
