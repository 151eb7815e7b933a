"""`min` and `max`."""

from typing import Any, ClassVar

import numpy as np

from runfold.core.reducers.base import Columnar, Floats, Indexes, add_up


class _Extreme(Columnar):
    """Keeps whichever value `pick` prefers."""

    columns = ("count", "value")
    options: ClassVar = {"window": None}
    pick: ClassVar[np.ufunc]

    def pool(self, states: Floats, starts: Indexes) -> Floats:
        return np.array([add_up(states[0], starts), self.pick.reduceat(states[1], starts)])

    def fields(self, totals: Floats) -> dict[str, list[Any]]:
        return {"": totals[1].tolist()}

    def own_values(self, states: Floats) -> Floats:
        return np.asarray(states[1])

    def possible(self, states: Floats) -> bool:
        return super().possible(states) and bool(np.isfinite(states[1]).all())


class Min(_Extreme):
    """The lowest value."""

    name = "min"
    pick = np.minimum


class Max(_Extreme):
    """The highest value."""

    name = "max"
    pick = np.maximum
