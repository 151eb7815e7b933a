"""The snapshots of one iteration, merged into its metrics."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import numpy as np

from runfold.core.gathering import Gathered, Totals, agreeing, gather, parts_of
from runfold.core.own_values import ALL_UP_TO, OwnValues
from runfold.core.reducers.base import Columnar, Fields, Reducer, Spec
from runfold.core.reducers.record import Record, RecordState, merge_records
from runfold.core.stored.matrix import expanded
from runfold.core.wire.snapshot import Snapshot


@dataclass
class Merged:
    """One iteration's metrics, before anything from other iterations is added."""

    metrics: dict[str, Fields] = field(default_factory=dict)
    deltas: dict[str, float] = field(default_factory=dict)  # Of the lifetime sums.
    valueless: set[str] = field(default_factory=set)  # Keys of which nothing finite was left.
    conflicts: set[str] = field(default_factory=set)

    def fields(self) -> dict[str, Any]:
        metrics = self.metrics.items()
        return {k + suffix: expanded(v) for k, fields in metrics for suffix, v in fields.items()}


def merge(snapshots: Iterable[Snapshot], own: OwnValues | None = None) -> Merged:
    """`own`, if given, gets each worker's own values on the way."""
    with np.errstate(all="ignore"):  # A total may overflow; it then shows as inf.
        return _Merger(gather(snapshots, own), own).run()


def merge_onto(earlier: Gathered, snapshots: Iterable[Snapshot]) -> Merged:
    """As `merge` of these and the earlier snapshots together, but for the rounding of sums."""
    with np.errstate(all="ignore"):
        return _Merger(gather(snapshots, earlier=earlier), None).run()


def drop_shadowed(merged: Merged) -> None:
    """Where a key equals another's derived field, the derived field stands."""
    for key in sorted(key for key in merged.metrics if ":" in key):
        base, _, suffix = key.rpartition(":")
        if f":{suffix}" in merged.metrics.get(base, ()):
            merged.conflicts.add(key)
            del merged.metrics[key]


def _note_nonfinite(
    by_worker: Iterable[tuple[str, Mapping[str, Sequence[int]]]], merged: Merged
) -> None:
    senders = defaultdict(list)
    for worker, nonfinite in by_worker:
        for key, (nan, inf) in nonfinite.items():
            senders[key].append((worker, nan, inf))
    for key, rows in senders.items():
        if key not in merged.metrics:
            merged.metrics[key] = {"": math.nan}
            merged.valueless.add(key)
        workers, nans, infs = zip(*rows, strict=True)
        counts = {":nan": sum(nans), ":inf": sum(infs)}
        merged.metrics[key].update({suffix: count for suffix, count in counts.items() if count})
        merged.metrics[key][":nonfinite_workers"] = list(dict.fromkeys(workers))


class _Merger:
    """Has each key's reducer make its fields."""

    def __init__(self, gathered: Gathered, own: OwnValues | None) -> None:
        self._gathered = gathered
        self._own = own
        self._merged = Merged(conflicts=set(gathered.conflicts))
        self._timed = gathered.seconds
        self._evaluations: dict[str, dict[str, Fields]] = {}  # Key → each worker's own fields.

    def run(self) -> Merged:
        """Records and subkeys come last, because they give way to keys logged in any other way."""
        gathered, merged = self._gathered, self._merged
        for columnar, totals in gathered.totals.items():
            self._merge_columns(columnar, totals)
        for (key, reducer), flushes in gathered.flushes.items():
            if not isinstance(reducer, Record):
                spec = Spec(reducer.name, tuple(sorted(gathered.percentiles.get(key, ()))))
                self._merge_key(key, reducer, spec, flushes)
        _note_nonfinite(gathered.nonfinite, merged)
        for key, own in self._evaluations.items():
            self._split_subkeys(key, own)
        for (_, reducer), flushes in gathered.flushes.items():
            if isinstance(reducer, Record):
                self._merge_records(parts_of(reducer, flushes))
        drop_shadowed(merged)
        return merged

    def _merge_columns(self, reducer: Columnar, totals: Totals) -> None:
        keys, fields, metrics = totals.keys, reducer.fields(totals.columns), self._merged.metrics
        rows: list[Fields] = [{} for _ in keys]
        for suffix, column in fields.items():
            for row, value in zip(rows, column, strict=True):
                if value is not None:
                    row[suffix] = value
        metrics.update(zip(keys, rows, strict=True))
        if reducer.accumulates:
            self._merged.deltas.update(zip(keys, fields[""], strict=True))
        for key in self._timed.keys() & keys if self._timed else ():
            seconds = self._timed[key]
            metrics[key].update(_straggler(list(seconds), list(seconds.values())))

    def _merge_key(
        self, key: str, reducer: Reducer[Any], spec: Spec, flushes: Sequence[tuple[str, Any]]
    ) -> None:
        alike, disagreement = agreeing(reducer, flushes)
        parts = parts_of(reducer, alike)
        fields = reducer.across(parts, spec)
        if disagreement:
            self._merged.conflicts.add(key)
        if not fields:  # A state of no samples at all.
            return
        self._merged.metrics[key] = fields
        if error := fields.get(":error", disagreement):
            fields[":error"] = f"key {key!r}: {error}"
        if reducer.accumulates:
            self._merged.deltas[key] = fields[""]
        if self._own and ":nonfinite_workers" in fields:
            for worker in fields[":nonfinite_workers"]:
                self._own.add_spoiler(worker, [key])
        if reducer.subkeys:
            self._evaluations[key] = _own_fields(reducer, spec, parts, fields) if self._own else {}
        elif self._own or key in self._timed:
            own = [fields[""]] if len(parts) == 1 else []
            own = own or [reducer.own_value(part, spec) for part in parts.values()]
            if self._own:
                self._own.add(key, dict(zip(parts, own, strict=True)))
            if key in self._timed:
                fields.update(_straggler(list(parts), own))

    def _split_subkeys(self, key: str, own: Mapping[str, Fields]) -> None:
        """Makes a key of each "/NAME" among this key's fields, with its "/NAME:kind"."""
        metrics, by_name = self._merged.metrics, defaultdict[str, Fields](dict)
        for suffix in [suffix for suffix in metrics[key] if suffix[:1] == "/"]:
            name, colon, rest = suffix.partition(":")
            by_name[name][colon + rest] = metrics[key].pop(suffix)
        # A worker may have a metric that all together leave out.
        alone = (s.partition(":")[0] for fields in own.values() for s in fields if s[:1] == "/")
        names = dict.fromkeys([*by_name, *alone])
        taken = {name for name in names if key + name in metrics}
        self._merged.conflicts |= {key + name for name in taken if name in by_name}
        metrics.update({key + name: each for name, each in by_name.items() if name not in taken})
        for name in ("", *names) if self._own else ():
            values = {worker: fields[name] for worker, fields in own.items() if name in fields}
            if self._own and values and name not in taken:
                self._own.add(key + name, values)

    def _merge_records(self, parts: Mapping[str, RecordState]) -> None:
        """Gives each of a record's fields a key, unless that key was logged in another way."""
        merged = self._merged
        values, conflicts = merge_records(list(parts.values()))
        own = Merged({name: {"": value} for name, value in values.items()})
        _note_nonfinite(((worker, part.nonfinite) for worker, part in parts.items()), own)
        taken = own.metrics.keys() & merged.metrics.keys()
        merged.metrics.update({k: fields for k, fields in own.metrics.items() if k not in taken})
        merged.valueless |= own.valueless - taken
        merged.conflicts |= conflicts | taken
        if self._own:
            by_key: dict[str, dict[str, Any]] = defaultdict(dict)
            for worker, part in parts.items():
                self._own.add_spoiler(worker, part.nonfinite.keys() - taken)
                for name, value in merge_records([part])[0].items():
                    by_key[name][worker] = value
            for name in by_key.keys() - taken:
                self._own.add(name, by_key[name])


def _own_fields(
    reducer: Reducer[Any], spec: Spec, parts: Mapping[str, Any], together: Fields
) -> dict[str, Fields]:
    """Of each worker alone. Of very many, only the numbers, which are all that can be ranked."""
    own = {}
    for worker, part in parts.items():
        fields = together if len(parts) == 1 else reducer.compute([part], spec)
        own[worker] = {
            suffix: value
            for suffix, value in fields.items()
            if len(parts) <= ALL_UP_TO or type(value) in (int, float, str)
        }
    return own


def _straggler(workers: Sequence[str], seconds: Sequence[Any]) -> Fields:
    # A timed key may hold items, among them an int too large for a float.
    are_times = all(type(value) in (float, int) and abs(value) < 1e300 for value in seconds)
    if len(workers) < 2 or not are_times:
        return {}
    longest, typical = max(seconds), median(seconds)
    fields: Fields = {":slowest": workers[seconds.index(longest)]}
    if typical > 0:
        fields[":skew"] = longest / typical
    return fields
