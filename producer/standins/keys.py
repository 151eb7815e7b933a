"""Each value logged with the reducer that its kind needs, under a key that can take it."""

from collections.abc import Iterable
from typing import Any

from runfold.core.limits import MAX_SAMPLES
from runfold.core.nearest import nearest_key
from runfold.producer.producer import Producer
from runfold.producer.standins.values import Binned, Samples, refuse, text_of, warn_once

_REDUCERS = {float: "mean", int: "mean", Samples: "histogram", Binned: "histogram"}
_SUFFIXES = {"mean": "value", "histogram": "histogram", "item": "text"}

Point = tuple[str, Any]  # A key and a value.


class Keys:
    """A key of runfold's has one reducer, where a tag may have numbers, histograms and text."""

    def __init__(self, producer: Producer) -> None:
        self._producer = producer
        self._keys: dict[tuple[object, str], str] = {}  # By tag and reducer.
        self._reducers: dict[str, str] = {}  # By key.
        self._own_keys: dict[str, str] = {}  # By tag: the key of its first kind.

    def named(self, tag: Any, value: Any) -> Point:
        """To be called in the script's order, since a tag's first kind gets its name."""
        reduce = _REDUCERS.get(type(value), "item")
        return self._keys.get((tag, reduce)) or self._new_key(tag, reduce), value

    def log(self, points: Iterable[Point]) -> None:
        producer, reducers = self._producer, self._reducers
        for key, value in points:
            try:
                if (reduce := reducers[key]) != "histogram":
                    producer.log_value(key, value, reduce=reduce)
                elif type(value) is Binned:
                    counts, edges, total, low, high = value
                    producer._log_histogram(key, counts, edges, total=total, low=low, high=high)
                else:
                    for start in range(0, len(value.values), MAX_SAMPLES):
                        part = value.values[start : start + MAX_SAMPLES]
                        producer.log_values(key, part, reduce=reduce)
            except (TypeError, ValueError, OverflowError) as error:
                refuse(key, "value", error)

    def _new_key(self, tag: object, reduce: str) -> str:
        key = wanted = self._own_key(text_of(tag))
        # An item may be a number too, so a curve that begins with "n/a" keeps its name.
        able = (reduce, "item") if reduce == "mean" else (reduce,)
        while self._reducers.setdefault(key, reduce) not in able:
            key = f"{key}/{_SUFFIXES[reduce]}"
        if key != wanted:
            warn_once("kinds", f"{wanted!r} has values of two kinds; the second is kept as {key!r}")
        self._keys[tag, reduce] = key
        return key

    def _own_key(self, tag: str) -> str:
        if tag not in self._own_keys:
            key = self._own_keys[tag] = nearest_key(tag, self._reducers)
            if key != tag:
                warn_once("key", f"{tag[:100]!r} is kept as {key[:100]!r}, and others likewise")
        return self._own_keys[tag]
