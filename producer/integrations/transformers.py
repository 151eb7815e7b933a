"""A callback for transformers' Trainer.

A callback is told only a loss that is already averaged, with NaNs filtered out. So each rank's own
loss comes from hooks on the model, and its wait for data from the Trainer's `get_batch_samples`.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from runfold.config.extras import import_extra
from runfold.producer.integrations.managed import (
    Integration,
    ManagedProducer,
    calling,
    place_in,
    shielded,
)
from runfold.producer.process.identity import whole_number

_transformers = import_extra("transformers", package="'transformers[torch]'")
_torch = import_extra("torch", package="'transformers[torch]'")
_Callback: Any = _transformers.TrainerCallback

_WAIT, _FORWARD, _STEP = "time/data_wait", "time/forward", "time/step"
_LOSS = "train/loss"
_PROGRESS = ("trainer/epoch", "trainer/num_input_tokens_seen")  # In every log, equal at one step.
_NO_LABEL = -100
_NEAR_THE_LOSS = 12  # Nodes of the autograd graph, none of them past one of torch's own losses.


class TransformersCallback(Integration, _Callback):  # type: ignore[misc]
    """Logs every rank's loss, weighted by tokens, and its times. The iteration is `global_step`.

    Args:
        run: The run's name. Default: `RUNFOLD_RUN`.
        every_n_steps: Also flush at this interval, besides whenever the Trainer logs or saves.
        **options: For the `Producer`.
    """

    _is_evaluating = False  # From an evaluation's first batch until its results are logged.
    _step_losses: "_StepLosses | None" = None

    def __init__(
        self, run: str | None = None, *, every_n_steps: int | None = None, **options: Any
    ) -> None:
        self._managed = ManagedProducer(run, options).checked()
        self._every = (
            None if every_n_steps is None else whole_number(every_n_steps, "every_n_steps", 1)
        )
        self._undo: list[Callable[[], object]] = []
        self._has_unflushed = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy is attached to no model or Trainer, so it can't detach the original's hooks."""
        return vars(self) | {"_undo": [], "_step_losses": None}

    @shielded
    def on_train_begin(self, args: Any, state: Any, control: Any, *, model: Any, **_: Any) -> None:
        self._detach()  # No hook tells of a `train` that raised.
        if not self._managed.enabled:
            return
        trainer = calling(_transformers.Trainer)
        if trainer is None:
            raise LookupError("no Trainer called this hook")
        self._managed.open_training(
            state.global_step or None,
            config=args.to_dict() | (state.trial_params or {}),
            trial=_trial_name(trainer) if state.is_hyper_param_search else None,
            finish=partial(self._flush_rest, state),
            **place_in(args.process_index, args.world_size),
        )
        self._is_evaluating = False
        trains_models_loss = _trains_the_models_loss(trainer)
        probe = _Probe(self._managed, model, args.device, logs_loss=trains_models_loss)
        self._undo += [
            model.register_forward_pre_hook(probe.before_forward).remove,
            model.register_forward_hook(probe.after_forward, with_kwargs=True).remove,
        ]
        self._managed.patches.wrap(trainer, "get_batch_samples", self._time_batches)
        if not trains_models_loss:
            self._step_losses = _StepLosses(self._managed, _is_causal(model))
            self._managed.patches.wrap(trainer, "training_step", self._step_losses.around_batch)
            self._managed.patches.wrap(trainer, "_prepare_inputs", self._step_losses.around_inputs)

    @shielded
    def on_step_begin(self, args: Any, *_: Any, **__: Any) -> None:
        self._managed.start(_STEP, args.device)

    @shielded
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._managed.stop(_STEP)
        self._has_unflushed = True
        if self._step_losses:
            self._step_losses.log_step()
        if self._every and state.global_step % self._every == 0 and not control.should_log:
            self._flush(state)

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        self._is_evaluating = True

    @shielded
    def on_log(self, args: Any, state: Any, control: Any, *, logs: Any, **_: Any) -> None:
        self._report(state, {_key_for(name, "eval"): value for name, value in logs.items()})

    @shielded
    def on_predict(self, args: Any, state: Any, control: Any, metrics: Any, **_: Any) -> None:
        named = {_key_for(name, "eval", "test"): value for name, value in metrics.items()}
        self._report(state, named)

    @shielded
    def on_save(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        self._flush_rest(state)  # So that a resume from it archives none of the steps before it.

    @shielded
    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._detach()
        self._managed.close()

    def _report(self, state: Any, values: Mapping[str, Any]) -> None:
        managed, is_evaluation, self._is_evaluating = self._managed, self._is_evaluating, False
        if state.is_world_process_zero:  # The other ranks have the same values.
            if not managed.is_training:
                managed.open_evaluation("evaluation")
            rename = managed.renamer(state.global_step) if is_evaluation else str
            for key, value in values.items():
                managed.log_reported(key if key in _PROGRESS else rename(key), value)
        self._flush(state)
        if not managed.is_training:
            managed.close()

    def _flush_rest(self, state: Any) -> None:
        if self._has_unflushed:
            self._flush(state)

    def _flush(self, state: Any) -> None:
        self._has_unflushed = False
        self._managed.flush(state.global_step)

    def _time_batches(
        self,
        get_batch_samples: Callable[..., Any],
        batches: Iterator[Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """The gap between steps won't do: it includes a gather, at which all ranks wait alike."""

        def timed() -> Iterator[Any]:
            self._managed.start(_WAIT)
            for batch in batches:
                self._managed.stop(_WAIT)
                yield batch
                self._managed.start(_WAIT)

        return get_batch_samples(timed(), *args, **kwargs)

    def _detach(self) -> None:
        self._managed.patches.undo()
        self._step_losses = None
        while self._undo:
            self._undo.pop()()


class _StepLosses:
    """The loss as the Trainer adds it up, for where it is not simply the model's."""

    def __init__(self, managed: ManagedProducer, is_causal: bool) -> None:
        self._managed = managed
        self._is_causal = is_causal
        # Held until the step ends, since a `compute_loss` that logs makes a flush in mid-step.
        self._losses: list[Any] = []
        self._counts: list[tuple[str, Any]] = []
        self._is_uncounted = False  # The batch of the `training_step` that is under way.

    def around_batch(
        self, training_step: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self._is_uncounted = True
        if isinstance(inputs, Mapping):  # First: the Trainer may take the labels.
            self._count(inputs)
        loss = training_step(model, inputs, *args, **kwargs)
        self._is_uncounted = False
        self._losses.append(loss)
        return loss

    def around_inputs(self, prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A trainer that generates, as TRL's GRPO does, gets prompts and makes its batch here."""
        inputs = prepare(*args, **kwargs)
        if self._is_uncounted:
            self._count(inputs)
        return inputs

    def _count(self, inputs: Any) -> None:
        self._is_uncounted = False
        with self._managed.shield("counting a batch"):
            self._counts.append(_count(list(inputs.values()), inputs, self._is_causal))

    def log_step(self) -> None:
        losses, counts, self._losses, self._counts = self._losses, self._counts, [], []
        for unit, count in counts:
            _log_count(self._managed, unit, count)
        self._managed.log(_LOSS, sum(loss.float() for loss in losses), weight=1)


class _Probe(Integration):
    """The hooks on the model. They are copied along with it, and a copy's log nothing."""

    _logs_loss = True

    def __init__(self, managed: ManagedProducer, model: Any, device: Any, logs_loss: bool) -> None:
        self._managed = managed
        self._device = device
        self._is_causal = _is_causal(model)
        self._logs_loss = logs_loss

    @_torch.compiler.disable  # type: ignore[untyped-decorator]
    @shielded
    def before_forward(self, model: Any, args: Any) -> None:
        if model.training and _torch.is_grad_enabled():
            self._managed.start(_FORWARD, self._device)

    @_torch.compiler.disable  # type: ignore[untyped-decorator]
    @shielded
    def after_forward(self, model: Any, args: Any, inputs: Mapping[str, Any], output: Any) -> None:
        if not (model.training and _torch.is_grad_enabled()):
            return
        self._managed.stop(_FORWARD)
        if not self._logs_loss:
            return
        loss = output.get("loss") if isinstance(output, Mapping) else output[0]
        if loss is None or loss.ndim:
            raise ValueError("the model's output has no loss, so there is only trainer/loss")
        unit, count = _count([*args, *inputs.values()], inputs, self._is_causal)
        count = count.to(loss.device) if _torch.is_tensor(count) else count
        own = loss.detach().float()
        total = inputs.get("num_items_in_batch")  # Over all ranks and accumulated batches.
        if total is not None:
            total = _torch.as_tensor(total, device=own.device)
            divided = _was_divided(loss, total, if_hidden=self._is_causal)
            own = _torch.where(divided, own * total / count, own)
        self._managed.log(_LOSS, own, weight=count)
        _log_count(self._managed, unit, count)


def _key_for(name: str, *groups: str) -> str:
    group, _, rest = name.partition("_")
    return f"{group}/{rest}" if group in groups and rest else f"trainer/{name}"


def _trial_name(trainer: Any) -> str:
    """As the Trainer names the trial's folder: by `hp_name`, or else by the search's own id."""
    return Path(trainer._get_output_dir(trainer._trial)).name.removeprefix("run-")


def _trains_the_models_loss(trainer: Any) -> bool:
    is_stock = all(
        getattr(getattr(trainer, name), "__func__", None) is getattr(_transformers.Trainer, name)
        for name in ("compute_loss", "training_step")
    )
    return is_stock and trainer.label_smoother is None and trainer.compute_loss_func is None


def _is_causal(model: Any) -> bool:
    generates = hasattr(model, "can_generate") and model.can_generate()
    return generates and not model.config.is_encoder_decoder


def _count(values: list[Any], inputs: Mapping[str, Any], is_causal: bool) -> tuple[str, Any]:
    """What the loss is a mean over, and how many of them the batch has."""
    labels: Any = inputs.get("shift_labels")
    if labels is None:
        labels = inputs.get("labels")
        if labels is None and _torch.is_tensor(inputs.get("completion_mask")):  # TRL's.
            return "tokens", inputs["completion_mask"].sum()
        if not _torch.is_tensor(labels) or labels.ndim < 2 or labels.is_floating_point():
            return "samples", next(len(v) for v in values if _torch.is_tensor(v) and v.ndim)
        if is_causal:
            labels = labels[..., 1:]  # Nothing predicts the first token.
    return "tokens", labels.ne(_NO_LABEL).sum()


def _log_count(managed: ManagedProducer, unit: str, count: Any) -> None:
    managed.log(f"train/{unit}", count, reduce="lifetime_sum", with_throughput=True)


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
