"""Where a process's snapshots are, from packed until Redis can no longer lose them.

In order of age: `replay` (acknowledged), `front` (next to send: to be replayed, or read from the
spool), the spool file, and `fresh`. Only the sender and the keeper take the lock, which is held
over disk I/O. What the packer and callers use takes none.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice, takewhile
from typing import NamedTuple

from runfold.config.settings import Settings
from runfold.core.limits import MAX_SNAPSHOT_BYTES, MIB
from runfold.producer.delivery.link import BATCH_BYTES, BATCH_PARCELS
from runfold.producer.delivery.rolling import RollingSpool
from runfold.producer.delivery.spool import Label, Parcel, Spool
from runfold.producer.threads import Notifier
from runfold.producer.warner import Warner

_OVERHEAD_BYTES = 250  # Of a parcel in memory, so that tiny ones count for what they take.


class Counts(NamedTuple):
    """What became of a Producer's flushes."""

    sent: int = 0
    spooled: int = 0
    dropped: int = 0


def _size(parcel: Parcel) -> int:
    return len(parcel.data) + _OVERHEAD_BYTES


def _flushes(parcels: Iterable[Parcel]) -> int:
    return sum(parcel.counted for parcel in parcels)


class Outbox:
    """The packer puts parcels in, the sender takes them, and the keeper moves them to disk."""

    def __init__(self, settings: Settings, label: Label, warn: Warner) -> None:
        self._settings = settings
        self._label = label
        self._warn = warn
        self._lock = threading.Lock()
        self._replay: deque[Parcel] = deque()
        self._replay_bytes = 0
        self._front: deque[Parcel] = deque()
        self._spool: Spool | None = None
        self._rolling: RollingSpool | None = None  # Offline, it takes the place of `_spool`.
        if settings.offline:
            self._rolling = RollingSpool(settings.spool_dir, label, settings.spool_bytes)
        self._spool_from = 0  # The first sequence number in the spool.
        self._spool_fails = False
        self._fresh: deque[tuple[Parcel, float]] = deque()  # Each with its monotonic time.
        self._bytes_in = self._bytes_out = 0  # Of `fresh`; two counters, as two threads write.
        self._flushes = self._sent = self._spooled = 0
        self._closed = False
        self.acknowledged = 0  # The last sequence number that Redis has or, offline, the spool.
        self.dropped = 0
        self.last_put = 0  # A sequence number, as above.
        self.complete = False  # Nothing more will be put.
        self.arrivals = Notifier()  # Of a change to either of those two.

    def put(self, parcel: Parcel, flushed_at: float) -> None:
        limit: int = self._settings.buffer_bytes
        if not self._spool_fails:  # The disk will take the excess, unless it hangs.
            limit += 2 * MAX_SNAPSHOT_BYTES
        if parcel.counted and self._fresh and self._fresh_bytes() + _size(parcel) > limit:
            self._warn("drop", "snapshots are being dropped: neither Redis nor the disk takes them")
            self.note_dropped()
            return
        self._flushes += parcel.counted
        self._bytes_in += _size(parcel)
        self._fresh.append((parcel, flushed_at))
        self.last_put = parcel.seq
        self.arrivals.notify()

    def note_complete(self) -> None:
        self.complete = True
        self.arrivals.notify()

    def note_dropped(self) -> None:
        self._flushes += 1
        self.dropped += 1

    def holds(self, seq: int) -> bool:
        """Whether any parcel up to `seq` is in memory alone."""
        with suppress(IndexError):
            if (first := self._front[0]).seq <= seq and not self._on_disk(first):
                return True
        with suppress(IndexError):
            return self._fresh[0][0].seq <= seq
        return False

    def counts(self) -> Counts:
        """Whatever is in memory alone counts as dropped, as it will be if the process ends."""
        return Counts(self._sent, self._spooled, self._flushes - self._sent - self._spooled)

    def next_batch(self) -> tuple[int, list[Parcel]]:
        """The sequence number that Redis must already have, and the parcels to send after it."""
        with self._lock:
            batch: list[Parcel] = []
            if not self._closed:
                self._load_front()
                size = 0
                for index in range(min(len(self._front or self._fresh), BATCH_PARCELS)):
                    parcel = self._front[index] if self._front else self._fresh[index][0]
                    size += len(parcel.data)
                    if batch and size > BATCH_BYTES:
                        break
                    batch.append(parcel)
            return self._replay[-1].seq if self._replay else 0, batch

    def rewind(self, mark: int) -> None:
        """Redis has nothing after `mark`. Whatever it acknowledged past that is sent again."""
        with self._lock:
            if mark >= self.acknowledged or self._closed:
                return
            kept_from = self.acknowledged + 1
            while self._replay and self._replay[-1].seq > mark:
                parcel = self._replay.pop()
                self._replay_bytes -= _size(parcel)
                self._front.appendleft(parcel)
                self._count_sent(parcel, -1)
                kept_from = parcel.seq
            self.acknowledged = mark
            # Sequence number 1 is the join.
            gone = 0 if self._replay else min(kept_from - max(mark, 1) - 1, self._sent)
            if gone > 0:
                self._sent -= gone
                self._warn("lost", f"Redis lost {gone} snapshots that are too old to replay")

    def acknowledge(self, mark: int) -> None:
        """Redis has everything up to `mark`, even what was spooled while it was on its way."""
        with self._lock:
            while not self._closed:
                self._load_front()
                if self._front and self._front[0].seq <= mark:
                    self._keep_for_replay(self._front[0])
                    self._front.popleft()
                elif not self._front and self._fresh and self._fresh[0][0].seq <= mark:
                    self._keep_for_replay(self._fresh[0][0])
                    self._bytes_out += _size(self._fresh.popleft()[0])
                else:
                    return

    def spool_overdue(self, flushed_by: float) -> None:
        """Moves to disk what was flushed by that monotonic time, or all if memory is over full."""
        with self._lock:
            if self._fresh and not self._closed:
                over = self._fresh_bytes() > self._settings.buffer_bytes
                self._spool_fresh(time.monotonic() if over else flushed_by)

    def touch_spool(self) -> None:
        with self._lock:
            if self._rolling:
                self._rolling.touch()

    def close(self) -> None:
        """Spools all that is unsent, and leaves the files for `runfold sync`."""
        with self._lock:
            self._closed = True
            if self._rolling:
                self._spool_fresh(math.inf)
                self._rolling.close()
            elif self._flushes - self.dropped > self._sent:
                self._spool_fresh(math.inf)
                self._spool_rewound()
            if spool := self._spool:
                self._spool = None
                with suppress(OSError):
                    spool.close() if self._spooled else spool.remove()
            for queue in (self._replay, self._front, self._fresh):
                queue.clear()

    def forget_spool(self) -> None:
        """In a forked child: lets go of the parent's file, whose lock would outlive the parent."""
        if spool := self._rolling or self._spool:
            spool.close()

    def _fresh_bytes(self) -> int:
        return self._bytes_in - self._bytes_out

    def _on_disk(self, parcel: Parcel) -> bool:
        return self._spool is not None and parcel.seq >= self._spool_from

    def _count_sent(self, parcel: Parcel, step: int) -> None:
        self._sent += step * parcel.counted
        if self._on_disk(parcel):
            self._spooled -= step * parcel.counted

    def _keep_for_replay(self, parcel: Parcel) -> None:
        self._count_sent(parcel, 1)
        self.acknowledged = parcel.seq
        self._replay.append(parcel)
        self._replay_bytes += _size(parcel)
        while self._replay_bytes > self._settings.replay_bytes:
            self._replay_bytes -= _size(self._replay.popleft())

    def _load_front(self) -> None:
        """Refills an empty `front` from the spool, or removes the spool once all of it is sent."""
        spool = self._spool
        if self._front or spool is None:
            return
        size = 0
        with suppress(OSError):
            while size < BATCH_BYTES and (parcel := spool.read()):
                self._front.append(parcel)
                size += _size(parcel)
        if not self._front:
            if spool.unread_bytes:
                self._warn(
                    "damaged", f"{spool.path} is damaged; {self._spooled} snapshots are lost"
                )
            self._spool, self._spooled, self._spool_fails = None, 0, False
            with suppress(OSError):  # If it stays, `sync` will find that Redis has it all.
                spool.remove()

    def _spool_fresh(self, flushed_by: float) -> None:
        """Moves what was flushed by then, or as much of it as the limit and the disk take."""
        fresh = self._fresh.copy()  # The packer may append at any time.
        due = (parcel for parcel, _ in takewhile(lambda each: each[1] <= flushed_by, fresh))
        taken: list[Parcel] = []
        count = 1 if self._spool_fails else len(fresh)  # Trying a full disk stays cheap.
        while count:
            taken += islice(due, max(count - len(taken), 0))
            if not (parcels := taken[:count]):
                return
            self._spool_fails = not self._write(parcels)
            if self._spool_fails:
                count = len(parcels) // 2
                continue
            self._spooled += _flushes(parcels)
            for _ in parcels:
                self._bytes_out += _size(self._fresh.popleft()[0])
            del taken[: len(parcels)]
            count = 2 * len(parcels)

    def _write(self, parcels: list[Parcel]) -> bool:
        """Spools all of them or none."""
        if self._rolling and self._spool_fails:
            self._rolling.recount()
        spool = self._rolling or self._spool
        room = self._settings.spool_bytes - (spool.size if spool else 0)
        if sum(map(_size, parcels)) > room:
            limit = f"{self._settings.spool_bytes / MIB:g} MiB"
            self._warn("spool full", f"the spool is at its limit of {limit} (spool_bytes)")
            return False
        try:
            if self._rolling:
                self._rolling.append(parcels)
                self.acknowledged = parcels[-1].seq
            elif self._spool:
                self._spool.append(parcels)
            else:
                self._spool_from = parcels[0].seq
                self._spool = Spool.create(self._settings.spool_dir, self._label, parcels)
        except OSError as error:
            self._note_disk_fault(error)
            return False
        return True

    def _spool_rewound(self) -> None:
        """What was to be replayed is older than the spool, so it gets a file of its own."""
        parcels = [parcel for parcel in self._front if not self._on_disk(parcel)]
        if parcels:
            try:
                Spool.create(self._settings.spool_dir, self._label, parcels).close()
                self._spooled += _flushes(parcels)
            except OSError as error:
                self._note_disk_fault(error)

    def _note_disk_fault(self, error: OSError) -> None:
        self._warn("disk", f"can't spool to {self._settings.spool_dir}: {error.strerror or error}")
