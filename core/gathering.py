"""The states in one iteration's snapshots, gathered by key for their reducers.

Snapshots are first put in an order that depends only on what they say, so the result is the same
to the byte however they arrived.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runfold.core.names import worker_order
from runfold.core.own_values import OwnValues
from runfold.core.reducers.base import WIRE_FLOAT, Columnar, Floats, Indexes, Reducer
from runfold.core.wire.snapshot import Snapshot
from runfold.core.wire.table import KeyTable

_Numbers = NDArray[np.int32]


class Totals(NamedTuple):
    """What `Columnar.over_workers` gave for a reducer's keys: a column for each."""

    keys: Sequence[str]
    columns: Floats


@dataclass
class Gathered:
    """All that a merge needs of its snapshots. Whatever lists workers is in their order."""

    totals: dict[Columnar, Totals] = field(default_factory=dict)
    flushes: dict[tuple[str, Reducer[Any]], list[tuple[str, Any]]] = field(default_factory=dict)
    percentiles: dict[str, set[float]] = field(default_factory=dict)  # That anyone asks for.
    # Of each timed key. The workers' own values are here only if its reducer is columnar.
    seconds: dict[str, dict[str, float]] = field(default_factory=dict)
    nonfinite: list[tuple[str, Mapping[str, Sequence[int]]]] = field(default_factory=list)
    conflicts: set[str] = field(default_factory=set)

    def reducer_names(self) -> dict[str, str]:
        names = {key: reducer.name for reducer, own in self.totals.items() for key in own.keys}
        return names | {key: reducer.name for key, reducer in self.flushes}

    def keys(self) -> set[str]:
        return set(self.reducer_names()).union(*(counts for _, counts in self.nonfinite))

    def condensed(self) -> "Gathered":
        """With the workers' states joined, wherever a reducer can do without each one's."""
        flushes = dict(self.flushes)
        for (key, reducer), own in self.flushes.items():
            if key not in self.seconds and agreeing(reducer, own)[1] is None:
                fewer = reducer.condense(parts_of(reducer, own))
                flushes[key, reducer] = _by_worker(fewer.items()) if fewer else own
        return replace(self, flushes=flushes)


def gather(
    snapshots: Iterable[Snapshot], own: OwnValues | None = None, earlier: Gathered | None = None
) -> Gathered:
    """`own` gets the workers' own values of the columnar keys.

    `earlier` is of other snapshots, among which no worker has a key that it has in these.
    """
    gathered = Gathered()
    ordered = sorted(snapshots, key=_order)
    if len({snapshot.header.worker for snapshot in ordered}) < len(ordered):
        ordered = _drop_replaced(ordered)
    chosen = earlier.reducer_names() if earlier else {}
    ordered = _drop_conflicting(ordered, chosen, gathered.conflicts)
    gathered.seconds = {key: {} for key in earlier.seconds} if earlier else {}
    _Gatherer(ordered, gathered, own).run()
    return _joined(earlier, gathered) if earlier else gathered


def agreeing(
    reducer: Reducer[Any], flushes: Sequence[tuple[str, Any]]
) -> tuple[Sequence[tuple[str, Any]], str | None]:
    """Those that can merge with the lowest worker's first, and why any others can't."""
    if type(reducer).disagreement is Reducer.disagreement:  # Spares most keys a call a worker.
        return flushes, None
    lowest, first = flushes[0]
    alike, odd = [], {}
    for worker, state in flushes:
        if what := reducer.disagreement(first, state):
            odd[worker] = what
        else:
            alike.append((worker, state))
    if not odd:
        return flushes, None
    worker, what = next(iter(odd.items()))
    more = f", as are {len(odd) - 1} more" if len(odd) > 1 else ""
    return alike, f"unlike worker {lowest}, worker {worker} has {what} and is left out{more}"


def parts_of(reducer: Reducer[Any], flushes: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    """Each worker's part, from its flushes in order."""
    parts = dict(flushes)
    if len(parts) == len(flushes):
        return parts
    by_worker = groupby(flushes, key=lambda flush: flush[0])
    return {worker: reducer.combine([state for _, state in own]) for worker, own in by_worker}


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


def _drop_conflicting(
    ordered: list[Snapshot], chosen: dict[str, str], conflicts: set[str]
) -> list[Snapshot]:
    """Where workers disagree on a key's reducer, the one `chosen` or else the lowest's stands."""
    tables = dict.fromkeys(snapshot.table for snapshot in ordered)
    if len(tables) == 1 and not chosen:
        return ordered
    losers = {}
    for table in tables:
        lost = {
            k for k, name in table.reducer_names().items() if chosen.setdefault(k, name) != name
        }
        if lost:
            losers[table] = lost
            conflicts |= lost
    return [each.without(losers[each.table]) if each.table in losers else each for each in ordered]


def _by_worker(*lists: Iterable[tuple[str, Any]]) -> list[tuple[str, Any]]:
    return sorted((pair for each in lists for pair in each), key=lambda pair: worker_order(pair[0]))


def _joined(earlier: Gathered, later: Gathered) -> Gathered:
    joined = Gathered(earlier.totals | later.totals, conflicts=earlier.conflicts | later.conflicts)
    for reducer in earlier.totals.keys() & later.totals.keys():
        both = earlier.totals[reducer], later.totals[reducer]
        stacks = [_Stack(*each, [n], np.array([n], np.int32)) for n, each in enumerate(both)]
        keys, columns, _, bounds = _by_key(stacks)
        joined.totals[reducer] = Totals(keys, reducer.join(columns, bounds[:-1]))
    for entry in earlier.flushes | later.flushes:
        joined.flushes[entry] = _by_worker(*(e.flushes.get(entry, ()) for e in (earlier, later)))
    for key in earlier.percentiles | later.percentiles:
        joined.percentiles[key] = {p for e in (earlier, later) for p in e.percentiles.get(key, ())}
    untimed = earlier.reducer_names().keys() - earlier.seconds.keys()
    for key in later.seconds.keys() - untimed:  # Without everyone's time, nobody is the slowest.
        seconds = earlier.seconds.get(key, {}).items(), later.seconds[key].items()
        joined.seconds[key] = dict(_by_worker(*seconds))
    joined.nonfinite = _by_worker(earlier.nonfinite, later.nonfinite)
    return joined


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


class _Gatherer:
    """Gathers ordered snapshots that agree on every key's reducer."""

    def __init__(
        self, ordered: Sequence[Snapshot], gathered: Gathered, own: OwnValues | None
    ) -> None:
        self._ordered = ordered
        self._own = own
        self._gathered = gathered
        self._workers = [snapshot.header.worker for snapshot in ordered]
        numbers = {worker: number for number, worker in enumerate(dict.fromkeys(self._workers))}
        self._names = list(numbers)
        self._numbers = np.array([numbers[worker] for worker in self._workers], dtype=np.int32)
        self._places: dict[KeyTable, list[int]] = defaultdict(list)
        for place, snapshot in enumerate(ordered):
            self._places[snapshot.table].append(place)

    def run(self) -> None:
        gathered = self._gathered
        gathered.nonfinite = [(s.header.worker, s.nonfinite) for s in self._ordered if s.nonfinite]
        for table in self._places:
            gathered.seconds |= {key: {} for key in table.timed}
            for key, percentiles in table.percentiles.items():
                gathered.percentiles.setdefault(key, set()).update(percentiles)
        if self._own:
            self._own.workers = self._names
            for worker, keys in gathered.nonfinite:
                self._own.add_spoiler(worker, keys)
        for reducer, stacks in self._stacks().items():
            gathered.totals[reducer] = self._total(reducer, stacks)
        for worker, snapshot in zip(self._workers, self._ordered, strict=True):
            for index, entry in enumerate(snapshot.table.others):
                gathered.flushes.setdefault(entry, []).append((worker, snapshot.states[index]))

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

    def _total(self, reducer: Columnar, stacks: Sequence[_Stack]) -> Totals:
        keys, states, workers, bounds = _by_key(stacks)
        if len(self._names) < len(self._ordered):  # Some worker flushed more than once.
            # Pool each worker's flushes first. A part begins where the worker or the key changes.
            begins = np.concatenate(([True], workers[1:] != workers[:-1]))
            begins[bounds[:-1]] = True
            parts = np.flatnonzero(begins)
            states, workers = reducer.pool(states, parts), workers[parts]
            bounds = parts.searchsorted(bounds)
        if self._own:
            self._own.add_numbers(keys, bounds, workers, reducer.own_values(states))
        seconds = self._gathered.seconds
        for number, key in enumerate(keys if seconds else ()):
            if key in seconds:
                span = slice(*bounds[number : number + 2])
                names = [self._names[worker] for worker in workers[span].tolist()]
                own = reducer.own_values(states[:, span]).tolist()
                seconds[key] = dict(zip(names, own, strict=True))
        return Totals(keys, reducer.over_workers(states, bounds[:-1]))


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
