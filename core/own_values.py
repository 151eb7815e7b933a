"""Each worker's own value of each key, which outlasts the snapshots that it came from.

Of a key that more than `ALL_UP_TO` workers sent, only the lowest and the highest are kept, and
those of the workers that sent it a NaN or an infinity.
"""

import math
import struct
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import msgpack
import numpy as np
from numpy.typing import NDArray

from runfold.core.reducers.base import WIRE_FLOAT, Floats, Indexes
from runfold.core.stored.text import render

ALL_UP_TO = 64
AT_EACH_END = 8

_SAMPLED, _SAMPLED_PAST = 256, 1024
_INDEX = np.dtype("<i4")
_PIECE_HEAD = struct.Struct("<I?I")  # The layer's number, `is_more`, and the length of the rest.


class Numbers(NamedTuple):
    """Many keys' values as arrays: the first key's, then the second's, and so on."""

    keys: Sequence[str]
    counts: NDArray[Any]  # Of each key's values.
    workers: NDArray[Any]  # Each value's worker, as its place in `OwnValues.workers`.
    values: Floats


class OwnValues:
    """Those of one merge, which fills it in."""

    def __init__(self) -> None:
        self.workers: Sequence[str] = ()
        self.numbers: list[Numbers] = []
        self.texts: dict[str, dict[str, str]] = {}  # Key → worker → the value, as in a hash.
        self._spoilers: dict[str, set[str]] = {}  # Key → who sent it a NaN or an infinity.

    def add_spoiler(self, worker: str, keys: Collection[str]) -> None:
        """Notes a sender of NaNs or infinities, before the values of those keys are added."""
        for key in keys:
            self._spoilers.setdefault(key, set()).add(worker)
            self.texts.setdefault(key, {})[worker] = render(math.nan)

    def add_numbers(
        self, keys: Sequence[str], bounds: Indexes, workers: NDArray[Any], values: Floats
    ) -> None:
        """The values of `keys[n]` lie from `bounds[n]` to `bounds[n + 1]`."""
        counts = bounds[1:] - bounds[:-1]
        for number, key in enumerate(keys if self._spoilers else ()):
            if key in self._spoilers:
                span = slice(*bounds[number : number + 2])
                own = zip(workers[span].tolist(), values[span].tolist(), strict=True)
                self._replace_spoiled(key, {self.workers[place]: value for place, value in own})
        if len(self.workers) > ALL_UP_TO or self._spoilers:
            counts, places = self._all_to_keep(keys, bounds, workers, values)
            workers, values = workers[places], values[places]
        self.numbers.append(Numbers(keys, counts, workers, values))

    def add(self, key: str, values: Mapping[str, Any]) -> None:
        """One key's values of any kind, in worker order, which ranks those that are no numbers."""
        self._replace_spoiled(key, values)
        names = list(values)
        if len(names) > ALL_UP_TO:
            if all(type(value) in (int, float) for value in values.values()):
                names.sort(key=values.__getitem__)
            del names[AT_EACH_END:-AT_EACH_END]
        self.texts.setdefault(key, {}).update({name: render(values[name]) for name in names})

    def _replace_spoiled(self, key: str, values: Mapping[str, Any]) -> None:
        """A worker that sent finite values too has a value of its own."""
        for worker in self._spoilers.get(key, set()) & values.keys():
            self.texts[key][worker] = render(values[worker])

    def _all_to_keep(
        self, keys: Sequence[str], bounds: Indexes, workers: NDArray[Any], values: Floats
    ) -> tuple[Indexes, Indexes]:
        """How many of each key, and their places."""
        starts, stops = bounds[:-1], bounds[1:]
        is_grid = not self._spoilers and len(values) == len(keys) * len(self.workers)
        if is_grid and len(self.workers) <= _SAMPLED_PAST:  # One sort serves all keys.
            order = values.reshape(len(keys), -1).argsort()
            ends = np.sort(np.hstack((order[:, :AT_EACH_END], order[:, -AT_EACH_END:])))
            return np.full(len(keys), 2 * AT_EACH_END), (starts[:, None] + ends).ravel()
        kept = [
            start + self._places_to_keep(key, workers[start:stop], values[start:stop])
            for key, start, stop in zip(keys, starts, stops, strict=True)
        ]
        return np.array(list(map(len, kept))), np.concatenate(kept)

    def _places_to_keep(self, key: str, workers: NDArray[Any], values: Floats) -> Indexes:
        places = np.arange(len(values))
        if len(values) > ALL_UP_TO:
            if len(values) > _SAMPLED_PAST:  # What lies within a sample's ends is at neither end.
                sample = np.sort(values[:: len(values) // _SAMPLED])
                low, high = sample[AT_EACH_END], sample[-AT_EACH_END - 1]
                places = np.flatnonzero(~((values > low) & (values < high)))
            order = places[np.argpartition(values[places], (AT_EACH_END, -AT_EACH_END))]
            places = np.sort(np.concatenate((order[:AT_EACH_END], order[-AT_EACH_END:])))
        if spoilers := self._spoilers.get(key):  # Theirs are among the texts.
            places = places[[self.workers[each] not in spoilers for each in workers[places]]]
        return places

    def cells(self) -> Iterator[tuple[str, str, str]]:
        """Each value's worker, key and text."""
        for keys, counts, workers, values in self.numbers:
            owners = np.repeat(np.arange(len(keys)), counts).tolist()
            for key, worker, value in zip(owners, workers.tolist(), values.tolist(), strict=True):
                yield self.workers[worker], keys[key], render(value)
        for name, texts in self.texts.items():
            yield from ((worker, name, text) for worker, text in texts.items())

    def by_key(self) -> dict[str, dict[str, str]]:
        """All of them in the form of `texts`."""
        texts: dict[str, dict[str, str]] = {}
        for worker, key, text in self.cells():
            texts.setdefault(key, {})[worker] = text
        return texts

    @classmethod
    def of_texts(cls, texts: dict[str, dict[str, str]]) -> Self:
        own = cls()
        own.texts = texts
        return own

    def pack(self) -> bytes:
        numbers = [
            # No key has a line break, and one text is far quicker to pack than a list of them.
            ["\n".join(keys), _dump(counts, _INDEX), _dump(workers, _INDEX), _dump(values)]
            for keys, counts, workers, values in self.numbers
        ]
        packed: bytes = msgpack.packb([self.workers, numbers, self.texts])
        return packed

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        own = cls()
        own.workers, numbers, own.texts = msgpack.unpackb(data)[:3]
        own.numbers = [
            Numbers(
                keys.split("\n"),
                np.frombuffer(counts, _INDEX),
                np.frombuffer(workers, _INDEX),
                np.frombuffer(values, WIRE_FLOAT),
            )
            for keys, counts, workers, values in numbers
        ]
        return own


class Piece(NamedTuple):
    """What one merge found for one layer. An iteration's pieces wait in Redis, end to end."""

    layer: int
    is_more: bool  # It adds to a sealed layer. Otherwise it is all that the layer has.
    values: OwnValues

    def pack(self) -> bytes:
        packed = self.values.pack()
        return _PIECE_HEAD.pack(self.layer, self.is_more, len(packed)) + packed


def unpack_pieces(data: bytes) -> Iterator[Piece]:
    stop = 0
    while stop < len(data):
        layer, is_more, length = _PIECE_HEAD.unpack_from(data, stop)
        start = stop + _PIECE_HEAD.size
        stop = start + length
        yield Piece(layer, is_more, OwnValues.unpack(data[start:stop]))


def extended(parts: Sequence[OwnValues]) -> OwnValues:
    """Of one layer: for each key and worker, the value of the last part that has it."""
    if len(parts) == 1:
        return parts[0]
    texts: dict[str, dict[str, str]] = {}
    for part in parts:
        for worker, key, text in part.cells():
            texts.setdefault(key, {})[worker] = text
    return OwnValues.of_texts(texts)


def overlaid(parts: Sequence[OwnValues]) -> OwnValues:
    """For each key, the values of the last part that has it."""
    if len(parts) == 1:
        return parts[0]
    return OwnValues.of_texts({key: own for part in parts for key, own in part.by_key().items()})


def _dump(array: NDArray[Any], kind: np.dtype[Any] = WIRE_FLOAT) -> bytes:
    return array.astype(kind, copy=False).tobytes()
