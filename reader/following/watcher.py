"""Waiting for a run to change, for loops that have no clock of their own to poll by."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from runfold.config.redis.backoff import Backoff
from runfold.reader.following.outages import Outages
from runfold.reader.sources.interface import StoredRun
from runfold.reader.sources.values import Span


class ChangeWatcher:
    """Says which of a run's iterations to read again, and misses none through an outage."""

    def __init__(self, run: StoredRun, give_up_at: float = math.inf) -> None:
        self._run = run
        self._give_up_at = give_up_at  # By `time.monotonic`. Nothing here waits past it.
        self._version: str | None = None
        self._outages = Outages(run.source)
        self._backoff = Backoff()

    @property
    def fault(self) -> str | None:
        """What ended the last `tolerated` block, if anything did."""
        return self._outages.fault

    def changed(self, *, waits: bool) -> list[Span]:
        """The whole run at first, and then what has changed since the last call, if anything."""
        wait_s = self._give_up_at - time.monotonic() if waits else 0.0
        self._version, spans = self._run.changes(self._version, wait_s)
        return spans

    @contextmanager
    def tolerated(self) -> Iterator[None]:
        """Ends the block at a fault, and pauses.

        The whole run then counts as changed, since the block may have left some spans unread.
        """
        with self._outages.tolerated():
            yield
        if self.fault is None:
            self._backoff.reset()
        else:
            self._version = None
            time.sleep(max(0.0, min(self._backoff.next_s(), self._give_up_at - time.monotonic())))
