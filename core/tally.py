"""One worker's running state for one key."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from runfold.core.reducers import reducer_of
from runfold.core.reducers.base import Floats, Spec
from runfold.core.reducers.samples import Samples


class Tally:
    """Feeds a reducer, after setting aside what is not finite and what falls out of `window`."""

    __slots__ = ("_recent", "_state", "inf", "nan", "reducer", "spec")

    def __init__(self, spec: Spec, state: Any = None) -> None:
        self.spec = spec
        self.reducer = reducer_of(spec)
        self.nan = self.inf = 0
        self._state = state
        self._recent: Any = ()  # With a `window`, the last values, which the reducer has not seen.

    def push_numbers(self, values: Floats, weights: Floats | None = None) -> None:
        if weights is not None:
            counted = weights != 0  # Even a NaN: the loss over no tokens is 0 ÷ 0.
            values, weights = values[counted], weights[counted]
            # An unusable weight spoils its value. A negative one can only come from a device.
            values = np.where(np.isfinite(weights) & (weights > 0), values, np.nan)
        finite = np.isfinite(values)
        if spoiled := len(values) - int(np.count_nonzero(finite)):
            nan = int(np.count_nonzero(np.isnan(values)))
            self.nan += nan
            self.inf += spoiled - nan
            values, weights = values[finite], None if weights is None else weights[finite]
        self._push(values, weights)

    def push_items(self, texts: Sequence[str]) -> None:
        self._push(texts, None)

    def push_samples(self, samples: Samples) -> None:
        if samples.weights is not None and not (counted := samples.weights != 0).all():
            parts: list[Any] = [None if part is None else part[counted] for part in samples]
            samples = Samples(*parts)
        if len(samples.values):
            self._state = self.reducer.push(self._state, samples, None, self.spec)

    def push_state(self, state: Any) -> None:
        """Adds values that are reduced already."""
        self._state = state if self._state is None else self.reducer.combine([self._state, state])

    def _push(self, values: Any, weights: Floats | None) -> None:
        if not len(values):
            return
        window = self.spec.window
        if window is None or self.reducer.carries_over:
            self._state = self.reducer.push(self._state, values, weights, self.spec)
        elif self.reducer.takes_items:
            self._recent = [*self._recent, *values[-window:]][-window:]
        else:
            self._recent = np.concatenate([self._recent, values[-window:]])[-window:]

    def state(self, time: float = 0.0, elapsed_s: float = 0.0) -> Any:
        """The finished state, or None if there is no finite value."""
        state = self._state
        if len(self._recent):
            recent = self.reducer.push(None, self._recent, None, self.spec)
            state = recent if state is None else self.reducer.combine([state, recent])
        return None if state is None else self.reducer.finish(state, self.spec, time, elapsed_s)

    def clear(self) -> None:
        """Starts the next flush's values."""
        self.nan = self.inf = 0
        self._recent = ()
        if not self.reducer.carries_over:
            self._state = None
