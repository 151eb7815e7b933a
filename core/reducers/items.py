"""`item` and `item_series`: values kept as they are, as the text that will stand in the hash."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from runfold.core.limits import MAX_ITEM_BYTES
from runfold.core.reducers.base import Fields, Floats, Reducer, Spec, require
from runfold.core.text import parse, render


def item_text(value: object) -> str:
    """`value` frozen as text. Raises if it is not JSON-like, or is past a limit."""
    text = render(value)
    if text[0] in "[{":
        render(value, depth=1)  # It must be shallow enough for a series, too.
    size = len(text.encode())
    require(size <= MAX_ITEM_BYTES, f"an item of {size} bytes; the limit is {MAX_ITEM_BYTES}")
    return text


def _checked(text: Any) -> str:
    require(type(text) is str and len(text) <= MAX_ITEM_BYTES, "an item that is not short text")
    return item_text(parse(text))


class Stamped(NamedTuple):
    time: float
    text: str


class Item(Reducer[Stamped]):
    name = "item"
    takes_items = True

    def push(
        self, state: Stamped | None, values: Any, weights: Floats | None, spec: Spec
    ) -> Stamped:
        return Stamped(0.0, values[-1])

    def finish(self, state: Stamped, spec: Spec, time: float, elapsed_s: float) -> Stamped:
        return Stamped(time, state.text)

    def compute(self, parts: Sequence[Stamped], spec: Spec) -> Fields:
        return {"": parse(max(reversed(parts), key=lambda part: part.time).text)}

    def dump(self, state: Stamped) -> list[Any]:
        return list(state)

    def load(self, data: Any) -> Stamped:
        time, text = data
        require(type(time) is float and math.isfinite(time), "an item without a time")
        return Stamped(time, _checked(text))


class ItemSeries(Reducer[list[str]]):
    name = "item_series"
    options: ClassVar = {"window": None}
    takes_items = True

    def push(
        self, state: list[str] | None, values: Any, weights: Floats | None, spec: Spec
    ) -> list[str]:
        return [*(state or ()), *values]

    def combine(self, flushes: Sequence[list[str]]) -> list[str]:
        return [text for texts in flushes for text in texts]

    def compute(self, parts: Sequence[list[str]], spec: Spec) -> Fields:
        return {"": [parse(text) for text in self.combine(parts)]}

    def dump(self, state: list[str]) -> list[str]:
        return list(state)

    def load(self, data: Any) -> list[str]:
        require(type(data) is list and data, "a series that is not a list of items")
        return [_checked(text) for text in data]
