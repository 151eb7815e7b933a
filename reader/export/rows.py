"""The rows to export: a run as it stands, or as it goes on."""

import math
import time
from collections.abc import Callable, Iterable, Iterator

import redis

from runfold.reader.export.settling import Digests, Settling
from runfold.reader.export.sink import Row, as_row
from runfold.reader.patterns import Patterns
from runfold.reader.reader import Reader
from runfold.reader.sources.redis.notices import Changes

_TICK_S = 0.1


def count_results(reader: Reader) -> int:
    client = reader._server.client
    return sum(client.zcount(keys.iterations, *bounds) for keys, *bounds in reader._stretches())


def rows_so_far(reader: Reader, keys: Patterns) -> Iterator[Row]:
    return (as_row(result, keys.selects) for result in reader.history(stop=_end(reader)))


def _end(reader: Reader) -> int:
    latest = reader.latest()
    return 0 if latest is None else latest.iteration + 1


class Follower:
    """Gives each result once it has settled, and again if it changes after that."""

    def __init__(self, reader: Reader, keys: Patterns, settle_s: float) -> None:
        self.late = 0  # Rows given for an iteration at or before one that was given earlier.
        self._reader = reader
        self._keys = keys
        self._settling = Settling(settle_s)
        self._digests = Digests()
        self._attempt = 0
        self._next_iteration = 0

    def rows(self, is_stopped: Callable[[], bool]) -> Iterator[Row | None]:
        """None stands for a pause. Once stopped it gives all that is left, settled or not."""
        with Changes(self._reader._settings, self._reader._keys) as changes:
            while not is_stopped():
                with changes.tolerating(self._reader._server):
                    self._note(changes)
                    now = time.monotonic()
                    yield from self._read(self._settling.take(now, self._next_iteration))
                yield None
                time.sleep(_TICK_S)
            give_up_at = time.monotonic() + 1.0  # A run that goes on always has more.
            while self._note(changes) and time.monotonic() < give_up_at:
                pass
            yield from self._read(self._settling.take(math.inf, self._next_iteration))
            if changes.fault:
                raise redis.ConnectionError(changes.fault)

    def _note(self, changes: Changes) -> bool:
        spans = next(changes.until(0), [])
        ended = [(start, _end(self._reader) if stop is None else stop) for start, stop in spans]
        self._settling.note(ended, time.monotonic())
        return bool(spans)

    def _read(self, spans: Iterable[tuple[int, int]]) -> Iterator[Row]:
        done = 0
        for start, stop in spans:
            for result in self._reader.history(None, max(start, done), stop):
                row = as_row(result, self._keys.selects)
                if not self._digests.update(result.iteration, hash(repr(row))):
                    continue
                self.late += result.iteration < self._next_iteration
                if result.attempt > self._attempt:
                    self._attempt, self._next_iteration = result.attempt, 0
                self._next_iteration = max(self._next_iteration, result.iteration + 1)
                yield row
            done = max(done, stop)
