"""The options of a logging call, checked and turned into a `Spec`."""

import reprlib
from collections.abc import Collection, Iterable
from decimal import Decimal
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from runfold.core.limits import MAX_BINS, MAX_PERCENTILES, MAX_WINDOW
from runfold.core.numbers import as_int_if_whole, to_floats, without_torch
from runfold.core.reducers import CHOICES, DEFAULT_REDUCER
from runfold.core.reducers.base import Spec, require
from runfold.core.reducers.means import PooledMean

Percents = Iterable[float] | bool | None
Bins = int | Iterable[float] | None

_OF_ONE_WORKER = ("window", "with_throughput")  # A worker applies these, before repeats are known.


class Options(NamedTuple):
    """What one call says about its key; None and False say nothing."""

    reduce: str | None = None
    window: int | None = None
    ema_coeff: float | None = None
    percentiles: Percents = None
    with_throughput: bool = False
    weighted: bool = False
    bins: Bins = None
    by_id: bool = False

    def resolve(self, first: Spec | None = None) -> Spec:
        """The key's spec. Raises if the options are invalid, or differ from the `first` call's."""
        given = self._given()
        name = self.reduce
        if name is None:
            name = first.reduce if first else self._implied_reducer(given)
        if name not in CHOICES:
            raise ValueError(f"unknown reducer {name!r}; choose from {', '.join(CHOICES)}")
        if first and name != first.reduce:
            raise ValueError(f"it was first logged with reduce={first.reduce!r}, not {name!r}")
        reducer = CHOICES[name]
        require(not self.weighted or reducer.takes_weights, f"{name!r} takes no weight=")
        if first and first.by_id != self.by_id:
            raise ValueError(f"it was first logged {'with' if first.by_id else 'without'} ids=")
        if self.by_id:
            require(reducer.takes_ids, f"{name!r} takes no ids=")
            require(given.keys().isdisjoint(_OF_ONE_WORKER), "ids= takes no window or throughput")
        for option, value in given.items():
            require(option in reducer.options, f"{name!r} takes no {option}=")
            if option == "percentiles" and value is True:
                value = given[option] = reducer.options[option]
            if first and value is not True and value != (fixed := getattr(first, option)):
                before, now = reprlib.repr(fixed), reprlib.repr(value)
                raise ValueError(f"it was first logged with {option}={before}, not {now}")
        if first:
            changed = self.with_throughput and not first.with_throughput
            require(not changed, "it was first logged without with_throughput=True")
            return first
        return Spec(reducer.name, by_id=self.by_id, **{**reducer.options, **given})

    def _implied_reducer(self, given: dict[str, Any]) -> str:
        arguments = {*given, "weight"} if self.weighted else given
        implied = (name for name, reducer in CHOICES.items() if reducer.implied_by in arguments)
        return next(implied, PooledMean.name if self.by_id else DEFAULT_REDUCER)

    def _given(self) -> dict[str, Any]:
        given: dict[str, Any] = {}
        if self.window is not None:
            window = as_int_if_whole(self.window)
            whole = isinstance(window, Integral) and not isinstance(window, bool)
            fits = whole and 1 <= window <= MAX_WINDOW
            require(fits, f"window must be an int from 1 to {MAX_WINDOW}, not {self.window!r}")
            given["window"] = int(window)
        if self.ema_coeff is not None:
            given["ema_coeff"] = coeff = _as_typed(self.ema_coeff, "ema_coeff")
            require(0 < coeff <= 1, f"ema_coeff must be above 0 and at most 1, not {coeff}")
        if self.percentiles is not None and self.percentiles is not False:
            given["percentiles"] = self.percentiles is True or percents(self.percentiles)
        if self.bins is not None:
            given["bins"] = bins_of(self.bins)
        if self.with_throughput:
            given["with_throughput"] = True
        return given


def percents(values: Any) -> tuple[float, ...]:
    """A list of percentiles, sorted and without repeats."""
    is_list = isinstance(values, Iterable) and not isinstance(values, str | bytes)
    require(is_list, "percentiles must be a list of numbers, or True")
    unique = {_as_typed(value, "a percentile") for value in values}
    require(1 <= len(unique) <= MAX_PERCENTILES, f"give from 1 to {MAX_PERCENTILES} percentiles")
    require(all(0 <= value <= 100 for value in unique), "percentiles must be from 0 to 100")
    return tuple(sorted(unique))


def bins_of(bins: Any) -> int | tuple[float, ...]:
    """The most bins that a histogram may choose, or its edges."""
    if isinstance(most := as_int_if_whole(bins), Integral):
        require(2 <= int(most) <= MAX_BINS, f"bins must be from 2 to {MAX_BINS}, not {bins!r}")
        return int(most)
    is_list = isinstance(bins, Collection) and not isinstance(bins, str | bytes)
    require(is_list, "bins must be a number of bins, or a list of edges")
    require(2 <= len(bins) <= MAX_BINS + 1, f"give from 2 to {MAX_BINS + 1} edges as bins")
    edges = to_floats(without_torch(bins))
    ascend = edges.ndim == 1 and np.isfinite(edges).all() and (edges[1:] > edges[:-1]).all()
    require(ascend, "the edges in bins must be finite, and ascend")
    return tuple(edges.tolist())


def _as_typed(value: Any, what: str) -> float:
    """A float32 goes through text, so that its 99.9 stays 99.9 and names the field `:p99.9`."""
    if type(value) is float:
        return value + 0.0
    if isinstance(value, bool) or not isinstance(value, Real | Decimal):
        raise TypeError(f"{what} must be a number, not {type(value).__name__}")
    return float(str(value) if isinstance(value, np.floating) else value) + 0.0
