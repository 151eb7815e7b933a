"""Results that stand in hashes: those of the run as it stands, and the archives of layout 1."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np

from runfold.config.redis.client import Server
from runfold.core.result import ABOUT, Result
from runfold.core.stored.keys import ResultKeys, RunKeys
from runfold.core.stored.tree import Tree
from runfold.reader.sources.hashes import Hash, as_result
from runfold.reader.sources.results import HashResults
from runfold.reader.sources.values import Iterations, Span

_PAGE_FIELDS = 50_000
_FIRST_PAGE, _LARGEST_PAGE = 8, 500  # Results.
_SCAN_FIELDS = 10_000


def page_size(last_page: Sequence[Hash]) -> int:
    """A page holds about the same number of fields, however wide the results are."""
    if not any(last_page):
        return _FIRST_PAGE
    return min(_PAGE_FIELDS // max(map(len, last_page)) + 1, _LARGEST_PAGE)


class _Stretch(NamedTuple):
    """Consecutive iterations whose results stand under the same keys."""

    keys: ResultKeys
    first: int
    last: float  # Included.

    def overlap(self, span: Span) -> tuple[int, float]:
        """The first and the last iteration that both have."""
        last = math.inf if span.stop is None else span.stop - 1
        return max(self.first, span.start), min(self.last, last)


class StoredResults(HashResults):
    """`Results`: the hashes that make up one attempt."""

    def __init__(self, server: Server, stretches: list[_Stretch], latest: str) -> None:
        self._server = server
        self._stretches = stretches  # In iteration order, from 0 and without end.
        self._latest = latest

    @classmethod
    def current(cls, server: Server, keys: RunKeys) -> Self:
        return cls(server, [_Stretch(keys.current, 0, math.inf)], keys.current.latest)

    @classmethod
    def archived(cls, server: Server, keys: RunKeys, tree: Tree, attempt: int) -> Self:
        """In layout 1 an attempt is its own archive, on top of what it shares with later ones."""
        archived, last = [], math.inf
        for number in range(attempt, tree.current):
            kept = tree.attempts[number + 1].kept
            if kept is not None and kept < last:
                archived.append(_Stretch(keys.archive(number), kept + 1, last))
                last = kept
        stretches = [_Stretch(keys.current, 0, last), *reversed(archived)]
        return cls(server, stretches, keys.archive(attempt).latest)

    def iterations(self, spans: Sequence[Span]) -> Iterations:
        pipe = self._pipeline()
        for span in spans:
            for stretch in self._stretches:
                pipe.zrangebyscore(stretch.keys.iterations, *stretch.overlap(span))
        return np.fromiter(map(int, chain.from_iterable(pipe.execute())), np.int64)

    def newest(self, count: int) -> list[int]:
        found: list[bytes] = []
        for keys, first, last in self._stretches:
            found += self._server.client.zrevrangebyscore(keys.iterations, last, first, 0, count)
        return sorted(map(int, found))[-count:]

    def count(self) -> int:
        client = self._server.client
        return sum(client.zcount(keys.iterations, *bounds) for keys, *bounds in self._stretches)

    def hash(self, iteration: int) -> Hash:
        return dict(self._server.client.hgetall(self._key(iteration)))

    def pages(self, span: Span) -> Iterator[list[Hash]]:
        count = _FIRST_PAGE
        while iterations := self._first_iterations(span, count):
            yield (page := self.hashes(iterations))
            count = page_size(page)
            span = Span(iterations[-1] + 1, span.stop)

    def hashes(self, iterations: Sequence[int]) -> list[Hash]:
        pipe = self._pipeline()
        for iteration in iterations:
            pipe.hgetall(self._key(iteration))
        return list(pipe.execute())

    def cells(self, iterations: Sequence[int], names: Sequence[bytes]) -> list[list[bytes | None]]:
        pipe = self._pipeline()
        for iteration in iterations:
            pipe.execute_command("HMGET", self._key(iteration), *names)
        return list(pipe.execute())

    def latest(self, suffix: str) -> Result | None:
        client, key = self._server.client, self._latest
        if not suffix:
            return as_result(client.hgetall(key))
        pattern = "*" + re.sub(r"([\\*?\[\]])", r"\\\1", suffix)
        stored = dict(client.hscan_iter(key, match=pattern, count=_SCAN_FIELDS))
        about = zip(ABOUT, client.hmget(key, ABOUT), strict=True)
        return as_result(stored | {name.encode(): text for name, text in about if text})

    def _key(self, iteration: int) -> str:
        return next(s for s in self._stretches if iteration <= s.last).keys.result(iteration)

    def _first_iterations(self, span: Span, count: int) -> list[int]:
        """Up to `count` of them, and none only if the span has none."""
        for stretch in self._stretches:
            key, bounds = stretch.keys.iterations, stretch.overlap(span)
            if page := self._server.client.zrangebyscore(key, *bounds, 0, count):
                return list(map(int, page))
        return []

    def _pipeline(self) -> Any:
        return self._server.client.pipeline(transaction=False)
