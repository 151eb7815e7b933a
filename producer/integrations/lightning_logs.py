"""Lightning's `self.log` calls: which values are new, what they weigh, and how they merge."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Logged(NamedTuple):
    """A value, with its options for `log_value`."""

    name: str
    value: Any
    options: dict[str, Any]


class _Call(NamedTuple):
    """One `self.log`. Its names are the logger's, or None where it gives no such value."""

    step_name: str | None
    epoch_name: str | None
    batch_size: Any


class SelfLogs:
    """Those of one loop. Lightning keeps old values among the new ones, so the calls must tell."""

    def __init__(self) -> None:
        self.names: set[str] = set()  # All that were ever logged.
        self.batch_size: Any = None  # The first that a call has stated in this batch.
        self._calls: list[_Call] = []  # Of this batch.
        self._reducers: dict[str, str] = {}  # Across ranks, for each name of this epoch.
        self._weights: dict[str, Any] = {}  # Of the batches in which each such name was logged.
        self._epoch_weight: Any = None  # Of all batches.

    def note(self, results: Any, hook: str, name: str, value: Any, **call: Any) -> None:
        """Takes the arguments of `results.log`, through which every `self.log` goes."""
        if self.batch_size is None and results.batch is not None:
            self.batch_size = call["batch_size"]
        if not call["logger"]:
            return
        loader = results.dataloader_idx if call["add_dataloader_idx"] else None
        suffix = "" if loader is None else results.DATALOADER_SUFFIX.format(loader)
        is_both = call["on_step"] and call["on_epoch"]
        step_name, epoch_name = (
            f"{name}{f'_{kind}' if is_both else ''}{suffix}" if call[f"on_{kind}"] else None
            for kind in ("step", "epoch")
        )
        self.names.update(filter(None, (step_name, epoch_name)))
        if epoch_name:
            # A torchmetrics object syncs by itself, and a synced value is the same on all ranks.
            is_synced = call["sync_dist"] or hasattr(value, "compute")
            self._reducers[epoch_name] = "mean" if is_synced else _name_of(call["reduce_fx"])
        if step_name or results.batch is not None:  # A module may fetch its own batches.
            self._calls.append(_Call(step_name, epoch_name, call["batch_size"]))

    def take_batch(self, values: Mapping[str, Any], batch_weight: Any) -> list[Logged]:
        calls, self._calls, self.batch_size = self._calls, [], None
        self._epoch_weight = _plus(self._epoch_weight, batch_weight)
        logged = {}
        for step_name, epoch_name, batch_size in calls:
            weight = batch_weight if batch_size is None else batch_size
            if epoch_name:
                self._weights[epoch_name] = _plus(self._weights.get(epoch_name), weight)
            if step_name and step_name in values:
                logged[step_name] = Logged(step_name, values[step_name], {"weight": weight})
        return list(logged.values())

    def take_epoch(self, values: Mapping[str, Any]) -> list[Logged]:
        """A value logged outside any batch weighs all that this rank has seen in the epoch."""
        whole = 1 if self._epoch_weight is None else self._epoch_weight
        logged = []
        for name, reduce in self._reducers.items():
            weighted = {"weight": self._weights.get(name, whole)}
            if name in values:
                options = weighted if reduce == "mean" else {"reduce": reduce}
                logged.append(Logged(name, values[name], options))
        self._reducers, self._weights, self._epoch_weight = {}, {}, None
        return logged


def _name_of(reduce_fx: Any) -> str:
    name = str(getattr(reduce_fx, "__name__", reduce_fx)).lower()
    return name if name in ("sum", "min", "max") else "mean"


def _plus(total: Any, weight: Any) -> Any:
    return weight if total is None else total + weight
