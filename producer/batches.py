"""Where recording meets delivery: the queue of batches, and what is in one."""

import struct
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, groupby
from operator import itemgetter
from queue import SimpleQueue
from threading import get_ident
from time import monotonic, time
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from runfold.core.reducers.base import Floats, Spec
from runfold.core.reducers.columns import Array
from runfold.producer.threads import Notifier

# The work that may wait in the queue, in units of `Batch.cost`: about a tenth of a second.
_MAX_BACKLOG = 2_000_000
_WORTH_WAKING = 100_000  # Folds alone don't wake the packer for less: a switch of threads is dear.

# A "fold" only reduces its entries, to free their memory. The other kinds end in a snapshot.
Kind = Literal["fold", "join", "flush", "close", "drop"]


class Promise(Protocol):
    """Numbers that a device is still working on."""

    size: int

    def ready(self) -> bool:
        """Whether `read` would return at once."""

    def read(self) -> Floats: ...

    def as_item(self) -> Any: ...


class Chunk(NamedTuple):
    """An entry for values that came as an array, or that are still on a device."""

    values: Floats | Promise
    weights: Floats | Promise | None
    # Only for a reducer of samples, whose arrays keep their shapes and types.
    targets: Array | Promise | None = None
    ids: Array | Promise | None = None


class Reduced(NamedTuple):
    """An entry for values that came as a state of their key's reducer."""

    state: Any


def as_array(floats: Sequence[float]) -> Floats:
    return np.frombuffer(struct.Struct(f"{len(floats)}d").pack(*floats))  # 4× as fast as np.array.


def promises_in(entries: Sequence[Any]) -> list[Promise]:
    parts = (part for entry in entries if type(entry) is Chunk for part in entry)
    return [part for part in parts if part is not None and not isinstance(part, np.ndarray)]


class LoggedKey(Protocol):
    """What delivery may know of a key. It changes none of it."""

    @property
    def key(self) -> str: ...

    @property
    def spec(self) -> Spec: ...

    @property
    def mixed(self) -> bool:
        """Whether an entry may be something other than a float."""

    @property
    def has_promises(self) -> bool: ...


Row = tuple[Sequence[LoggedKey], Sequence[float]]  # Keys, and one value of each.


@dataclass(slots=True)
class Batch:
    """What some keys had logged at one moment, and what is to be done with it."""

    kind: Kind
    keys: Sequence[LoggedKey] = ()
    # A list of `Row`s. Then for each key, a list of its later entries: floats, `(value, weight)`
    # tuples, `Chunk`s, `Reduced` states, or items' texts. In a fold with no rows, a list of floats
    # may have become an array.
    entries: list[Any] = field(default_factory=list)
    iteration: int | None = None  # None stands for the next one.
    cost: int = 0  # The work of packing it, counted in plain values.
    then: Callable[[], None] | None = None  # Runs on the packer's thread, once this is reduced.
    config: str | None = None  # Replaces the run's, with the next snapshot.
    wall_time: float = field(default_factory=time)
    monotonic_time: float = field(default_factory=monotonic)
    thread: int = field(default_factory=get_ident)
    cost_before: int = 0  # Of all the batches that were queued ahead of it.
    seq: int | None = None  # The last sequence number in use once this was packed.

    def by_key(self) -> list[tuple[LoggedKey, Any]]:
        """The keys that have entries, each with all of them in the order of their logging."""
        rows, *lists = self.entries or [()]
        own = [each for each in zip(self.keys, lists, strict=True) if len(each[1])]
        if not rows:
            return own
        runs = [
            zip(keys, zip(*map(itemgetter(1), alike), strict=True), strict=True)
            for keys, alike in groupby(rows, itemgetter(0))
        ]
        if len(runs) == 1 and not own:
            return list(runs[0])
        joined: dict[LoggedKey, list[Any]] = defaultdict(list)
        for key, entries in chain(*runs, own):
            joined[key] += entries
        return list(joined.items())


class BatchQueue:
    """Any thread puts batches in. The packer's thread takes them out, in order."""

    def __init__(self) -> None:
        self.last_flush: Batch | None = None
        # For the watch to take: each one's monotonic time and iteration, and whether it had values.
        self.packed_flushes: deque[tuple[float, int | None, bool]] = deque(maxlen=256)
        self.finished = False  # The packer has seen a close, and takes nothing more.
        self._batches: deque[Batch] = deque()
        self._arrivals: SimpleQueue[None] = SimpleQueue()  # Wakes the packer.
        self._wake_packer = partial(self._arrivals.put, None)
        self._progress = Notifier()
        self._cost_in = self._cost_out = 0  # Estimates: two threads may miss each other's update.
        self._waits_for_device = False
        self._packers_thread: int | None = None

    def calls_to_put(self, batch: Batch) -> list[Callable[[], None]]:
        """For `uninterrupted`, so that filling the batch and queueing it can be one step."""
        batch.cost_before = self._cost_in
        self._cost_in += batch.cost
        calls: list[Callable[[], None]] = [partial(self._batches.append, batch)]
        if batch.kind != "fold" or batch.then or self._cost_in - self._cost_out > _WORTH_WAKING:
            calls.append(self._wake_packer)
        if batch.kind == "flush":
            calls.append(partial(setattr, self, "last_flush", batch))
        return calls

    def wait_for_room(self, batch: Batch) -> None:
        """Gives the packer the processor while it is far behind, which is what bounds memory.

        This is never a wait for a device, a disk or the network.
        """
        if batch.cost_before - self._cost_out > _MAX_BACKLOG:
            self.wait_for(partial(self._has_room_for, batch))

    def _has_room_for(self, batch: Batch) -> bool:
        is_near = batch.cost_before - self._cost_out <= _MAX_BACKLOG
        return is_near or self._waits_for_device or batch.seq is not None

    def wait_for(self, condition: Callable[[], object]) -> None:
        """Until the packer has made it true, or has finished.

        A finaliser may call from the packer's own thread, or when Python has stopped all threads.
        """
        if get_ident() != self._packers_thread and not sys.is_finalizing():
            self._progress.wait_for(lambda: condition() or self.finished)

    def waiting(self) -> list[Batch]:
        """Those that are yet to be packed."""
        return [] if self.finished else [each for each in self._batches.copy() if each.seq is None]

    @contextmanager
    def next(self) -> Iterator[Batch]:
        """Waits for a batch, which stays in the queue until the block ends."""
        self._packers_thread = get_ident()
        while not (self._batches and self._arrivals.empty()):
            self._arrivals.get()
        batch = self._batches[0]
        try:
            yield batch
        finally:
            batch.keys, batch.entries = (), []
            self._batches.popleft()
            self._cost_out = batch.cost_before + batch.cost
            self.finished = batch.kind in ("close", "drop")
            self._progress.notify()

    @contextmanager
    def waiting_for_device(self) -> Iterator[None]:
        self._waits_for_device = True
        self._progress.notify()
        try:
            yield
        finally:
            self._waits_for_device = False
