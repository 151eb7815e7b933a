"""`ema`: an exponential moving average on each worker, and their mean."""

from typing import Any, ClassVar

import numpy as np

from runfold.core.reducers.base import Columnar, Floats, Indexes, Spec, add_up, lengths


class Ema(Columnar):
    """A worker's average outlasts its flushes, so its last flush stands for an iteration."""

    name = "ema"
    columns = ("count", "value")
    options: ClassVar = {"ema_coeff": 0.01}
    implied_by = "ema_coeff"
    carries_over = True

    def push(self, state: Floats | None, values: Any, weights: Floats | None, spec: Spec) -> Floats:
        assert spec.ema_coeff is not None
        count, start = (0.0, values[0]) if state is None else state
        # The recurrence, unrolled around the newest value. A constant series stays exact, and an
        # early spike takes no precision from the result once it has decayed.
        decay = (1.0 - spec.ema_coeff) ** np.arange(len(values), -1.0, -1.0)
        pull = spec.ema_coeff * ((values - values[-1]) * decay[1:]).sum()
        value = values[-1] + ((start - values[-1]) * decay[0] + pull)
        return np.array([count + len(values), value])

    def pool(self, states: Floats, starts: Indexes) -> Floats:
        return states[:, starts + lengths(starts, states.shape[1]) - 1]

    def own_values(self, states: Floats) -> Floats:
        return np.asarray(states[1])

    def over_workers(self, states: Floats, starts: Indexes) -> Floats:
        averages, workers = add_up(states[1], starts), lengths(starts, states.shape[1])
        return np.array([*self.pool(states, starts), averages, workers])

    def fields(self, totals: Floats) -> dict[str, list[Any]]:
        *_, averages, workers = totals
        return {"": (averages / workers).tolist()}
