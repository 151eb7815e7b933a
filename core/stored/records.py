"""What an aggregator stores about a run, apart from its results and its tree of attempts.

A record is stored as the msgpack list of its fields. So that old records keep opening, and workers
of an older release can read new ones, fields are only ever added at the end, with a default. Times
are the server's unless said otherwise.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache
from typing import Any, Self

import msgpack

from runfold.core.names import is_launch_of
from runfold.core.stored.keys import LAYOUT_VERSION

UNNUMBERED = -1  # The window of guests' snapshots that have not been given an iteration yet.
ALL_SEALED = -1

Texts = dict[str, dict[str, str]]  # Key → suffix → the field's text, as it stands in a hash.


@cache
def _values_of(kind: type[Any]) -> Any:
    """As `attrgetter` of its slots, in under half the time. Every snapshot has a record packed."""
    return eval(f"lambda r: ({''.join(f'r.{name}, ' for name in kind.__slots__)})")


def _as_list(record: Any) -> Any:
    return _values_of(record.__class__)(record)


class Packable:
    """A dataclass with slots that is stored as the msgpack list of its fields."""

    __slots__ = ()

    def pack(self) -> bytes:
        packed: bytes = msgpack.packb(_as_list(self), default=_as_list)
        return packed

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        return cls.from_list(msgpack.unpackb(data))

    @classmethod
    def from_list(cls, values: list[Any]) -> Self:
        return cls(*values[: len(cls.__slots__)])


def pack_each(records: Mapping[str, Packable | None]) -> dict[str, bytes]:
    """Those that are not None. It is quicker than packing them one by one."""
    pack = msgpack.Packer(default=_as_list).pack
    return {name: pack(_as_list(each)) for name, each in records.items() if each}


class Clock(IntEnum):
    """How well a process's times are known on the server's clock, from worst to best."""

    OWN = 0  # Its own clock has to be trusted.
    FOLDER = 1  # By the clock of its spool folder, in which it found no other file.
    FOLDER_AFTER_OTHERS = 2  # The same, and its spool names those that were there before it.
    SERVER = 3  # A snapshot of its has arrived without delay.


@dataclass(slots=True)
class Process(Packable):
    """One Producer, and all that its snapshots have shown. It reads this to learn of warnings."""

    worker: str
    guest: bool
    started: float  # By its own clock.
    launch: str | None
    resume_from: int | None
    parent: str | None
    start: int  # Its place in the tree's starts.
    joined: float
    seen: float = 0.0  # When it was last heard from, other than through `sync`.
    flushed: float = 0.0  # Its last explicit flush, by its own clock.
    left: float | None = None
    iteration: int = -1  # The highest that it has flushed.
    removed_through: int = -1  # keep_iterations has removed its layers up to this one.
    seq: int = 0  # The highest that has arrived.
    gaps: list[list[int]] = field(default_factory=list)  # [first, last] of those that have not.
    came_back: bool = False  # It took a worker's place while the others went on.
    overwrote: int | None = None  # The lowest iteration at which its values replaced others'.
    refused: int = 0
    reason: str = ""  # For the last refusal.
    warning: str = ""  # One a line.
    last_refused: int = 0  # The highest sequence number among its refused snapshots.
    lone: bool = False
    worked_until: float = 0.0  # Its last explicit flush or close, by its own clock.
    # Layout 1 ends here. `layout1.py` says which of the fields above meant something else in it.
    name: str = ""
    world_size: int | None = None
    clock: int = Clock.OWN
    clock_offset_s: float = 0.0  # Added to a time by its own clock, it gives the server's.
    first: int | None = None  # The iteration of its first explicit flush.
    first_flushed: float = 0.0  # By its own clock.
    advances: int = 0  # How many explicit flushes have raised `iteration`.
    lowest: int | None = None  # The lowest iteration with a layer that it may be the author of.
    last_time: float = 0.0  # Of its newest snapshot of any kind, by its own clock.
    keys: bytes = b""  # A sample of all that it has logged.
    repeats: dict[str, int] = field(default_factory=dict)  # Earlier author → lowest iteration.
    config: str | None = None  # The field of `meta` that holds its config.
    settled: list[Any] | None = None  # [attempt, fork point], where layout 1 had decided them.
    from_scratch: bool = False
    first_keys: bytes = b""  # `keys` as its first iteration left it, if that has grown since.
    second: int | None = None  # The second iteration that it flushed.
    usual_keys: bytes = b""  # A sample of those that it logged in both of its first two.
    sparse: bool = False
    reruns: bool = False

    @property
    def began(self) -> float:
        return self.started + self.clock_offset_s


@dataclass(slots=True)
class RunState(Packable):
    """A run's counters and cursors, which every commit stores."""

    layout1_attempts: list[list[Any]] = field(default_factory=list)  # Empty once migrated.
    reached: int = -1  # No higher iteration has ever had a snapshot.
    highest: int = -1  # Of those published.
    published: int = 0  # How many iterations have a result.
    floor: int = -1  # keep_iterations has removed the results up to this one.
    held_bytes: int = 0  # Of the acknowledged snapshots that are still in the stream.
    held_entries: int = 0
    refused: int = 0
    lost: int = 0
    duplicates: int = 0
    notices: int = 0
    stale_from: int | None = None  # Lifetime totals from here on need another pass.
    correcting_from: int | None = None  # How far the present pass has come.
    rewrite: list[Any] | None = None  # A rewrite of the results that is under way.
    awaited_from: int | None = None  # No earlier iteration has a remainder `WHILE_AWAITED`.


@dataclass(slots=True)
class WindowRecord(Packable):
    """An iteration whose snapshots are still in the stream."""

    size: int = 0  # Of those snapshots, in bytes.
    first: float | None = None  # When the first that is not merged yet arrived.
    opened: float | None = None  # The same, of a worker and not a guest.
    written: float = 0.0  # When it was last published.
    merged: int = 0  # How many of its entries, in the order they were filed, its layers cover.
    sealed: int = 0  # How many of the iteration's layers come from snapshots that are gone.
    has_guests: bool = False

    def count_sealed(self, layers: int) -> int:
        """Given how many layers the iteration has, which a record made without them can't know."""
        return layers if self.sealed == ALL_SEALED else self.sealed


class Place(IntEnum):
    """Where a layer's body is."""

    RESULT = 0  # It is the only layer that the run now shows there, so the public hash holds it.
    SHELF = 1
    NOWHERE = 2  # keep_iterations has removed it. Its shares of lifetime totals still count.


class Kept(IntEnum):
    """For how long a sealed layer keeps a remainder (`core/remainder.py`)."""

    NOT = 0
    UNTIL_COMPLETE = 1
    WHILE_AWAITED = 2  # Until no live worker lags there.


@dataclass(slots=True)
class Layer(Packable):
    """What one start of the job logged in one iteration, apart from the values themselves."""

    author: str  # One of that start's processes, so that a new verdict needs no new record.
    number: int  # Unique within the iteration.
    place: int = Place.RESULT
    revision: int = 0
    time: float = 0.0  # Of its last flush.
    snapshots: int = 0  # How many it was merged from.
    deltas: dict[str, float] = field(default_factory=dict)  # Its shares of lifetime totals.
    scripts: list[bytes] = field(default_factory=list)  # A sample of each kind of worker's keys.
    keys_digest: int = 0  # Equal for layers with the same keys.
    remainder: int = Kept.NOT

    def shelved(self) -> list[int]:
        """Its numbers on the shelf: its own for its body, and `~number` for its remainder."""
        return [self.number] * (self.place == Place.SHELF) + [~self.number] * bool(self.remainder)


@dataclass(slots=True)
class Stack(Packable):
    """All the layers of one iteration, those of earlier attempts too. The sealed come first."""

    iteration: int
    layers: list[Layer]

    @classmethod
    def from_list(cls, values: list[Any]) -> Self:
        return cls(values[0], list(map(Layer.from_list, values[1])))


@dataclass(slots=True)
class LayerBody(Packable):
    """A layer's values, without lifetime totals."""

    about: dict[str, str]  # Who flushed, and when: `:status`, `:workers` and so on.
    metrics: Texts


@dataclass(slots=True)
class PackedRemainder(Packable):
    """A remainder, as it lies on the shelf."""

    data: bytes
    version: int = 1


@dataclass(slots=True)
class Totals(Packable):
    """The lifetime sums at one iteration."""

    iteration: int
    deltas: dict[str, float]
    totals: dict[str, float]
    hidden: list[str]  # Keys that this iteration's result uses for something else.


@dataclass(slots=True)
class Source(Packable):
    """Where a metric's fields in `latest` come from."""

    iteration: int
    first: int  # No earlier iteration has the metric.
    suffixes: list[str]  # Empty if that iteration has lost the metric, until an earlier is found.


@dataclass(slots=True)
class Presence(Packable):
    """An aggregator's entry in the registry, which it renews while it lives."""

    until: float
    only_run: str | None = None
    more_runs: list[str] = field(default_factory=list)  # That it serves beside `only_run`.
    launch: str | None = None  # Any run of this launch is soon among `more_runs`.
    history: str = ""  # The URL of the one that it writes, with no credentials.
    returned: float = 0.0  # When it last reached the server again, after a fault.
    lost: float = 0.0  # When it had last reached the server before that fault.

    def serves(self, run: str, now: float, launch: str | None = None) -> bool:
        """Given a worker's `launch`, also whether it is about to."""
        is_expected = self.launch is not None and is_launch_of(self.launch, launch)
        is_listed = self.only_run in (None, run) or run in self.more_runs
        return now < self.until and (is_listed or is_expected)


def stored_state(layout: bytes | None, state: bytes | None) -> RunState:
    """A run's state, from two fields of its `meta` hash."""
    if layout not in (None, b"1", b"%d" % LAYOUT_VERSION):
        assert layout is not None
        raise ValueError(f"the run is stored in layout {layout.decode()}; upgrade runfold")
    return RunState.unpack(state) if state else RunState()
