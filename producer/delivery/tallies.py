"""Entries reduced to a running state for each key. Only the packer's thread comes here."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, groupby
from operator import itemgetter
from typing import Any

import numpy as np

from runfold.core.numbers import weights_for
from runfold.core.reducers import REDUCERS
from runfold.core.reducers.base import Columnar, Floats, Spec
from runfold.core.reducers.samples import Samples
from runfold.core.stored.text import render
from runfold.core.tally import Tally
from runfold.core.wire.snapshot import Body
from runfold.producer.batches import Chunk, LoggedKey, Promise, Reduced, as_array
from runfold.producer.warner import Warner

NO_VALUE: Any = object()

_WORTH_JOINING = 20_000  # Values. In a larger chunk, NumPy's cost for each call is hidden.

Taken = list[tuple[LoggedKey, Any]]  # Keys, each with at least one entry.


@dataclass(slots=True)
class _Running:
    """What is kept of one key."""

    logged: LoggedKey
    _tally: Tally
    flushed_at: float | None = None  # By the monotonic clock.
    lifetime: float = 0.0  # All that it has flushed, if its reducer accumulates.

    @property
    def tally(self) -> Tally:
        self._tally.spec = self.logged.spec  # A later call may have made it a timer, for one.
        return self._tally


class Tallies:
    """Each key's state since the last flush, and what of it outlasts a flush."""

    def __init__(self, warn: Warner) -> None:
        self._warn = warn
        self._made_at = time.monotonic()
        self._running: dict[str, _Running] = {}
        # The keys that go into the next snapshot, and whether each has changed since the last.
        self._due: dict[str, bool] = {}

    @property
    def has_unflushed(self) -> bool:
        return any(self._due.values())

    def fold(self, taken: Taken) -> None:
        for logged, entries in taken:
            if (running := self._running.get(logged.key)) is None:
                running = self._running[logged.key] = _Running(logged, Tally(logged.spec))
            self._due[logged.key] = True
            tally = running.tally
            if tally.reducer.takes_items:
                texts = [e if type(e) is str else render(e.values.as_item()) for e in entries]
                tally.push_items(texts)
            elif tally.reducer.takes_samples:
                for samples in _as_samples(entries):
                    tally.push_samples(samples)
            elif isinstance(entries, np.ndarray):
                tally.push_numbers(entries)
            elif logged.mixed:
                _push_mixed(tally, entries)
            else:
                tally.push_numbers(as_array(entries))

    def flush(self, taken: Taken, wall_time: float, monotonic_time: float, last: bool) -> Body:
        """Everything since the previous flush. The `last` one leaves out what has not changed."""
        body = Body()
        alike: dict[Spec | None, Taken] = defaultdict(list)
        is_due = self._due.__contains__
        specs = [None if each.mixed or is_due(each.key) else each.spec for each, _ in taken]
        for spec, neighbours in groupby(zip(specs, taken, strict=True), itemgetter(0)):
            alike[spec] += map(itemgetter(1), neighbours)  # Hashing each key's spec would be slow.
        for spec, group in alike.items():
            if spec is None or not _add_in_bulk(spec, group, body):
                self.fold(group)
        due, self._due = self._due, {}
        for key, has_changed in due.items():
            running = self._running[key]
            if running.tally.reducer.carries_over:
                self._due[key] = False
            # Other workers may have nothing left at close. Alone, an old EMA would stand for all.
            if has_changed or not last:
                self._add(running, body, wall_time, monotonic_time)
        return body

    def discard_unflushed(self) -> None:
        for running in self._running.values():
            running.tally.clear()
        self._due = {
            k: False for k, each in self._running.items() if each.tally.reducer.carries_over
        }

    def own_value(self, key: str) -> Any:
        """The key's value so far, or NO_VALUE."""
        if (running := self._running.get(key)) is None:
            return NO_VALUE
        tally = running.tally
        with np.errstate(all="ignore"):
            state = tally.state()
            if state is not None and (problem := tally.reducer.problem(state)):
                raise ValueError(f"key {key!r}: {problem}")
            value = NO_VALUE if state is None else tally.reducer.own_value(state, tally.spec)
        if tally.reducer.accumulates and running.flushed_at is not None:
            return running.lifetime + (0.0 if state is None else value)
        return math.nan if state is None and (tally.nan or tally.inf) else value

    def carried_over(self) -> Iterator[tuple[str, Spec, Any]]:
        """The key, spec and state of each tally that outlasts a flush."""
        for key, running in self._running.items():
            tally = running.tally
            if tally.reducer.carries_over and (state := tally.state()) is not None:
                yield key, tally.spec, state

    def restore(self, states: Iterable[tuple[LoggedKey, Any]]) -> None:
        for logged, state in states:
            self._running[logged.key] = _Running(logged, Tally(logged.spec, state))
            self._due[logged.key] = False

    def _add(self, running: _Running, body: Body, wall_time: float, monotonic_time: float) -> None:
        tally = running.tally
        since = self._made_at if running.flushed_at is None else running.flushed_at
        # Two threads that flush at once may read the clock in one order and queue in the other.
        state = tally.state(wall_time, abs(monotonic_time - since))
        body.add(running.logged.key, tally.spec, state, tally.nan, tally.inf)
        if state is not None:
            running.flushed_at = monotonic_time
            if problem := tally.reducer.problem(state):
                key = running.logged.key
                self._warn(f"input {key}", f"key {key!r} has no value in this flush: {problem}")
            if tally.reducer.accumulates:
                running.lifetime += tally.reducer.own_value(state, tally.spec)
        tally.clear()


def _add_in_bulk(spec: Spec, taken: Taken, body: Body) -> bool:
    """Reduces many keys with a few array operations, if they need no memory and are all finite."""
    reducer = REDUCERS[spec.reduce]
    has_memory = spec.window or spec.with_throughput or reducer.accumulates or reducer.carries_over
    if has_memory or not isinstance(reducer, Columnar):
        return False
    keys, entries = zip(*taken, strict=True)
    values = as_array(list(chain.from_iterable(entries)))
    if not np.isfinite(values).all():
        return False
    starts = np.array([0, *accumulate(map(len, entries[:-1]))])
    states = reducer.pool(reducer.lift(values, None), starts)
    body.add_columns([logged.key for logged in keys], spec, states)
    return True


def _as_samples(chunks: Sequence[Chunk]) -> Iterator[Samples]:
    """In their order, with small neighbours as one."""
    for is_small, run in groupby(chunks, lambda chunk: chunk.values.size < _WORTH_JOINING):
        each = map(_samples_in, run)
        if is_small:
            parts = zip(*each, strict=True)
            yield Samples(*(None if part[0] is None else np.concatenate(part) for part in parts))  # type: ignore[arg-type]
        else:
            yield from each


def _samples_in(chunk: Chunk) -> Samples:
    values, weights, targets, ids = (
        part if part is None or isinstance(part, np.ndarray) else part.as_item() for part in chunk
    )
    if ids is not None:  # Of one type, since NumPy would join an int64 and a float as floats.
        ids = ids.astype(np.int64, copy=False)
    if ids is not None and targets is None:
        weights = weights_for(len(ids), np.ones(1) if weights is None else weights)
    return Samples(values, weights, targets, ids)  # type: ignore[arg-type]


def _push_mixed(tally: Tally, entries: Sequence[Any]) -> None:
    if pieces := list(_pieces(entries, tally)):
        tally.push_numbers(*_joined(pieces))


def _pieces(entries: Sequence[Any], tally: Tally) -> Iterator[tuple[Floats, Floats | None]]:
    """The values and their weights. What is reduced already goes straight to the tally."""
    for kind, run in groupby(entries, type):
        if kind is float:
            yield as_array(list(run)), None
        elif kind is tuple:
            values, weights = zip(*run, strict=True)
            yield as_array(values), as_array(weights)
        elif kind is Reduced:
            tally.push_state(tally.reducer.combine([entry.state for entry in run]))
        else:
            for chunk in run:
                floats = _read(chunk.values)
                given = chunk.weights is not None
                yield floats, weights_for(len(floats), _read(chunk.weights)) if given else None


def _read(part: Floats | Promise) -> Floats:
    return part if isinstance(part, np.ndarray) else part.read()


def _joined(pieces: Sequence[tuple[Floats, Floats | None]]) -> tuple[Floats, Floats | None]:
    if len(pieces) == 1:
        return pieces[0]
    values = np.concatenate([values for values, _ in pieces])
    if all(weights is None for _, weights in pieces):
        return values, None
    return values, np.concatenate([np.ones(len(v)) if w is None else w for v, w in pieces])
