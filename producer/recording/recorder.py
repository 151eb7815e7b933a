"""The caller's half of a Producer: tracks that fill, and are emptied into the queue.

A signal handler may exit, or call the Producer, between any two bytecodes here. So each value is
always in its track, in a row or in the queue, and nothing is reduced on this side.
"""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

from runfold.core.limits import MAX_KEYS
from runfold.core.options import Options
from runfold.core.reducers.base import Spec, require
from runfold.producer.batches import Batch, BatchQueue, Chunk, Kind, Row, as_array, promises_in
from runfold.producer.recording.layouts import Layout, Layouts
from runfold.producer.recording.tensors import start_transfers
from runfold.producer.recording.tracks import FOLD_AT, Track, calls_to_move
from runfold.producer.threads import uninterrupted
from runfold.producer.warner import Warner

_MAX_LOOSE = 1_000_000  # Values in rows and chunks, even on devices, before they are folded.

# The work that each of these makes for the packer, counted in plain values.
_CHUNK_COST = 500  # It also means that at most 2,000 small tensors wait on a device.
_ROW_COST = 10
_KEY_COST = 200
_BATCH_COST = 4000

_Answer = TypeVar("_Answer")


class Recorder:
    """Keeps the tracks, and hands their entries over as batches."""

    def __init__(self) -> None:
        self.by_spelling: dict[Any, Track] = {}  # By key as text, and as each call has spelt it.
        self.layouts = Layouts()
        self.closed = False
        self._tracks: dict[str, Track] = {}
        self._lists: list[list[Any]] = []  # Every track's entries, from before anyone can append.

    def connect(self, queue: BatchQueue, warn: Warner, start_delivery: Callable[[], None]) -> None:
        """Starts empty. The tracks stay the same objects, since `metric()` handles hold them."""
        self._queue = queue
        self.warn = warn
        self._start_delivery = start_delivery
        self._lock = threading.RLock()  # Keeps two threads from moving the same entries.
        self._is_in_use = False  # Delivery has started, and there has been no close.
        self._has_promises = False  # Any track may have.
        self._loose = 0  # About how many values the rows, and the chunks in the tracks, hold.
        self.rows: list[Row] = []  # Each is older than all that the tracks of its keys hold.
        for track in self.tracks:
            track.empty()

    @property
    def tracks(self) -> list[Track]:
        return list(self._tracks.values())  # In one call, as another thread may be adding a key.

    @property
    def has_entries(self) -> bool:
        return bool(self.rows) or any(self._lists)

    def track(self, key: str, spelling: Any, given: tuple[Any, ...], timed: bool) -> Track:
        """The key's track, made by its first call and checked against later ones."""
        if (track := self._tracks.get(key)) is None:
            track = self.declare(key, Options(*given).resolve()._replace(timed=timed))
        track.accept(given, timed)  # Even for a new key: another thread may have got there first.
        self.by_spelling[key] = self.by_spelling[spelling] = track
        return track

    def declare(self, key: str, spec: Spec, restored: bool = False) -> Track:
        """The key's track, which has this spec unless it is there already."""
        if (track := self._tracks.get(key)) is None:
            require(len(self._tracks) < MAX_KEYS, f"a Producer may log at most {MAX_KEYS} keys")
            new = Track(key, spec, restored)
            self._lists.append(new.entries)
            track = self._tracks.setdefault(key, new)
        self.by_spelling[key] = track
        return track

    def add(self, track: Track, entry: Any) -> None:
        if not self._is_in_use and not self._begin_use():
            return
        track.add(entry)
        if type(entry) is Chunk:
            self._has_promises = self._has_promises or track.has_promises
            self._loose += entry.values.size + _CHUNK_COST
            if self._loose > _MAX_LOOSE:
                self._queue.wait_for_room(self._hand_over(Batch("fold")))
        if len(track.entries) >= FOLD_AT:
            self.fold(track)

    def add_row(self, layout: Layout, values: tuple[float, ...]) -> bool:
        """A value for each of the layout's tracks, in one append. False if they need `add`."""
        if not self._is_in_use or any(layout.lists):
            return False
        self.rows.append((layout.tracks, values))
        self._loose += len(values) + _ROW_COST
        if self._loose > _MAX_LOOSE:
            self._queue.wait_for_room(self._hand_over(Batch("fold")))
        return True

    def fold(self, track: Track) -> None:
        """Has a full track reduced, so that memory stays flat between flushes."""
        taken: list[Any] = []
        batch = self._hand_over(Batch("fold", entries=taken), [track])
        if len(taken) == 2 and not taken[0] and not track.mixed:
            # The packer takes either form. This one spares it fetching each float from our cache.
            taken[1] = as_array(taken[1])
        self._queue.wait_for_room(batch)

    def flush(self, iteration: int | None) -> None:
        if self._is_in_use or self._begin_use():
            self._queue.wait_for_room(self._hand_over(Batch("flush", iteration=iteration)))

    def flush_batch(self, batch: Batch) -> None:
        """For one that speaks for another thread, or for an earlier moment."""
        if self._is_in_use or self._begin_use():
            self._queue.wait_for_room(self._hand_over(batch))

    def close(self, kind: Kind) -> None:
        """May be repeated, to finish a close that was interrupted. The first one queued counts."""
        self.closed, self._is_in_use = True, False
        for track in self.tracks:
            track.shut()
        if not self._queue.finished:
            self._hand_over(Batch(kind))

    def once_reduced(self, tracks: Iterable[Track], ask: Callable[[], _Answer]) -> _Answer:
        """Has the packer's thread call `ask` once it has reduced all that the tracks hold."""
        answers: list[Future[_Answer]] = []

        def answer() -> None:
            outcome: Future[_Answer] = Future()
            try:
                outcome.set_result(ask())
            except Exception as error:
                outcome.set_exception(error)
            answers.append(outcome)

        if not self._queue.finished:
            self._start_delivery()
            self._hand_over(Batch("fold", then=answer), tracks)
            self._queue.wait_for(lambda: answers)
        return answers[0].result() if answers else ask()  # A packer that has finished is no rival.

    def _begin_use(self) -> bool:
        if not self.closed:
            self._start_delivery()
            self._is_in_use = True
        if self.closed:  # Perhaps only just, by another thread or a signal handler.
            self._is_in_use = False
            self.warn("closed", "the Producer is closed, so what is logged now is ignored")
        return self._is_in_use

    def _hand_over(self, batch: Batch, tracks: Iterable[Track] | None = None) -> Batch:
        """Queues the batch, with all rows and the entries of these tracks, or of all."""
        if tracks is None:
            batch.cost, self._loose = self._loose, 0
            tracks = self.tracks if any(self._lists) else ()  # Often all is in rows.
        batch.cost += _BATCH_COST
        lists = self._take_on(batch, tracks) if tracks else ()
        uninterrupted(
            self._lock.acquire,
            *calls_to_move([self.rows, *lists], batch.entries),
            *self._queue.calls_to_put(batch),
            self._lock.release,
        )
        return batch

    def _take_on(self, batch: Batch, tracks: Iterable[Track]) -> list[list[Any]]:
        """Gives the batch those of the tracks that have entries, and returns their lists."""
        batch.keys = filled = [track for track in tracks if track.entries]
        lists = [track.entries for track in filled]
        batch.cost += _KEY_COST * len(lists) + sum(map(len, lists))
        if self._has_promises:
            owing = (track.entries.copy() for track in filled if track.has_promises)
            start_transfers(promise for entries in owing for promise in promises_in(entries))
        return lists
