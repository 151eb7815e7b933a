"""Reducers of samples, which may have ids: what they send, and how a repeated id counts once.

Without ids, a worker sums its samples up as they come. With ids it can't, since only the aggregator
sees which are repeats. So it sends a short row for each, and the aggregator sums those up.
"""

import reprlib
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from runfold.core.limits import MAX_IDS, MAX_WHOLE
from runfold.core.reducers.base import (
    Fields,
    Floats,
    Reducer,
    Spec,
    dump_floats,
    load_floats,
    require,
)
from runfold.core.reducers.columns import (
    Array,
    Columns,
    Layout,
    chosen,
    dump_columns,
    joined,
    length,
    load_columns,
    narrowed,
)

FINE, NAN, INF = 0, 1, 2  # In the column "flaw".
ID_COLUMNS = {"id": Layout(), "flaw": Layout(below=3)}

_MAX_ERROR_CHARS = 1000

# A NamedTuple of what a key's first call fixes, and all workers must agree on. It has `has_ids`.
Form = TypeVar("Form", bound=Any)


class Samples(NamedTuple):
    """What one or more calls logged, each part with a row for each sample."""

    values: Array
    weights: Array | None = None
    targets: Array | None = None
    ids: Array | None = None


class Evidence(NamedTuple):
    """All that is known of some samples."""

    form: Any
    logged: int = 0  # Repeats count here, and so do samples that are not finite.
    nan: int = 0  # With ids, these two are 0 and the rows tell.
    inf: int = 0
    totals: Floats | None = None  # Of the finite samples, if they have no ids.
    chunks: Sequence[Columns] = ()  # The rows that `layouts` asks for.
    error: str | None = None  # Nothing else is kept then.


class OfSamples(Reducer[Evidence], Generic[Form]):
    """A subclass turns samples into rows, rows into totals, and both into fields."""

    takes_samples = True
    worker_suffixes: ClassVar[tuple[str, ...]] = (":duplicates",)

    @abstractmethod
    def form_of(self, spec: Spec) -> Form: ...

    @abstractmethod
    def load_form(self, data: list[Any]) -> Form:
        """Raises ValueError or TypeError for a form that no call can give."""

    @abstractmethod
    def digest(self, form: Form, samples: Samples) -> Columns:
        """The columns of `layouts`, with "flaw" and any "id". ValueError for bad input."""

    @abstractmethod
    def layouts(self, form: Form, logged: int) -> dict[str, Layout]:
        """The columns that are worth keeping of so many samples. More never need more columns."""

    @abstractmethod
    def report(
        self, form: Form, logged: int, totals: Floats | None, rows: Sequence[Columns], spec: Spec
    ) -> Fields:
        """From the totals, and each worker's rows, of the samples that count."""

    def row_width(self, form: Form) -> int:
        """How many ids a sample weighs against the limit."""
        return 1

    def summarize(self, form: Form, rows: Columns) -> Floats | None:
        """The totals of one or more finite samples."""
        return None

    def add(self, form: Form, totals: Sequence[Floats]) -> Floats:
        return np.asarray(np.sum(totals, axis=0))

    def possible(self, form: Form, totals: Floats, samples: int) -> bool:
        """Whether so many samples could have led to these totals."""
        return False

    def heading(self, form: Form) -> Fields:
        """The fields that stand even beside an error."""
        return {"": None}

    def push(
        self, state: Evidence | None, values: Any, weights: Floats | None, spec: Spec
    ) -> Evidence:
        form = self.form_of(spec)
        try:
            pushed = self._evidence(form, self.digest(form, values))
            state = pushed if state is None else self.combine([state, pushed])
            most = MAX_IDS // self.row_width(form)
            too_many = f"more than {most:,} samples with ids in one flush; flush more often"
            require(not form.has_ids or state.logged <= most, too_many)
        except ValueError as error:
            first = state.error if state else None
            return Evidence(form, error=first or str(error)[:_MAX_ERROR_CHARS])
        return state

    def _evidence(self, form: Form, rows: Columns) -> Evidence:
        logged, nan, inf, totals = length(rows), 0, 0, None
        if not form.has_ids:
            _, nan, inf = np.bincount(rows["flaw"], minlength=3).tolist()
            rows = chosen(rows, rows["flaw"] == FINE)
            totals = self.summarize(form, rows) if length(rows) else None
        kept = {name: narrowed(rows[name]) for name in self._kept(form, logged)}
        return Evidence(form, logged, nan, inf, totals, [kept] if kept else [])

    def _kept(self, form: Form, logged: int) -> dict[str, Layout]:
        return self.layouts(form, logged) | (ID_COLUMNS if form.has_ids else {})

    def problem(self, state: Evidence) -> str | None:
        return state.error

    def disagreement(self, first: Evidence, other: Evidence) -> str | None:
        return form_difference(first.form, other.form)

    def combine(self, flushes: Sequence[Evidence]) -> Evidence:
        if failed := next((each for each in flushes if each.error), None):
            return failed
        form = flushes[0].form
        logged, nan, inf = (sum(each[place] for each in flushes) for place in (1, 2, 3))  # type: ignore[misc]
        names = self._kept(form, logged).keys()
        chunks = [
            chunk if chunk.keys() == names else {name: chunk[name] for name in names}
            for each in flushes
            for chunk in (each.chunks if names else ())
        ]
        totals = self._added(form, [each.totals for each in flushes])
        return Evidence(form, logged, nan, inf, totals, chunks)

    def _added(self, form: Form, totals: Sequence[Floats | None]) -> Floats | None:
        given = [each for each in totals if each is not None]
        return self.add(form, given) if len(given) > 1 else next(iter(given), None)

    def compute(self, parts: Sequence[Evidence], spec: Spec) -> Fields:
        fields = self.across({str(place): part for place, part in enumerate(parts)}, spec)
        fields.pop(":nonfinite_workers", None)
        return fields

    def across(self, parts: Mapping[str, Evidence], spec: Spec) -> Fields:
        form = next(iter(parts.values())).form
        if failed := [worker for worker, part in parts.items() if part.error]:
            others = f" and {len(failed) - 1} more" if len(failed) > 1 else ""
            error = f"worker {failed[0]}{others}: {parts[failed[0]].error}"
            return {**self.heading(form), ":error": error}
        logged = sum(part.logged for part in parts.values())
        names = self._kept(form, logged)
        rows = [
            joined([{name: chunk[name] for name in names} for chunk in part.chunks])
            for part in (parts.values() if names else ())
        ]
        repeats = {}
        if form.has_ids:
            rows = _first_of_each_id(rows)
            repeats[":duplicates"] = logged - sum(map(length, rows))
            flaws = [np.bincount(own["flaw"], minlength=3)[1:].tolist() for own in rows]
            rows = [chosen(own, own["flaw"] == FINE) for own in rows]
            totals = [self.summarize(form, own) for own in rows if length(own)]
        else:
            flaws = [[part.nan, part.inf] for part in parts.values()]
            totals = [part.totals for part in parts.values()]
        fields = self.report(form, logged, self._added(form, totals), rows, spec)
        spoiled = nonfinite_fields(dict(zip(parts, flaws, strict=True)))
        return {"": np.nan, **fields, **repeats, **spoiled} if fields or spoiled else {}

    def dump(self, state: Evidence) -> list[Any]:
        if state.error:
            return [state.form, state.error]
        totals = None if state.totals is None else dump_floats(state.totals)
        columns = dump_columns(joined(state.chunks)) if state.chunks else {}
        return [state.form, state.logged, state.nan, state.inf, totals, columns]

    def load(self, data: Any) -> Evidence:
        is_whole = type(data) is list and len(data) in (2, 6) and type(data[0]) is list
        require(is_whole, "not a state of samples")
        form = self.load_form(data[0])
        require(type(form.has_ids) is bool, "an impossible form")
        if len(data) == 2:
            is_text = type(data[1]) is str and 0 < len(data[1]) <= _MAX_ERROR_CHARS
            require(is_text, "an error that is not short text")
            return Evidence(form, error=data[1])
        _, logged, nan, inf, totals, columns = data
        require(all(is_within(n, 0, MAX_WHOLE) for n in (logged, nan, inf)), "impossible counts")
        require(nan + inf <= (0 if form.has_ids else logged), "impossible counts")
        finite = logged - nan - inf
        if finite and not form.has_ids:
            totals = load_floats(totals)
            with np.errstate(all="ignore"):
                require(self.possible(form, totals, finite), "impossible totals")
        else:
            require(totals is None, "impossible totals")
        rows = load_columns(columns, self._kept(form, logged), finite)
        return Evidence(form, logged, nan, inf, totals, [rows] if rows else [])


def _first_of_each_id(rows: Sequence[Columns]) -> list[Columns]:
    """Each worker's rows, less those whose id a lower worker or an earlier row has."""
    ids = np.concatenate([own["id"] for own in rows])
    is_first = np.zeros(len(ids), dtype=bool)
    is_first[np.unique(ids, return_index=True)[1]] = True
    ends = np.cumsum([length(own) for own in rows])
    return list(map(chosen, rows, np.split(is_first, ends[:-1])))


def flaws_in(*arrays: Array) -> Array:
    """The column "flaw", from arrays that have a row for each sample."""
    flaws = np.zeros(len(arrays[0]), np.uint8)
    if spoiled := [array for array in arrays if not np.isfinite(array).all()]:
        for flaw, has_it in ((INF, np.isinf), (NAN, np.isnan)):
            for array in spoiled:
                flaws[has_it(array).reshape(len(array), -1).any(axis=1)] = flaw
    return flaws


def id_column(samples: Samples) -> Columns:
    return {} if samples.ids is None else {"id": samples.ids.astype(np.int64, copy=False)}


def nonfinite_fields(by_worker: Mapping[str, Sequence[int]]) -> Fields:
    """From each worker's NaNs and infinities, for a reducer that counts them itself."""
    nan, inf = map(sum, zip(*by_worker.values(), strict=True))
    senders = [worker for worker, counts in by_worker.items() if any(counts)]
    fields = {":nan": nan, ":inf": inf, ":nonfinite_workers": senders}
    return {suffix: value for suffix, value in fields.items() if value}


def form_difference(first: Any, other: Any) -> str | None:
    """Such as "num_classes=12 instead of 10"."""
    for name, wanted, given in zip(first._fields, first, other, strict=True):
        if given != wanted:
            if name == "has_ids":
                return "ids=" if given else "no ids="
            return f"{name}={reprlib.repr(given)} instead of {reprlib.repr(wanted)}"
    return None


def is_within(number: Any, low: int, high: int) -> bool:
    return type(number) is int and low <= number <= high
