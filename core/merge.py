"""The snapshots of one iteration, merged into its metrics.

Snapshots are first put in an order that depends only on what they say, so the result is the same
to the byte however they arrived.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runfold.core.names import worker_order
from runfold.core.own_values import OwnValues
from runfold.core.reducers.base import WIRE_FLOAT, Columnar, Fields, Floats, Indexes, Reducer, Spec
from runfold.core.reducers.record import Record, RecordState, merge_records
from runfold.core.wire.snapshot import Snapshot
from runfold.core.wire.table import KeyTable

_Numbers = NDArray[np.int32]


@dataclass
class Merged:
    """One iteration's metrics, before anything from other iterations is added."""

    metrics: dict[str, Fields] = field(default_factory=dict)
    deltas: dict[str, float] = field(default_factory=dict)  # Of the lifetime sums.
    valueless: set[str] = field(default_factory=set)  # Keys of which nothing finite was left.
    conflicts: set[str] = field(default_factory=set)

    def fields(self) -> dict[str, Any]:
        return {k + suffix: v for k, fields in self.metrics.items() for suffix, v in fields.items()}


def merge(snapshots: Iterable[Snapshot], own: OwnValues | None = None) -> Merged:
    """`own`, if given, gets each worker's own values on the way."""
    merged = Merged()
    ordered = sorted(snapshots, key=_order)
    if len({snapshot.header.worker for snapshot in ordered}) < len(ordered):
        ordered = _drop_replaced(ordered)
    ordered = _drop_conflicting(ordered, merged.conflicts)
    with np.errstate(all="ignore"):  # A total may overflow; it then shows as inf.
        _Merger(ordered, merged, own).run()
    drop_shadowed(merged)
    return merged


def drop_shadowed(merged: Merged) -> None:
    """Where a key equals another's derived field, the derived field stands."""
    for key in sorted(key for key in merged.metrics if ":" in key):
        base, _, suffix = key.rpartition(":")
        if f":{suffix}" in merged.metrics.get(base, ()):
            merged.conflicts.add(key)
            del merged.metrics[key]


def _order(snapshot: Snapshot) -> tuple[Any, ...]:
    header = snapshot.header
    return worker_order(header.worker), header.started, header.process, header.seq


def _drop_replaced(ordered: list[Snapshot]) -> list[Snapshot]:
    """What a process sends for a key replaces what earlier processes of its worker sent."""
    kept: list[Snapshot] = []
    later: list[Snapshot] = []  # This worker's snapshots after the current one.
    replaced: set[str] = set()
    for snapshot in reversed(ordered):
        if not later or later[-1].header.worker != snapshot.header.worker:
            later, replaced = [], set()
        elif later[-1].header.process != snapshot.header.process:
            replaced.update(*(each.keys() for each in later))
            later = []
        later.append(snapshot)
        kept.append(snapshot.without(replaced) if replaced else snapshot)
    return kept[::-1]


def _drop_conflicting(ordered: list[Snapshot], conflicts: set[str]) -> list[Snapshot]:
    """Where workers disagree on a key's reducer, the lowest worker's stands."""
    tables = dict.fromkeys(snapshot.table for snapshot in ordered)
    if len(tables) == 1:
        return ordered
    chosen: dict[str, str] = {}
    losers = {}
    for table in tables:
        lost = {
            k for k, name in table.reducer_names().items() if chosen.setdefault(k, name) != name
        }
        if lost:
            losers[table] = lost
            conflicts |= lost
    return [each.without(losers[each.table]) if each.table in losers else each for each in ordered]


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


@dataclass
class _Stack:
    """One columnar reducer's states, from all the snapshots that share a key table.

    `states` has a row for each of the reducer's columns. Along a row come all snapshots' states for
    the first key, then those for the second, and so on.
    """

    keys: Sequence[str]
    states: Floats
    places: Sequence[int]  # The position of each of those snapshots among all snapshots.
    workers: _Numbers  # The sender of each, as its position in worker order.


class _Merger:
    """Merges ordered snapshots that agree on every key's reducer."""

    def __init__(self, ordered: Sequence[Snapshot], merged: Merged, own: OwnValues | None) -> None:
        self._ordered = ordered
        self._own = own
        self._merged = merged
        self._workers = [snapshot.header.worker for snapshot in ordered]
        numbers = {worker: number for number, worker in enumerate(dict.fromkeys(self._workers))}
        self._names = list(numbers)
        self._numbers = np.array([numbers[worker] for worker in self._workers], dtype=np.int32)
        self._places: dict[KeyTable, list[int]] = defaultdict(list)
        for place, snapshot in enumerate(ordered):
            self._places[snapshot.table].append(place)
        self._timed = frozenset[str]().union(*(table.timed for table in self._places))

    def run(self) -> None:
        """Records come last, because their fields give way to keys logged in any other way."""
        if self._own:
            self._own.workers = self._names
            for snapshot in self._ordered:
                self._own.add_spoiler(snapshot.header.worker, snapshot.nonfinite)
        for columnar, stacks in self._stacks().items():
            self._merge_columns(columnar, stacks)
        sent: dict[tuple[str, Reducer[Any]], list[tuple[str, Any]]] = defaultdict(list)
        for worker, snapshot in zip(self._workers, self._ordered, strict=True):
            for index, entry in enumerate(snapshot.table.others):
                sent[entry].append((worker, snapshot.states[index]))
        asked: dict[str, set[float]] = defaultdict(set)
        for table in self._places:
            for key, percentiles in table.percentiles.items():
                asked[key].update(percentiles)
        for (key, reducer), flushes in sent.items():
            if not isinstance(reducer, Record):
                spec = Spec(reducer.name, tuple(sorted(asked[key])))
                agreeing, problem = _agreeing(reducer, flushes)
                self._merge_key(key, reducer, spec, _parts(reducer, agreeing))
                if problem:
                    self._merged.conflicts.add(key)
                    self._merged.metrics[key].setdefault(":error", f"key {key!r}: {problem}")
        spoiled = ((s.header.worker, s.nonfinite) for s in self._ordered if s.nonfinite)
        _note_nonfinite(spoiled, self._merged)
        for (_, reducer), flushes in sent.items():
            if isinstance(reducer, Record):
                self._merge_records(_parts(reducer, flushes))

    def _stacks(self) -> dict[Columnar, list[_Stack]]:
        stacks = defaultdict(list)
        for table, places in self._places.items():
            joined = b"".join([self._ordered[place].columns for place in places])
            floats = np.frombuffer(joined, WIRE_FLOAT).reshape(len(places), table.width)
            workers = self._numbers[places]
            for reducer, keys, start, stop in table.blocks:
                states = floats[:, start:stop].T.reshape(len(reducer.columns), -1)
                stacks[reducer].append(_Stack(keys, states, places, workers))
        return stacks

    def _merge_columns(self, reducer: Columnar, stacks: Sequence[_Stack]) -> None:
        keys, states, workers, bounds = _by_key(stacks)
        if len(self._names) < len(self._ordered):  # Some worker flushed more than once.
            # Pool each worker's flushes first. A part begins where the worker or the key changes.
            begins = np.concatenate(([True], workers[1:] != workers[:-1]))
            begins[bounds[:-1]] = True
            parts = np.flatnonzero(begins)
            states, workers = reducer.pool(states, parts), workers[parts]
            bounds = parts.searchsorted(bounds)
        fields = reducer.fields(states, bounds[:-1])
        metrics = self._merged.metrics
        rows: list[Fields] = [{} for _ in keys]
        for suffix, column in fields.items():
            for row, value in zip(rows, column, strict=True):
                if value is not None:
                    row[suffix] = value
        metrics.update(zip(keys, rows, strict=True))
        if self._own:
            self._own.add_numbers(keys, bounds, workers, reducer.own_values(states))
        if reducer.accumulates:
            self._merged.deltas.update(zip(keys, fields[""], strict=True))
        for number, key in enumerate(keys if self._timed else ()):
            if key in self._timed:
                span = slice(*bounds[number : number + 2])
                own = reducer.own_values(states[:, span]).tolist()
                names = [self._names[worker] for worker in workers[span].tolist()]
                metrics[key].update(_straggler(names, own))

    def _merge_key(
        self, key: str, reducer: Reducer[Any], spec: Spec, parts: Mapping[str, Any]
    ) -> None:
        fields = self._merged.metrics[key] = reducer.compute(list(parts.values()), spec)
        fields.update(reducer.name_workers(parts))
        if reducer.accumulates:
            self._merged.deltas[key] = fields[""]
        if self._own or key in self._timed:
            own = [fields[""]] if len(parts) == 1 else []
            own = own or [reducer.own_value(part, spec) for part in parts.values()]
            if self._own:
                self._own.add(key, dict(zip(parts, own, strict=True)))
            if key in self._timed:
                fields.update(_straggler(list(parts), own))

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


def _agreeing(
    reducer: Reducer[Any], flushes: Sequence[tuple[str, Any]]
) -> tuple[Sequence[tuple[str, Any]], str | None]:
    """Those that can merge with the lowest worker's first, and why any others can't."""
    if type(reducer).disagreement is Reducer.disagreement:  # Spares most keys a call a worker.
        return flushes, None
    lowest, first = flushes[0]
    agreeing, odd = [], {}
    for worker, state in flushes:
        if what := reducer.disagreement(first, state):
            odd[worker] = what
        else:
            agreeing.append((worker, state))
    if not odd:
        return flushes, None
    worker, what = next(iter(odd.items()))
    more = f", as are {len(odd) - 1} more" if len(odd) > 1 else ""
    return agreeing, f"unlike worker {lowest}, worker {worker} has {what} and is left out{more}"


def _parts(reducer: Reducer[Any], flushes: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    """Each worker's part, from its flushes in order."""
    parts = dict(flushes)
    if len(parts) == len(flushes):
        return parts
    by_worker = groupby(flushes, key=lambda flush: flush[0])
    return {worker: reducer.combine([state for _, state in own]) for worker, own in by_worker}


def _by_key(stacks: Sequence[_Stack]) -> tuple[Sequence[str], Floats, _Numbers, Indexes]:
    """The keys; all states by key and then snapshot; each one's worker; where each key's begin."""
    workers = [stack.workers[None].repeat(len(stack.keys), 0).ravel() for stack in stacks]
    if len(stacks) == 1:
        (stack,) = stacks
        bounds = np.arange(len(stack.keys) + 1) * len(stack.places)
        return stack.keys, np.ascontiguousarray(stack.states), workers[0], bounds
    numbers: dict[str, int] = {}
    key_numbers = np.concatenate(
        [
            np.repeat([numbers.setdefault(key, len(numbers)) for key in s.keys], len(s.places))
            for s in stacks
        ]
    )
    places = np.concatenate([np.tile(stack.places, len(stack.keys)) for stack in stacks])
    order = np.lexsort((places, key_numbers))
    states = np.concatenate([stack.states for stack in stacks], axis=1).take(order, axis=1)
    bounds = key_numbers[order].searchsorted(np.arange(len(numbers) + 1))
    return list(numbers), states, np.concatenate(workers)[order], bounds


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
