"""The rows to export: a run as it stands, or as it goes on."""

import math
import time
from collections.abc import Callable, Iterable, Iterator

from runfold.reader.export.settling import Digests, Settling
from runfold.reader.export.sink import Row, as_row
from runfold.reader.following.turns import Turns
from runfold.reader.following.watcher import ChangeWatcher
from runfold.reader.patterns import Patterns
from runfold.reader.sources.interface import StoredRun
from runfold.reader.sources.values import Block, Span

_TICK_S = 0.1


def rows_so_far(run: StoredRun, keys: Patterns) -> Iterator[Row]:
    return (as_row(result, keys.selects) for result in run.results(Span(0, _end(run))))


def blocks_so_far(run: StoredRun, keys: Patterns) -> Iterator[Block]:
    return run.blocks(Span(0, _end(run)), keys.selects)


def _end(run: StoredRun) -> int:
    return max(run.newest(1), default=-1) + 1


class Follower:
    """Gives each result once it has settled, and again if it changes after that."""

    def __init__(self, run: StoredRun, keys: Patterns, settle_s: float) -> None:
        self.late = 0  # Rows given for an iteration at or before one that was given earlier.
        self._run = run
        self._watcher = ChangeWatcher(run)
        self._keys = keys
        self._settling = Settling(settle_s)
        self._digests = Digests()
        self._turns = Turns()
        self._next_iteration = 0

    def rows(self, is_stopped: Callable[[], bool]) -> Iterator[Row | None]:
        """None stands for a pause. Once stopped it gives all that is left, settled or not."""
        while not is_stopped():
            with self._watcher.tolerated():
                self._note_changes()
                yield from self._read(self._settling.take(time.monotonic(), self._next_iteration))
            yield None
            time.sleep(_TICK_S)
        self._note_changes()
        while spans := self._settling.take(math.inf, self._next_iteration):
            yield from self._read(spans)

    def _note_changes(self) -> None:
        spans = self._watcher.changed(waits=False)
        ended = [(start, _end(self._run) if stop is None else stop) for start, stop in spans]
        self._settling.note(ended, time.monotonic())

    def _read(self, spans: Iterable[tuple[int, int]]) -> Iterator[Row]:
        done = 0
        for start, stop in spans:
            for result in self._run.results(Span(max(start, done), stop)):
                row = as_row(result, self._keys.selects)
                if not self._digests.update(result.iteration, hash(repr(row))):
                    continue
                self.late += result.iteration < self._next_iteration
                after = result.iteration + 1
                is_turn = self._turns.is_turn(result.iteration, result.attempt)
                self._next_iteration = after if is_turn else max(self._next_iteration, after)
                yield row
                if is_turn and self._digests.forget_from(after):
                    # A sink drops its later points here, those that still stand too.
                    self._settling.note([(after, _end(self._run))], time.monotonic())
                    return
            done = max(done, stop)
