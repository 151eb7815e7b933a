"""The rows of the runs' table, read from summaries and kept for a moment."""

import math
import threading
import time
from collections import Counter
from collections.abc import Sequence
from itertools import starmap
from typing import Any

from runfold.reader.comparing.summaries import RunSummary, health_of, last_of, read_summaries
from runfold.reader.dashboard.sweeps import cells
from runfold.reader.dashboard.sweeps.cells import Cell, Row, cell_of, setting_cells
from runfold.reader.findings.state import run_state
from runfold.reader.sources.health import RunHealth
from runfold.reader.sources.interface import RunSource

_LEAST_AGE_S = 0.5
_REST_FACTOR = 5  # Rows are kept this many times as long as they took to read.


class RunListing:
    """Serves all threads and pages from one reading, so that sorting and typing wait for none."""

    def __init__(self, source: RunSource) -> None:
        self._source, self._lock = source, threading.Lock()
        self._rows: list[Row] = []
        self._has_extremes = False
        self._stale_at = -math.inf

    def rows(self, with_extremes: bool = False) -> list[Row]:
        """The most recently active first. The first release's runs are scanned for extremes."""
        with self._lock:
            if (began := time.monotonic()) >= self._stale_at or with_extremes > self._has_extremes:
                self._rows = self._read(None, with_extremes)
                self._has_extremes, now = with_extremes, time.monotonic()
                self._stale_at = now + max(_LEAST_AGE_S, _REST_FACTOR * (now - began))
            return self._rows

    def rows_of(self, names: Sequence[str]) -> list[Row]:
        with self._lock:
            return self._read(names, with_extremes=False)

    def close(self) -> None:
        self._source.close()

    def _read(self, names: Sequence[str] | None, with_extremes: bool) -> list[Row]:
        try:
            summaries, unreadable = read_summaries(self._source, names, with_extremes)
        except self._source.faults:
            self._source.close()
            raise
        return [*map(_row, summaries), *starmap(_unreadable_row, unreadable.items())]


def health_facts(health: RunHealth) -> dict[str, Any]:
    """What the page needs to word a run's state and its problems."""
    return {
        "state": run_state(health),
        "iteration": health.iteration,
        "attempt": health.attempt,
        "workers": Counter(each.state for each in health.workers if not each.guest),
        "guests": sum(each.guest and each.state == "live" for each in health.workers),
        "world_size": health.world_size,
        "unserved": health.backlog if health.aggregator is None else 0,
        "refused": health.refused,
        "lost": health.lost,
    }


def _row(summary: RunSummary) -> Row:
    health, record, flushed = health_of(summary), summary.record, last_of(summary, ":time")
    texts = {
        cells.NAME: summary.name,
        cells.STATE: summary.state,
        cells.GROUP: record.group,
        cells.TAGS: ", ".join(record.tags),
        ":notes": record.notes,
        ":command": record.command,
        ":commit": record.commit and record.commit + " (dirty)" * bool(record.dirty),
    }
    numbers = {
        cells.ITERATION: summary.iteration,
        cells.UPDATED: None if flushed is None else max(0, round(health.now - flushed)),
        ":workers": health.world_size or sum(not each.guest for each in health.workers),
    }
    own = {column: Cell(text) for column, text in texts.items() if text}
    own |= {column: cell_of(number) for column, number in numbers.items() if number is not None}
    metrics = dict(summary.last)
    for suffix, values in zip(cells.EXTREMES, (summary.lowest, summary.highest), strict=True):
        metrics.update({key + suffix: value for key, value in values.items()})
    own |= setting_cells(summary.config)
    return Row(summary.name, own, metrics, tuple(record.tags), health_facts(health))


def _unreadable_row(name: str, error: str) -> Row:
    own = {cells.NAME: Cell(name), cells.STATE: Cell("unreadable")}
    return Row(name, own, {}, health={"error": error})
