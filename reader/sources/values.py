"""What a source hands over about a run's results."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runfold.core.fields import base_key
from runfold.core.result import ABOUT

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Iterations = NDArray[np.int64]  # In rising order.
Selects = Callable[[str], bool]  # Chooses among the metric fields.


class Span(NamedTuple):
    """The iterations from `start` up to but without `stop`, or without end if that is None."""

    start: int = 0
    stop: int | None = None

    def holds(self, iteration: int) -> bool:
        return self.start <= iteration and (self.stop is None or iteration < self.stop)

    def holds_each(self, iterations: Iterations) -> Flags:
        after = iterations >= self.start
        return after if self.stop is None else after & (iterations < self.stop)

    def within(self, other: "Span") -> "Span":
        stops = [stop for stop in (self.stop, other.stop) if stop is not None]
        return Span(max(self.start, other.start), min(stops, default=None))

    @property
    def length(self) -> float:
        return math.inf if self.stop is None else max(0, self.stop - self.start)


WHOLE_RUN = Span()


@dataclass(frozen=True)
class FieldsOf:
    """Selects some keys and their derived fields, for which files need not read the others."""

    keys: frozenset[str]
    about: frozenset[str] = frozenset(ABOUT)  # Blocks may do with fewer, but need `:iteration`.

    def __call__(self, field: str) -> bool:
        return field in self.keys or field in self.about or base_key(field) in self.keys


class Column(NamedTuple):
    """One field, with a row for each of the iterations that it was read for."""

    numbers: Floats  # NaN in a row that has no number.
    is_number: Flags  # Tells a NaN that was logged from a row that has no number.
    # By row, as it is stored: what is no number, and also a whole number that a float can't hold.
    texts: dict[int, str]


class Block(NamedTuple):
    """Consecutive results, as a column for each field that any of them has."""

    iterations: Iterations
    columns: dict[str, Column]


class Outline(NamedTuple):
    """The shape of a run as it stands."""

    resumed_from: list[int | None]  # Of each attempt. There is always one.
    highest: int  # Of the iterations that are published; -1 before the first.
    removed_through: int  # `keep_iterations` has removed the results up to this one.

    @property
    def last_attempt(self) -> int:
        return len(self.resumed_from) - 1


class Changes(NamedTuple):
    """Where a run's results may differ from an earlier version of them."""

    version: str  # The one that they now have. It means nothing but to the source that gave it.
    spans: list[Span]  # In order and apart. One without end means that the run may have gone back.


def joined(spans: Iterable[Span]) -> list[Span]:
    """The same iterations in as few spans as can hold them, in order."""
    apart: list[Span] = []
    for span in sorted(spans, key=lambda span: span.start):
        if not apart:
            apart.append(span)
        elif (end := apart[-1].stop) is None:
            break
        elif span.start > end:
            apart.append(span)
        elif span.stop is None or span.stop > end:
            apart[-1] = Span(apart[-1].start, span.stop)
    return apart
