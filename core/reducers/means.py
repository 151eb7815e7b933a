"""`mean`, in which every worker weighs the same, and `pooled_mean`, in which values do.

`perplexity` is e to the latter.
"""

from typing import Any, ClassVar

import numpy as np

from runfold.core.reducers.base import Columnar, Floats, Indexes, add_up, lengths


class Mean(Columnar):
    """The mean of the workers' means, with the mean of all values as `:pooled`."""

    name = "mean"
    columns = ("count", "total")
    options: ClassVar = {"window": None}
    suffixes = (":pooled", ":count")

    def pool(self, states: Floats, starts: Indexes) -> Floats:
        return add_up(states, starts)

    def own_values(self, states: Floats) -> Floats:
        return np.asarray(states[1] / states[0], np.float64)

    def over_workers(self, states: Floats, starts: Indexes) -> Floats:
        means, workers = add_up(states[1] / states[0], starts), lengths(starts, states.shape[1])
        return np.array([*self.pool(states, starts), means, workers])

    def fields(self, totals: Floats) -> dict[str, list[Any]]:
        count, total, means, workers = totals
        return {
            "": (means / workers).tolist(),
            ":pooled": (total / count).tolist(),
            ":count": count.tolist(),
        }


class PooledMean(Columnar):
    """The weighted mean of all values. `total` is the sum of each value × its weight."""

    name = "pooled_mean"
    columns = ("count", "total", "weight")
    takes_weights = True
    implied_by: ClassVar[str | None] = "weight"
    suffixes = (":weight", ":count")

    def lift(self, values: Floats, weights: Floats | None) -> Floats:
        ones = np.ones(len(values))
        weights = ones if weights is None else weights
        return np.array([ones, values * weights, weights])

    def pool(self, states: Floats, starts: Indexes) -> Floats:
        return add_up(states, starts)

    def fields(self, totals: Floats) -> dict[str, list[Any]]:
        count, total, weight = totals
        return {"": (total / weight).tolist(), ":weight": weight.tolist(), ":count": count.tolist()}

    def possible(self, states: Floats) -> bool:
        return super().possible(states) and bool((states[2] > 0).all())


class Perplexity(PooledMean):
    """e to the pooled mean of a loss in nats. A mean of batches' perplexities would be too high."""

    name = "perplexity"
    implied_by = None

    def fields(self, totals: Floats) -> dict[str, list[Any]]:
        fields = super().fields(totals)
        return {**fields, "": np.exp(fields[""]).tolist()}
