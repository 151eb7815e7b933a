"""The training threads' side: tracks that fill, and are emptied into a queue of batches."""

import threading
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from time import monotonic, time
from typing import Any

from runfold.core.limits import MAX_KEYS
from runfold.core.options import Options
from runfold.core.reducers.base import require
from runfold.producer.recording.tensors import OnDevice, Promise, start_transfers
from runfold.producer.recording.tracks import Track, promises_in

_BATCH_COST = 100  # A batch's own memory, counted in values.


@dataclass(slots=True)
class Batch:
    """Entries taken from their tracks. With a `kind` it ends in a snapshot; without, in none."""

    taken: list[tuple[Track, list[Any]]]
    cost: int  # About how many values it holds.
    kind: str | None = None
    iteration: int | None = None
    wall_time: float = field(default_factory=time)
    monotonic_time: float = field(default_factory=monotonic)
    promises: list[Promise] = field(default_factory=list)
    seq: int | None = None  # Set once its snapshot is in the outbox.


class Buffers:
    def __init__(self) -> None:
        self.by_key: dict[Any, Track] = {}  # By key as text, and as each call has spelt it.
        self.tracks: list[Track] = []
        self.start()

    def start(self) -> None:
        """Empties everything, in place, because `metric()` handles point into the tracks."""
        self.lock = threading.RLock()  # Reentrant for a signal handler that flushes.
        self.batches: deque[Batch] = deque()
        self.queued_cost = 0  # Of all batches ever.
        self.loose = 0  # About how many values the chunks in the tracks hold.
        self.unflushed = False  # Whether values were taken by a batch that ends in no snapshot.
        for track in self.tracks:
            track.start(track.tally.spec)

    def track(self, key: str, options: Options, timed: bool = False) -> Track:
        """The key's track, made by its first call and checked against later ones."""
        with self.lock:
            if track := self.by_key.get(key):
                track.accept(options, timed)
                return track
            require(len(self.tracks) < MAX_KEYS, f"a Producer may log at most {MAX_KEYS} keys")
            return self.add(Track(key, options.resolve()._replace(timed=timed)))

    def add(self, track: Track) -> Track:
        self.tracks.append(track)  # First, so that a flush can't miss what is logged next.
        self.by_key[track.key] = track
        return track

    def has_values(self) -> bool:
        return self.unflushed or any(track.entries for track in self.tracks)

    def take(
        self, tracks: Iterable[Track], kind: str | None = None, iteration: int | None = None
    ) -> Batch:
        """Queues the tracks' entries. What another thread appends meanwhile stays for the next."""
        with self.lock:
            taken, cost, promises = [], _BATCH_COST, []
            for track in tracks:
                if entries := track.entries:
                    count = len(entries)
                    # No call between these two, so no signal handler can flush the same values.
                    copy = entries[:count]
                    del entries[:count]
                    taken.append((track, copy))
                    cost += count
                    if track.has_promises:
                        promises += promises_in(copy)
            if tracks is self.tracks:
                cost, self.loose = cost + self.loose, 0
            if promises:
                start_transfers(each for each in promises if isinstance(each, OnDevice))
            self.unflushed = kind not in ("flush", "rest") and (self.unflushed or bool(taken))
            batch = Batch(taken, cost, kind, iteration, promises=promises)
            self.queued_cost += cost
            self.batches.append(batch)
            return batch
