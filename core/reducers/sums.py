"""`sum` and `lifetime_sum`, with throughput."""

from typing import Any, ClassVar

import numpy as np

from runfold.core.reducers.base import Columnar, Floats, Indexes, Spec, add_up

_CLOCK_TICK_S = 1e-9


class Sum(Columnar):
    """The total of all values, and with throughput the sum of the workers' rates."""

    name = "sum"
    columns = ("count", "total", "elapsed_s")  # An elapsed time of 0 means no throughput.
    options: ClassVar[dict[str, Any]] = {"window": None, "with_throughput": False}
    suffixes: ClassVar[tuple[str, ...]] = (":per_s",)

    def finish(self, state: Floats, spec: Spec, time: float, elapsed_s: float) -> Floats:
        if not spec.with_throughput:
            return state
        return np.array([state[0], state[1], max(elapsed_s, _CLOCK_TICK_S)])

    def pool(self, states: Floats, starts: Indexes) -> Floats:
        return add_up(states, starts)

    def over_workers(self, states: Floats, starts: Indexes) -> Floats:
        pooled, rate = self.pool(states, starts), np.zeros(len(starts))
        if pooled[2].any():
            _, totals, elapsed_s = states
            rates = np.divide(totals, elapsed_s, out=np.zeros(len(totals)), where=elapsed_s > 0)
            rate = add_up(rates, starts)
        return np.array([*pooled, rate])

    def fields(self, totals: Floats) -> dict[str, list[Any]]:
        _, total, timed, rates = totals.tolist()
        if not any(timed):
            return {"": total}
        per_s = zip(rates, timed, strict=True)
        return {"": total, ":per_s": [rate if has_rate else None for rate, has_rate in per_s]}

    def own_values(self, states: Floats) -> Floats:
        return np.asarray(states[1])

    def own_value(self, state: Floats, spec: Spec) -> float:
        return state.item(1)  # Far cheaper than `compute`, and every flush asks.

    def possible(self, states: Floats) -> bool:
        return super().possible(states) and bool((states[2] >= 0).all())


class LifetimeSum(Sum):
    """Gives one iteration's share. The aggregator adds the iterations before it to the key."""

    name = "lifetime_sum"
    options: ClassVar = {"with_throughput": False}
    suffixes = (":per_s", ":delta")
    accumulates = True

    def fields(self, totals: Floats) -> dict[str, list[Any]]:
        fields = super().fields(totals)
        return {**fields, ":delta": fields[""]}
