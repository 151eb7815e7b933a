"""A run's results from now on, for those who must not read its whole history or block on it."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from redis.exceptions import AuthenticationError, NoPermissionError

from runfold.config.redis.client import Server
from runfold.config.redis.faults import FAULTS, fault_of
from runfold.config.settings import Settings
from runfold.core.result import Result
from runfold.core.stored.keys import RunKeys
from runfold.reader.reader import Reader
from runfold.reader.sources.redis.notices import EVERYTHING, Changes, Span

_REMEMBERED = 2_000  # Iterations. After an outage, revisions of older ones go unseen.
_WARN_EVERY_S = 60.0

log = logging.getLogger("runfold")


def newest_iterations(server: Server, keys: RunKeys, count: int) -> list[int]:
    """The highest `count` that are published, in order."""
    found = server.client.zrevrangebyscore(keys.current.iterations, "inf", "-inf", 0, count)
    return sorted(map(int, found))


class Feed:
    """Each result once, and once more for each revision. A poll that failed can be repeated.

    Args:
        server: Shared by many feeds, so that an idle one needs no connection of its own.
        back: How many of the existing results to start with; None for all.
    """

    def __init__(self, server: Server, settings: Settings, run: str, back: int | None) -> None:
        self._reader = Reader._with(settings, run)
        self._server = server
        self._keys = RunKeys(settings.prefix, run)
        self._changes = Changes(settings, self._keys)
        self._floor = 0  # `_seen` has every result that was given from here on.
        if back is not None:
            newest = newest_iterations(server, self._keys, back + 1)
            self._floor = newest[0] + 1 if len(newest) > back else 0
        self._attempts = len(self._reader._state().attempts)
        self._seen: dict[int, tuple[int, int, float]] = {}
        self._unread: list[Span] = []
        self._caught_up_to: object = None  # The newest notice, when no more were waiting.

    def poll(self) -> Iterator[Result]:
        newest = self._server.client.xrevrange(self._keys.notices, count=1)
        if not self._unread and newest != self._caught_up_to:
            self._unread = list(next(self._changes.until(0), []))
            if not self._unread and not self._changes.fault:
                self._caught_up_to = newest
        if self._unread == EVERYTHING:
            self._rewind()
            self._unread = [(self._floor, None)]
        while self._unread:
            start, stop = self._unread[0]
            if stop is None:  # An open end would never be reached in a run that is fast enough.
                stop = max(newest_iterations(self._server, self._keys, 1), default=-1) + 1
            yield from filter(self._is_news, self._reader.history(None, start, stop))
            del self._unread[0]

    def release(self) -> None:
        """Closes its connections, which the next poll that finds news opens again."""
        with suppress(*FAULTS), self._changes:
            self._reader.close()

    def _rewind(self) -> None:
        """Goes back to where a resume, `rm` or a loss of data has left the run."""
        state = self._reader._state()
        resumes = [each.resume_from or 0 for each in state.attempts[self._attempts :]]
        self._floor = min(self._floor, min([state.highest, *resumes]) + 1)
        self._attempts = len(state.attempts)

    def _is_news(self, result: Result) -> bool:
        # A correction of lifetime totals changes none of these, and is no news.
        version = result.attempt, result.revision, result.time
        if self._seen.get(result.iteration) == version:
            return False
        if result.iteration < self._floor and not result.revision:
            return False
        self._seen[result.iteration] = version
        if len(self._seen) > 2 * _REMEMBERED:
            kept = sorted(self._seen)[-_REMEMBERED:]
            self._seen = {iteration: self._seen[iteration] for iteration in kept}
            self._floor = max(self._floor, kept[0])
        return True


class Recent:
    """The newest `count` results and `latest`, of which only what has changed is read again."""

    def __init__(self, server: Server, settings: Settings, run: str, count: int) -> None:
        self.results: list[Result] = []
        self.latest: Result | None = None
        self._server = server
        self._count = count
        self._reader = Reader._with(settings, run)
        self._keys = RunKeys(settings.prefix, run)
        self._changes = Changes(settings, self._keys)
        self._stale: list[Span] = []

    def refresh(self) -> None:
        self._stale += next(self._changes.until(0), [])
        if not self._stale:
            return
        known = {
            each.iteration: each
            for each in self.results
            if not any(start <= each.iteration < (stop or math.inf) for start, stop in self._stale)
        }
        iterations = newest_iterations(self._server, self._keys, self._count)
        found = (known[each] if each in known else self._reader.get(each) for each in iterations)
        self.results = [result for result in found if result is not None]
        self.latest, self._stale = self._reader.latest(), []


class Outages:
    """Lets a polling loop outlast faults of Redis."""

    def __init__(self, server: Server, *, warns: bool = True) -> None:
        self.fault: str | None = None
        self._server = server
        self._quiet_until = 0.0 if warns else math.inf

    @contextmanager
    def tolerated(self) -> Iterator[None]:
        """Ends the block at a fault. The block must write no output: that raises OSError too."""
        try:
            yield
        except (AuthenticationError, NoPermissionError):
            raise  # Waiting won't mend these.
        except FAULTS as error:
            fault = f"Redis at {self._server.address} {fault_of(error)}"
            if time.monotonic() >= self._quiet_until:
                self._quiet_until = time.monotonic() + _WARN_EVERY_S
                log.warning("runfold: %s; trying again", fault)
            self.fault = fault
            with suppress(*FAULTS):
                self._server.close()
        else:
            self.fault = None
