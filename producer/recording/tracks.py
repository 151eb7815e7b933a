"""A key's logged values, as they wait to be reduced."""

import struct
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from runfold.core.numbers import weights_for
from runfold.core.options import Options
from runfold.core.reducers.base import Columnar, Floats, Spec
from runfold.core.stored.text import render
from runfold.core.tally import Tally
from runfold.producer.recording.tensors import Promise

FOLD_AT = 8192  # Entries. Enough to hide NumPy's cost per call, and few enough to stay in cache.


class Chunk(NamedTuple):
    """An entry for values that came as an array, or that are still on a device."""

    values: Floats | Promise
    weights: Floats | Promise | None


class Track:
    """Any thread appends to `entries` without a lock; the list is emptied but never replaced.

    An entry is a float, a `(value, weight)` tuple, a `Chunk`, or an item's text. `tally` belongs to
    whoever holds the packer's lock.
    """

    __slots__ = (
        "accepted",
        "bulk",
        "entries",
        "fast",
        "flushed_at",
        "has_promises",
        "key",
        "lifetime",
        "mixed",
        "reduce",
        "restored",
        "takes_items",
        "tally",
    )

    def __init__(self, key: str, spec: Spec) -> None:
        self.key = key
        self.reduce = spec.reduce
        self.entries: list[Any] = []
        self.accepted: tuple[Any, ...] = ()  # The last call's options, which need no second check.
        self.restored = False  # Its spec came from a checkpoint, and gives way to a call's.
        self.start(spec)

    def start(self, spec: Spec) -> None:
        self.entries.clear()
        self.tally = Tally(spec)
        self.takes_items = self.tally.reducer.takes_items
        # A value of this type can be appended as it is. None sends every value the slow way.
        self.fast: type | None = None if self.takes_items else float
        # These two are set before the entry is appended, and stay set.
        self.mixed = False  # An entry may be something other than a float.
        self.has_promises = False
        self.flushed_at: float | None = None
        self.lifetime = 0.0  # All that it has flushed, if its reducer accumulates.
        self.set_spec(spec)

    def set_spec(self, spec: Spec) -> None:
        self.tally.spec = spec
        reducer = self.tally.reducer
        plain = isinstance(reducer, Columnar) and not reducer.carries_over
        has_memory = spec.window or spec.with_throughput or reducer.accumulates
        # Tracks with the same label are reduced together, as one array.
        self.bulk = f"{spec.reduce} {spec.timed}" if plain and not has_memory else None

    def accept(self, options: Options, timed: bool) -> None:
        """Checks a later call's options against the first call's."""
        spec = self.tally.spec
        if self.restored and options.reduce in (None, spec.reduce):
            window, coeff = options.window or spec.window, options.ema_coeff or spec.ema_coeff
            spec = options._replace(reduce=spec.reduce, window=window, ema_coeff=coeff).resolve()
        self.set_spec(options.resolve(spec)._replace(timed=timed or spec.timed))
        self.restored = False

    def fold(self, entries: Sequence[Any]) -> None:
        """Pushes entries into the tally. Any promise among them must be ready."""
        if self.takes_items:
            texts = [e if type(e) is str else render(e.values.as_item()) for e in entries]
            self.tally.push_items(texts)
        elif self.mixed:
            self.tally.push_numbers(*_joined(list(_pieces(entries))))
        else:
            self.tally.push_numbers(as_array(entries))


def as_array(floats: Sequence[float]) -> Floats:
    return np.frombuffer(struct.Struct(f"{len(floats)}d").pack(*floats))  # 4× as fast as np.array.


def promises_in(entries: Sequence[Any]) -> list[Promise]:
    parts = (part for entry in entries if type(entry) is Chunk for part in entry)
    return [part for part in parts if part is not None and not isinstance(part, np.ndarray)]


def _pieces(entries: Sequence[Any]) -> Iterator[tuple[Floats, Floats | None]]:
    for kind, run in groupby(entries, type):
        if kind is float:
            yield as_array(list(run)), None
        elif kind is tuple:
            values, weights = zip(*run, strict=True)
            yield as_array(values), as_array(weights)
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
