"""Keeps `core/stored/extremes.py` true as results are published, revised and removed."""

from collections.abc import Collection, Mapping

from runfold.aggregator.changes import Change, SetMeta
from runfold.core.layers import by_metric
from runfold.core.stored.extremes import EXTREMES_FIELD, Extremes, Values
from runfold.core.stored.records import Texts

_MOST_WAITING_RESULTS, _MOST_WAITING_VALUES = 256, 50_000
_LONGEST_NUMBER = 310  # Characters. A longer text is an item, which must not stay in memory.
_MEND_VALUES = 10_000


class Bests:
    """New results wait in memory and are taken in many at a time. Until then they are a gap."""

    def __init__(self, stored: bytes | None, highest: int) -> None:
        self._extremes = Extremes.unpack(stored)
        self._waiting_from = max(highest, self._extremes.last) + 1
        self._waiting: dict[int, dict[str, str]] = {}  # All the results from there on.
        self._waiting_values = 0
        self._has_news = False

    def changes(self) -> list[Change]:
        """All that has changed since the last call."""
        has_news, self._has_news = self._has_news, False
        return [SetMeta({EXTREMES_FIELD: self._extremes.pack()})] if has_news else []

    def note(self, iteration: int, metrics: Texts) -> None:
        """An iteration's whole result, which is empty if it is removed."""
        values = _own_values(metrics)
        if iteration < self._waiting_from:
            self._has_news |= self._extremes.revise(iteration, values)
            return
        self._waiting[iteration] = values
        self._waiting_values += len(values)
        has_many = len(self._waiting) >= _MOST_WAITING_RESULTS
        if has_many or self._waiting_values >= _MOST_WAITING_VALUES:
            self.settle()

    def patch(self, iteration: int, values: Values, removed: Collection[str]) -> None:
        """Some keys of a result have changed."""
        if (waiting := self._waiting.get(iteration)) is None:
            self._has_news |= self._extremes.revise(iteration, values, only=[*values, *removed])
        else:
            waiting.update(values, **dict.fromkeys(removed, ""))

    def rewind(self, kept: int) -> None:
        """Every result past `kept` is about to be noted again."""
        self._waiting = {n: values for n, values in self._waiting.items() if n <= kept}
        self._waiting_from = min(self._waiting_from, kept + 1)
        self._extremes.rewind(kept)
        self._has_news = True

    def settle(self) -> None:
        """Takes in the results that wait."""
        if self._waiting:
            last = max(self._waiting)
            self._extremes.cover(self._waiting_from, last, self._waiting)
            self._waiting_from, self._waiting, self._waiting_values = last + 1, {}, 0
            self._has_news = True

    def next_gap(self) -> tuple[int, int, int] | None:
        """Of the newest: its first and last iteration, and how many results to read at once."""
        gaps = self._extremes.gaps(self._waiting_from - 1)
        most = max(1, min(_MOST_WAITING_RESULTS, _MEND_VALUES // (self._extremes.width or 1_000)))
        return (*gaps[-1], most) if gaps else None

    def mend(self, first: int, last: int, results: Mapping[int, Mapping[str, str]]) -> None:
        """Takes the hashes of all the results from `first` to `last`, which lie in a gap."""
        values = {n: _own_values(by_metric(fields)) for n, fields in results.items()}
        self._extremes.cover(first, last, values)
        self._has_news = True


def _own_values(metrics: Texts) -> dict[str, str]:
    return {
        key: text
        for key, texts in metrics.items()
        if len(text := texts.get("", "")) <= _LONGEST_NUMBER
    }
