"""Each key's lowest and highest value, by stretches of iterations, so that no reader scans a run.

A stretch is exact for all the results from its first iteration to its last. One that a change
would make wrong is dropped in the same commit. So a reader takes the stretches as they are, and
reads only the results in the gaps between them. A run of the first release is one gap.

A stretch is at most `_GROWTH` times as long as all that follows it. So there are few, and a change
near the end of a run, where nearly all are, leaves only a short gap.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Self

import msgpack
import numpy as np
from numpy.typing import NDArray
from pydantic_core import SchemaValidator, core_schema

EXTREMES_FIELD = "extremes"  # Of the run's `meta` hash.

_GROWTH = 8
_FLOAT = np.dtype("<f8")
_FEWEST_FOR_COLUMNS = 16
# Every reader imports this, and a TypeAdapter would load all of pydantic and look for its plugins.
_parse_floats = SchemaValidator(core_schema.list_schema(core_schema.float_schema())).validate_json

# [0] has values and [1] their iterations. In each, [0] has the lowest and [1] the highest negated,
# so that less is more extreme in both. Then a column for each key, with NaN where it has no number.
_Table = NDArray[np.float64]
Values = Mapping[str, str]  # Key → the text of its own value in one result.


@dataclass(slots=True)
class _Stretch:
    """Consecutive iterations. Its table may lack the columns of keys that came later."""

    first: int
    last: int
    results: int
    table: _Table


class Extremes:
    """The stretches of one run, in order."""

    def __init__(self, keys: Iterable[str] = (), stretches: Iterable[_Stretch] = ()) -> None:
        self._columns = {key: column for column, key in enumerate(keys)}
        self._stretches = list(stretches)

    @classmethod
    def unpack(cls, data: bytes | None) -> Self:
        keys, stretches, *_ = msgpack.unpackb(data) if data else ((), ())
        return cls(
            keys,
            [
                _Stretch(first, last, results, np.frombuffer(table, _FLOAT).reshape(2, 2, -1))
                for first, last, results, table in stretches
            ],
        )

    def pack(self) -> bytes:
        stretches = [
            (each.first, each.last, each.results, each.table.astype(_FLOAT).tobytes())
            for each in self._stretches
        ]
        packed: bytes = msgpack.packb([list(self._columns), stretches])
        return packed

    @property
    def width(self) -> int:
        return len(self._columns)

    @property
    def last(self) -> int:
        return self._stretches[-1].last if self._stretches else -1

    def overall(self) -> tuple[dict[str, float], dict[str, float]]:
        """The lowest and the highest over all stretches; NaN for a key with no number in them."""
        least = np.full((2, self.width), np.nan)
        for each in self._stretches:
            own = least[:, : each.table.shape[2]]
            np.fmin(own, each.table[0], out=own)
        lowest, highest = least[0].tolist(), (0.0 - least[1]).tolist()
        keys = self._columns
        return dict(zip(keys, lowest, strict=True)), dict(zip(keys, highest, strict=True))

    def gaps(self, through: int) -> list[tuple[int, int]]:
        """The first and last iteration of each, up to `through`."""
        firsts = [0, *(each.last + 1 for each in self._stretches)]
        lasts = [*(min(each.first - 1, through) for each in self._stretches), through]
        return [(first, last) for first, last in zip(firsts, lasts, strict=True) if first <= last]

    def cover(self, first: int, last: int, results: Mapping[int, Values]) -> None:
        """Takes all the results from `first` to `last`, which lie in a gap."""
        stretches = self._stretches
        stretches.append(_Stretch(first, last, len(results), self._table_of(results)))
        stretches.sort(key=lambda each: each.first)
        following = 0
        for at in reversed(range(1, len(stretches))):
            earlier, later = stretches[at - 1 : at + 1]
            count = earlier.results + later.results
            if earlier.last + 1 == later.first and count <= _GROWTH * following:
                table = self._joined(earlier.table, later.table)
                stretches[at - 1 : at + 1] = [_Stretch(earlier.first, later.last, count, table)]
            else:
                following += later.results

    def revise(self, iteration: int, values: Values, only: Collection[str] | None = None) -> bool:
        """A result now has these values, of all keys or `only` of some. True if that is news."""
        stretch = next((s for s in self._stretches if s.first <= iteration <= s.last), None)
        if stretch is None:
            return False
        new, old = self._table_of({iteration: values}), self._widened(stretch.table)
        is_lost = (old[1] == iteration) & ~(new[0] <= old[0])
        if only is not None:
            is_lost = is_lost[:, [self._columns[key] for key in only if key in self._columns]]
        if is_lost.any():
            self._stretches = [each for each in self._stretches if each is not stretch]
            return True
        stretch.table = self._joined(old, new)
        return not np.array_equal(stretch.table, old, equal_nan=True)

    def rewind(self, kept: int) -> None:
        """Forgets the results past `kept`."""
        self._stretches = [
            each
            for each in self._stretches
            if each.first <= kept and not (each.table[1] > kept).any()
        ]
        for each in self._stretches:
            each.last = min(each.last, kept)

    def _table_of(self, results: Mapping[int, Values]) -> _Table:
        by_keys: dict[tuple[str, ...], list[int]] = {}  # Most results have the same.
        for iteration in sorted(results):
            by_keys.setdefault(tuple(results[iteration]), []).append(iteration)
        table, columns = np.empty((2, 2, 0)), self._columns
        by_keys.pop((), None)
        for keys, iterations in by_keys.items():
            texts = chain.from_iterable(results[iteration].values() for iteration in iterations)
            numbers = _numbers(list(texts), len(keys))
            signed = np.stack([numbers, -numbers])
            least = np.fmin.reduce(signed, axis=1)
            rows = (signed == least[:, None]).argmax(axis=1)
            at = np.where(np.isnan(least), np.nan, np.take(iterations, rows))
            own = [columns.setdefault(key, len(columns)) for key in keys]
            table = self._widened(table)
            table[..., own] = _lesser(table[..., own], np.stack([least, at]))
        return self._widened(table)

    def _joined(self, one: _Table, other: _Table) -> _Table:
        return _lesser(self._widened(one), self._widened(other))

    def _widened(self, table: _Table) -> _Table:
        lacking = self.width - table.shape[2]
        return np.concatenate([table, np.full((2, 2, lacking), np.nan)], 2) if lacking else table


def _lesser(one: _Table, other: _Table) -> _Table:
    return np.where((other[0] < one[0]) | np.isnan(one[0]), other, one)


def _numbers(texts: list[str], width: int) -> NDArray[np.float64]:
    """Rows of `width`, with NaN for what is no number. Parsing is most of what this all costs."""
    with suppress(ValueError):  # As one JSON list it is three times as fast as with `float`.
        if len(numbers := _parse_floats(f"[{','.join(texts)}]", strict=True)) == len(texts):
            return np.fromiter(numbers, np.float64, len(texts)).reshape(-1, width)
    if width == 1 or len(texts) < _FEWEST_FOR_COLUMNS * width:
        return np.fromiter(map(_number, texts), np.float64, len(texts)).reshape(-1, width)
    return np.hstack([_numbers(texts[column::width], 1) for column in range(width)])


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
