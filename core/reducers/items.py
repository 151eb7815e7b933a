"""`item` and `item_series`: values kept as they are, as the text that will stand in the hash."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from runfold.core.limits import MAX_ITEM_BYTES, MAX_ITEM_DEPTH
from runfold.core.reducers.base import Fields, Floats, Reducer, Spec, require
from runfold.core.stored.matrix import SPARSE_START
from runfold.core.stored.text import parse, render, render_within


def item_text(value: object) -> str:
    """`value` frozen as text. Raises if it is not JSON-like, or is past a limit."""
    text = render_within(value, MAX_ITEM_BYTES, "an item")
    _check_depth(text)
    return text


def checked_item(text: Any) -> str:
    short = type(text) is str and len(text.encode()) <= MAX_ITEM_BYTES
    require(short, f"an item that is not text of at most {MAX_ITEM_BYTES} bytes")
    require(not text.startswith(SPARSE_START), "an item that poses as a matrix")
    try:
        parse(text)
    except (ValueError, RecursionError):
        raise ValueError("an item that is not readable as JSON") from None
    _check_depth(text)
    return str(text)


def _check_depth(text: str) -> None:
    if text.count("[") + text.count("{") > MAX_ITEM_DEPTH:
        render(parse(text), depth=1)  # Raises unless it would fit in a series, too.


class Stamped(NamedTuple):
    """An item's text, and the wall-clock time of its flush."""

    time: float
    text: str


class Item(Reducer[Stamped]):
    """The item flushed last. On a tie, that of the last worker in worker order."""

    name = "item"
    takes_items = True

    def push(
        self, state: Stamped | None, values: Any, weights: Floats | None, spec: Spec
    ) -> Stamped:
        return Stamped(0.0, values[-1])

    def finish(self, state: Stamped, spec: Spec, time: float, elapsed_s: float) -> Stamped:
        return Stamped(time, state.text)

    def condense(self, parts: Mapping[str, Stamped]) -> Mapping[str, Stamped]:
        last = max(reversed(list(parts)), key=lambda worker: parts[worker].time)
        return {last: parts[last]}

    def compute(self, parts: Sequence[Stamped], spec: Spec) -> Fields:
        return {"": parse(max(reversed(parts), key=lambda part: part.time).text)}

    def dump(self, state: Stamped) -> list[Any]:
        return list(state)

    def load(self, data: Any) -> Stamped:
        require(type(data) is list and len(data) == 2, "an item that is not a time and text")
        time, text = data
        require(type(time) is float and math.isfinite(time), "an item without a time")
        return Stamped(time, checked_item(text))


class ItemSeries(Reducer[list[str]]):
    """Every item, worker by worker, in the order in which each logged them."""

    name = "item_series"
    options: ClassVar = {"window": None}
    takes_items = True

    def push(
        self, state: list[str] | None, values: Any, weights: Floats | None, spec: Spec
    ) -> list[str]:
        texts = state or []
        texts.extend(values)
        return texts

    def finish(self, state: list[str], spec: Spec, time: float, elapsed_s: float) -> list[str]:
        return state.copy()

    def combine(self, flushes: Sequence[list[str]]) -> list[str]:
        return [text for texts in flushes for text in texts]

    def compute(self, parts: Sequence[list[str]], spec: Spec) -> Fields:
        return {"": [parse(text) for text in self.combine(parts)]}

    def dump(self, state: list[str]) -> list[str]:
        return state

    def load(self, data: Any) -> list[str]:
        require(type(data) is list and data, "a series that is not a list of items")
        return [checked_item(text) for text in data]
