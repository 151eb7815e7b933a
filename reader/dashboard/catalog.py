"""What a run has to show, judged by its `latest` result. Pure."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from runfold.core.fields import base_key
from runfold.core.stored.text import render
from runfold.reader.figures import kind_of

_ITEM_CHARS = 2_000


class Band(NamedTuple):
    """Two fields, by suffix. If both are `:std`, the band lies that far around the key's value."""

    label: str
    low: str
    high: str


def is_number(value: object) -> bool:
    return isinstance(value, int | float)


class Catalog:
    """A run's keys, each with the suffixes of its derived fields."""

    def __init__(self, latest: Mapping[str, Any]) -> None:
        self._latest = latest
        self._suffixes: dict[str, list[str]] = defaultdict(list)
        for field in latest:
            # A user's own key may be spelled like a derived field of a key that does not exist.
            key = base if (base := base_key(field)) in latest else field
            self._suffixes[key].append(field[len(key) :])

    def numeric_keys(self) -> list[str]:
        return [key for key in self._suffixes if is_number(self._latest.get(key))]

    def timed_keys(self) -> list[str]:
        return [key for key, suffixes in self._suffixes.items() if ":slowest" in suffixes]

    def figures(self) -> dict[str, str]:
        kinds = {key: kind_of(key, self._latest) or "" for key in self._suffixes}
        return {
            k: kind for k, kind in kinds.items() if kind in ("evaluation", "array", "histogram")
        }

    def error_of(self, key: str) -> str | None:
        return self._latest.get(f"{key}:error")

    def listing(self) -> dict[str, Any]:
        """As pairs: the latest values of keys, of derived fields and of items; figures' kinds."""
        lists: dict[str, list[Any]] = {"keys": [], "derived": [], "items": []}
        lists["figures"] = list(self.figures().items())
        for field, value in self._latest.items():
            is_key = field in self._suffixes
            if is_number(value):
                lists["keys" if is_key else "derived"].append((field, value))
            elif is_key and not kind_of(field, self._latest):
                text = value if isinstance(value, str) else render(value)
                lists["items"].append((field, text[:_ITEM_CHARS] + "…" * (len(text) > _ITEM_CHARS)))
        return lists

    def bands(self, key: str) -> list[Band]:
        """The widest first: all percentiles and then the inner ones, or else ±std."""
        suffixes = self._suffixes.get(key, [])
        ranks = {float(s[2:]): s for s in suffixes if s[:2] == ":p" and s[2:3].isdigit()}
        ranks[50.0] = ""  # The key itself.
        if len(ranks) == 1:
            return [Band("±std", ":std", ":std")] if ":std" in suffixes else []
        lowest, *inner, highest = sorted(ranks)
        inner.append(50.0)
        pairs = [(lowest, highest), (_nearest(inner, 10), _nearest(inner, 90))]
        return [Band(f"p{a:g}–p{b:g}", ranks[a], ranks[b]) for a, b in pairs if a < b]


def _nearest(ranks: list[float], target: float) -> float:
    return min(ranks, key=lambda rank: abs(rank - target))
