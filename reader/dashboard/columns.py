"""Some fields of all of a run's iterations, read once and then kept up to date.

A long history takes seconds to read. So it is read in even samples, each of which makes the charts
finer, and a cell is read again only when a notice says that its iteration has changed.
"""

import json
import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runfold.config.redis.client import Server
from runfold.core.stored.keys import RunKeys
from runfold.core.stored.records import RunState, stored_state

Floats = NDArray[np.float64]
Span = tuple[int, float]  # The first and the last iteration.

NONFINITE = ":nonfinite_workers"

_SAMPLE_ROWS = 512
_WORDS = {None: math.nan, b"true": 1.0, b"false": 0.0, b"partial": 1.0, b"complete": 0.0}


@dataclass
class _Column:
    values: Floats  # NaN where there is no number, and inf for a stored nan, inf or -inf.
    unread: NDArray[np.bool_]


class History:
    """Not thread-safe."""

    def __init__(self, server: Server, keys: RunKeys) -> None:
        self.iterations: NDArray[np.int64] = np.empty(0, np.int64)
        self.state = RunState()
        self._server = server
        self._keys = keys
        self._columns: dict[str, _Column] = {}  # The least recently used first.
        self._notice: bytes | None = None  # The id of the last one that was applied.

    def __getitem__(self, field: str) -> Floats:
        """A field that `read` was given, with a place for each of `iterations`."""
        return self._columns[field].values

    @property
    def size_bytes(self) -> int:
        cells = sum(each.values.nbytes + each.unread.nbytes for each in self._columns.values())
        return self.iterations.nbytes + cells

    def catch_up(self) -> bool:
        """Forgets what has changed in Redis since the last call. True if anything has."""
        notice, spans = self._changes()
        if not spans:
            return False
        pipe = self._server.client.pipeline(transaction=False)
        pipe.hmget(self._keys.meta, "layout", "state")
        for first, last in spans:
            pipe.zrangebyscore(self._keys.current.iterations, first, last)
        meta, *listed = pipe.execute()
        self.state = stored_state(*meta)
        self._replace(spans, np.array([int(n) for page in listed for n in page], np.int64))
        self._notice = notice
        return True

    def read(self, fields: Iterable[str], budget_s: float) -> float:
        """Reads more of `fields`, and returns the share of iterations that is now complete.

        A field that is new gets one sample, so that its chart shows at once. Otherwise reading
        goes on for `budget_s`.
        """
        give_up_at, count = time.monotonic() + budget_s, len(self.iterations)
        wanted = {}
        for field in dict.fromkeys(fields):
            if (column := self._columns.pop(field, None)) is None:
                column, give_up_at = _Column(np.full(count, np.nan), np.ones(count, bool)), 0.0
            wanted[field] = self._columns[field] = column
        while lacking := {field: each for field, each in wanted.items() if each.unread.any()}:
            rows = np.flatnonzero(np.logical_or.reduce([each.unread for each in lacking.values()]))
            sample = _even_sample(rows)
            self._fetch(lacking, sample)
            if time.monotonic() >= give_up_at:
                return 1 - (len(rows) - len(sample)) / count
        return 1.0

    def shrink(self, limit_bytes: int, spared: Iterable[str]) -> None:
        """Drops the fields that were used longest ago."""
        kept = set(spared)
        for field in [field for field in self._columns if field not in kept]:
            if self.size_bytes <= limit_bytes:
                return
            del self._columns[field]

    def _changes(self) -> tuple[bytes | None, list[Span]]:
        """The newest notice's id, and the iterations that have changed up to it."""
        client, key = self._server.client, self._keys.notices
        entries = client.xrange(key, self._notice) if self._notice else []
        # Our own last notice is gone if the stream was capped, the run removed, or writes lost.
        if not entries or entries[0][0] != self._notice:
            newest = client.xrevrange(key, count=1)
            return newest[0][0] if newest else None, [(0, math.inf)]
        return entries[-1][0], _joined(_span(json.loads(each[b"data"])) for _, each in entries[1:])

    def _replace(self, spans: Sequence[Span], listed: NDArray[np.int64]) -> None:
        """Within `spans`, the iterations are now those `listed`, and are unread."""
        stays = self.iterations > self.state.floor
        for first, last in spans:
            stop = None if last == math.inf else self.iterations.searchsorted(last, "right")
            stays[self.iterations.searchsorted(first) : stop] = False
        places = self.iterations[stays].searchsorted(listed)
        self.iterations = np.insert(self.iterations[stays], places, listed)
        for column in self._columns.values():
            column.values = np.insert(column.values[stays], places, np.nan)
            column.unread = np.insert(column.unread[stays], places, True)

    def _fetch(self, columns: dict[str, _Column], rows: NDArray[np.intp]) -> None:
        names = [field.encode() for field in columns]
        pipe = self._server.client.pipeline(transaction=False)
        for iteration in self.iterations[rows].tolist():
            pipe.execute_command("HMGET", self._keys.current.result(iteration), *names)
        by_field = zip(*pipe.execute(), strict=True)
        for (field, column), texts in zip(columns.items(), by_field, strict=True):
            is_flag = field.endswith(NONFINITE)
            column.values[rows] = list(map(bool if is_flag else _number, texts))
            column.unread[rows] = False


def _number(text: bytes | None) -> float:
    if text is None or text in _WORDS:
        return _WORDS[text]
    try:
        value = float(text)
    except ValueError:  # An item that is text, a list or a mapping.
        return math.nan
    return value if math.isfinite(value) else math.inf


def _even_sample(rows: NDArray[np.intp]) -> NDArray[np.intp]:
    """It includes both ends, so that a chart spans its whole axis from the start."""
    count = min(len(rows), _SAMPLE_ROWS)
    return rows[np.linspace(0, len(rows) - 1, count).round().astype(np.intp)]


def _span(notice: dict[str, Any]) -> Span:
    if notice["kind"] == "attempt":  # Its iteration is the last one kept.
        return notice["iteration"] + 1, math.inf
    if notice["kind"] in ("result", "totals"):
        return notice["iteration"], notice.get("through", notice["iteration"])
    return 0, math.inf


def _joined(spans: Iterable[Span]) -> list[Span]:
    joined: list[Span] = []
    for first, last in sorted(spans):
        if joined and first <= joined[-1][1] + 1:
            joined[-1] = joined[-1][0], max(joined[-1][1], last)
        else:
            joined.append((first, last))
    return joined
