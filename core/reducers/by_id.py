"""`by_id`: values with ids, on their way to the key's own reducer once the repeats are gone."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from runfold.core.limits import MAX_BINS
from runfold.core.reducers.base import Fields, Floats, Reducer, Spec, require
from runfold.core.reducers.columns import Columns, Layout, length
from runfold.core.reducers.samples import (
    FINE,
    Evidence,
    OfSamples,
    Samples,
    flaws_in,
    id_column,
    is_within,
)


class Inner(NamedTuple):
    """The key's own reducer."""

    reduce: str
    bins: int | tuple[float, ...] | None
    has_ids: bool = True


class ById(OfSamples[Inner]):
    """Sends every value with its id, and reduces in the aggregator."""

    name = "by_id"

    def __init__(self, choices: Mapping[str, Reducer[Any]]) -> None:
        self._inner = {name: reducer for name, reducer in choices.items() if reducer.takes_ids}

    def form_of(self, spec: Spec) -> Inner:
        return Inner(spec.reduce, spec.bins)

    def load_form(self, data: list[Any]) -> Inner:
        reduce, bins, has_ids = data
        require(reduce in self._inner and has_ids is True, "a reducer that takes no ids")
        if type(bins) is list:
            bins = tuple(bins)
            fit = 2 <= len(bins) <= MAX_BINS + 1 and set(map(type, bins)) == {float}
            require(fit and np.isfinite(bins).all() and sorted(set(bins)) == [*bins], "odd edges")
        else:
            require(bins is None or is_within(bins, 2, MAX_BINS), "an impossible number of bins")
        return Inner(reduce, bins)

    def digest(self, form: Inner, samples: Samples) -> Columns:
        assert samples.weights is not None
        values, weights = samples.values.astype(float), samples.weights.astype(float)
        flaws = flaws_in(np.where(np.isfinite(weights) & (weights > 0), values, np.nan))
        values, usable = (np.where(flaws == FINE, each, 1.0) for each in (values, weights))
        return {"value": values, "weight": usable, "flaw": flaws, **id_column(samples)}

    def layouts(self, form: Inner, logged: int) -> dict[str, Layout]:
        names = ["value", "weight"] if self._inner[form.reduce].takes_weights else ["value"]
        return dict.fromkeys(names, Layout(is_float=True))

    def report(
        self, form: Inner, logged: int, totals: Floats | None, rows: Sequence[Columns], spec: Spec
    ) -> Fields:
        reducer, parts = self._inner[form.reduce], []
        spec = Spec(form.reduce, spec.percentiles, bins=form.bins)
        for own in filter(length, rows):
            weights = own["weight"].astype(float) if "weight" in own else None
            state = reducer.push(None, own["value"].astype(float), weights, spec)
            parts.append(reducer.finish(state, spec, 0.0, 0.0))
        return reducer.compute(parts, spec) if parts else {}

    def load(self, data: Any) -> Evidence:
        state = super().load(data)
        for rows in state.chunks:
            weights = rows.get("weight", np.ones(1))
            finite = np.isfinite(rows["value"]).all() and np.isfinite(weights).all()
            require(finite and (weights > 0).all(), "impossible values or weights")
        return state
