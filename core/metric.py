"""The reducers for use on their own, with no Redis."""

import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from runfold.core.numbers import refuse_negative, to_floats, weights_for, without_torch
from runfold.core.options import Bins, Options, Percents
from runfold.core.reducers.base import Fields, require
from runfold.core.reducers.items import item_text
from runfold.core.tally import Tally

_STATE_VERSION = 1
_STATE_FIELDS = {"version", "reduce", "options", "state", "nan", "inf"}


class Metric:
    """One worker's values for one key.

    >>> a, b = Metric("mean"), Metric("mean")
    >>> a.push(1, 2, 3, 4, 5)
    >>> b.push(15)
    >>> Metric.compute(a, b)
    {'': 9.0, ':pooled': 5.0, ':count': 6.0}
    """

    def __init__(
        self,
        reduce: str | None = None,
        *,
        window: int | None = None,
        ema_coeff: float | None = None,
        percentiles: Percents = None,
        bins: Bins = None,
    ) -> None:
        self._tally = Tally(Options(reduce, window, ema_coeff, percentiles, bins=bins).resolve())

    @np.errstate(all="ignore")  # A total may overflow; it then shows as inf.
    def push(self, *values: Any, weight: Any = None) -> None:
        """Adds items, or numbers given one by one or as one array."""
        Options(weighted=weight is not None).resolve(self._tally.spec)
        if self._tally.reducer.takes_items:
            self._tally.push_items([item_text(value) for value in values])
            return
        plain = [without_torch(value) for value in values]
        numbers = to_floats(plain[0] if len(plain) == 1 else plain)
        require(numbers.ndim <= 1, f"expected 1 dimension, got {numbers.shape}")
        numbers = numbers.reshape(-1)
        if weight is not None:
            weight = weights_for(len(numbers), refuse_negative(to_floats(without_torch(weight))))
        self._tally.push_numbers(numbers, weight)

    def peek(self, default: Any = None) -> Any:
        """This worker's own value, or `default` if it has none."""
        return self.compute().get("", default)

    @np.errstate(all="ignore")
    def merge(self, later: Self) -> Self:
        """A new metric: this one and a `later` flush of the same worker, as one part."""
        tallies = self._tallies(later)
        states = _states(tallies)
        state = self._tally.reducer.combine(states) if states else None
        return self._with(state, sum(t.nan for t in tallies), sum(t.inf for t in tallies))

    @np.errstate(all="ignore")
    def compute(self, *others: Self) -> Fields:
        """The fields across this worker and `others`, by suffix: `""` is the key's own value."""
        tallies = self._tallies(*others)
        parts = _states(tallies)
        counts = {":nan": sum(t.nan for t in tallies), ":inf": sum(t.inf for t in tallies)}
        spoiled = {suffix: count for suffix, count in counts.items() if count}
        if not parts:
            return {"": math.nan, **spoiled} if spoiled else {}
        asked = {percent for tally in tallies for percent in tally.spec.percentiles or ()}
        spec = self._tally.spec._replace(percentiles=tuple(sorted(asked)))
        return {**self._tally.reducer.compute(parts, spec), **spoiled}

    @np.errstate(all="ignore")
    def state_dict(self) -> dict[str, Any]:
        """The metric as plain data, for msgpack, pickle or a checkpoint."""
        tally = self._tally
        state = tally.state()
        return {
            "version": _STATE_VERSION,
            "reduce": tally.spec.reduce,
            "options": {name: getattr(tally.spec, name) for name in tally.reducer.options},
            "state": None if state is None else tally.reducer.dump(state),
            "nan": tally.nan,
            "inf": tally.inf,
        }

    @classmethod
    def from_state_dict(cls, saved: Mapping[str, Any]) -> Self:
        """The saved metric. As after a flush, new values start a `window=` of their own."""
        complete = isinstance(saved, Mapping) and saved.keys() >= _STATE_FIELDS
        require(complete, "not the state_dict of a Metric")
        require(saved["version"] == _STATE_VERSION, "a newer Metric's state; upgrade runfold")
        empty = cls.__new__(cls)
        empty._tally = Tally(Options(saved["reduce"], **saved["options"]).resolve())
        state = None if saved["state"] is None else empty._tally.reducer.load(saved["state"])
        return empty._with(state, saved["nan"], saved["inf"])

    def _with(self, state: Any, nan: int, inf: int) -> Self:
        metric = self.__new__(type(self))
        metric._tally = Tally(self._tally.spec, state)
        metric._tally.nan, metric._tally.inf = nan, inf
        return metric

    def _tallies(self, *others: Self) -> list[Tally]:
        tallies = [self._tally, *(other._tally for other in others)]
        names = sorted({tally.spec.reduce for tally in tallies})
        require(len(names) == 1, f"can't merge different reducers: {', '.join(names)}")
        return tallies


def _states(tallies: list[Tally]) -> list[Any]:
    states = [state for tally in tallies if (state := tally.state()) is not None]
    for state in states[1:]:
        odd = tallies[0].reducer.disagreement(states[0], state)
        require(odd is None, f"can't merge a metric that has {odd}")
    return states
