"""A folder's values in the order of their writing, and which of them its restarts leave. Pure."""

from array import array
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runfold.core.limits import MAX_WHOLE
from runfold.core.nearest import nearest_key
from runfold.core.reducers.base import Fields

Flags = NDArray[np.bool_]
Integers = NDArray[np.int64]


class FileSpan(NamedTuple):
    """The places of one file's points."""

    start: int
    new: int  # From here on, no earlier import has read them.
    stop: int


@dataclass
class Points:
    """Each has a place, which is its index in the four arrays."""

    keys: list[str] = field(default_factory=list)
    codes: "array[int]" = field(default_factory=lambda: array("q"))  # Indexes into `keys`.
    steps: "array[int]" = field(default_factory=lambda: array("q"))
    times: "array[float]" = field(default_factory=lambda: array("d"))
    numbers: "array[float]" = field(default_factory=lambda: array("d"))
    others: dict[int, Fields] = field(default_factory=dict)  # By place, what is no scalar.
    files: list[FileSpan] = field(default_factory=list)
    purges: list[tuple[int, int]] = field(default_factory=list)  # The next place, and a step.
    config: dict[str, Any] = field(default_factory=dict)
    _taken: set[str] = field(default_factory=set)

    def __len__(self) -> int:
        return len(self.steps)

    def add_key(self, tag: str) -> int:
        """The tag itself, or else the nearest name that is valid and free. Returns its code."""
        self.keys.append(nearest_key(tag, self._taken))
        self._taken.add(self.keys[-1])
        return len(self.keys) - 1

    def storable(self) -> Flags:
        steps = np.asarray(self.steps)
        return np.asarray((steps >= 0) & (steps <= MAX_WHOLE) & np.isfinite(self.times))

    def standing(self) -> Flags:
        """Those that are storable, and that nothing written later has replaced."""
        steps, codes, stands = np.asarray(self.steps), np.asarray(self.codes), self.storable()
        # A writer that is given `purge_step` withdraws all earlier values from that step on.
        places, limits = np.array([*self.purges, (len(self), MAX_WHOLE + 1)], np.int64).T
        lowest_later = np.minimum.accumulate(limits[::-1])[::-1]
        unpurged = steps < lowest_later[places.searchsorted(np.arange(len(self)), "right")]
        # Without it, a later file takes over each of its tags from the lowest step that it has.
        taken_from = np.full(len(self.keys), MAX_WHOLE + 1)
        for start, _, stop in reversed(self.files):
            own = start + np.flatnonzero(stands[start:stop])
            stands[own] = steps[own] < taken_from[codes[own]]
            np.minimum.at(taken_from, codes[own], steps[own])
        stands &= unpurged
        # Scalars at one step are averaged. Of texts or histograms, the last stands.
        last: dict[tuple[int, int], int] = {}
        for place in self.others:
            if stands[place]:
                stands[place], last[self.codes[place], self.steps[place]] = False, place
        stands[list(last.values())] = True
        return stands

    def touched_steps(self, stands: Flags) -> Integers:
        """In rising order, all whose results may differ from those of the last import."""
        # From the first new point on, as a tag that is new there may rename a later one.
        first_new = next((file.new for file in self.files if file.new < file.stop), len(self))
        is_touched = ~stands
        is_touched[first_new:] = True
        return np.unique(np.asarray(self.steps)[is_touched & self.storable()])
