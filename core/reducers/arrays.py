"""`array`, from `log_array`: arrays of one shape, reduced element by element."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from runfold.core.limits import MAX_ARRAY_ELEMENTS, MAX_WHOLE
from runfold.core.reducers.base import (
    Fields,
    Floats,
    Reducer,
    Spec,
    dump_floats,
    load_floats,
    require,
)
from runfold.core.reducers.samples import form_difference, is_within, nonfinite_fields

MOST_DIMENSIONS = 8

# Each one's operation, and the value that changes nothing in it.
_OPERATIONS: dict[str, tuple[np.ufunc, float]] = {
    "sum": (np.add, 0.0),
    "mean": (np.add, 0.0),
    "min": (np.minimum, math.inf),
    "max": (np.maximum, -math.inf),
}


class ArrayForm(NamedTuple):
    """What a key's first call fixes."""

    reduce: str
    shape: tuple[int, ...]

    def checked(self) -> "ArrayForm":
        choices = ", ".join(_OPERATIONS)
        require(self.reduce in _OPERATIONS, f"log_array takes {choices}, not {self.reduce!r:.40}")
        dimensions = len(self.shape)
        require(dimensions, "expected an array, got one number; log_value takes that")
        require(dimensions <= MOST_DIMENSIONS, f"more than {MOST_DIMENSIONS} dimensions")
        fits = all(is_within(n, 1, MAX_WHOLE) for n in self.shape)
        fits = fits and math.prod(self.shape) <= MAX_ARRAY_ELEMENTS
        require(fits, f"an array has 1 to {MAX_ARRAY_ELEMENTS} elements; this is {self.shape}")
        return self


class Elements(NamedTuple):
    """Some arrays, flattened and reduced."""

    form: ArrayForm
    arrays: int
    nan: int
    inf: int
    values: Floats
    finite: Floats  # How many values went into each element.


class Elementwise(Reducer[Elements]):
    """Its mean is of all arrays, however they are spread over workers."""

    name = "array"
    logged_by = "log_array"
    takes_samples = True
    suffixes = (":kind", ":count")

    def push(
        self, state: Elements | None, values: Any, weights: Floats | None, spec: Spec
    ) -> Elements:
        form = ArrayForm(*spec.form)
        operation, neutral = _OPERATIONS[form.reduce]
        rows = values.values.astype(float).reshape(-1, math.prod(form.shape))
        is_finite, nan = np.isfinite(rows), int(np.isnan(rows).sum())
        inf = rows.size - int(is_finite.sum()) - nan
        reduced = operation.reduce(np.where(is_finite, rows, neutral), axis=0)
        pushed = Elements(form, len(rows), nan, inf, reduced, is_finite.sum(axis=0, dtype=float))
        return pushed if state is None else self.combine([state, pushed])

    def disagreement(self, first: Elements, other: Elements) -> str | None:
        return form_difference(first.form, other.form)

    def combine(self, flushes: Sequence[Elements]) -> Elements:
        forms, arrays, nans, infs, values, finite = zip(*flushes, strict=True)
        reduced = _OPERATIONS[forms[0].reduce][0].reduce(values, axis=0)
        return Elements(
            forms[0], sum(arrays), sum(nans), sum(infs), reduced, np.sum(finite, axis=0)
        )

    def condense(self, parts: Mapping[str, Elements]) -> Mapping[str, Elements]:
        """A sender of NaNs or infinities stays apart, to be named."""
        clean = {worker: part for worker, part in parts.items() if not (part.nan or part.inf)}
        joined = {next(iter(clean)): self.combine(list(clean.values()))} if clean else {}
        return joined | {worker: part for worker, part in parts.items() if worker not in clean}

    def compute(self, parts: Sequence[Elements], spec: Spec) -> Fields:
        form, arrays, _, _, values, finite = self.combine(parts)
        values = np.where(finite > 0, values / finite if form.reduce == "mean" else values, np.nan)
        return {"": (values + 0.0).reshape(form.shape).tolist(), ":kind": "array", ":count": arrays}

    def name_workers(self, parts: Mapping[str, Elements]) -> Fields:
        return nonfinite_fields({worker: (part.nan, part.inf) for worker, part in parts.items()})

    def dump(self, state: Elements) -> list[Any]:
        finite = dump_floats(state.finite) if state.nan or state.inf else None
        return [*state.form, state.arrays, state.nan, state.inf, dump_floats(state.values), finite]

    def load(self, data: Any) -> Elements:
        is_whole = type(data) is list and len(data) == 7 and type(data[1]) is list
        require(is_whole, "not the state of an array")
        reduce, shape, arrays, nan, inf, values, finite = data
        form, values = ArrayForm(reduce, tuple(shape)).checked(), load_floats(values)
        counts = (arrays, nan, inf)
        require(all(is_within(n, 0, MAX_WHOLE) for n in counts) and arrays, "impossible counts")
        finite = np.full(len(values), float(arrays)) if finite is None else load_floats(finite)
        require(len(values) == len(finite) == math.prod(shape), "values that don't fit the shape")
        whole = (np.rint(finite).clip(0, arrays) == finite).all()
        require(whole and (arrays - finite).sum() == nan + inf, "impossible counts")
        return Elements(form, arrays, nan, inf, values, finite)
