"""What an aggregator stores about a run, apart from its results.

A record is stored as the msgpack list of its fields. So that old records keep opening, fields are
only ever added at the end, with a default; an older release ignores them. Times are the server's
unless said otherwise.
"""

from dataclasses import dataclass, field
from functools import cache
from operator import attrgetter
from typing import Any, Self

import msgpack

from runfold.core.names import is_launch_of
from runfold.core.stored.keys import LAYOUT_VERSION

FLOATING = -1  # Stands for the iteration of guests' snapshots that have not been given one yet.


@cache
def _values_of(kind: type[Any]) -> Any:
    return attrgetter(*kind.__slots__)


def _as_list(record: Any) -> Any:
    return _values_of(record.__class__)(record)


class Record:
    __slots__ = ()

    def pack(self) -> bytes:
        packed: bytes = msgpack.packb(_as_list(self), default=_as_list)
        return packed

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        return cls._from_list(msgpack.unpackb(data))

    @classmethod
    def _from_list(cls, values: list[Any]) -> Self:
        return cls(*values[: len(cls.__slots__)])


@dataclass(slots=True)
class Process(Record):
    """One Producer. It reads its own record to learn of refusals and warnings."""

    worker: str
    guest: bool
    started: float  # By its own clock.
    launch: str | None
    resume_from: int | None
    parent: str | None
    attempt: int  # -1 for a job that the first attempt took over from before it was ever heard of.
    joined: float
    seen: float = 0.0  # When it was last heard from, other than through `sync`.
    flushed: float = 0.0  # When its last explicit flush arrived.
    left: float | None = None
    iteration: int = -1  # The highest that it has flushed.
    replaces_through: int = -1  # The highest that earlier processes of its worker flushed.
    seq: int = 0  # The highest that has arrived.
    gaps: list[list[int]] = field(default_factory=list)  # [first, last] of those that have not.
    may_rerun: bool = False  # A lone script whose first flush may start an attempt.
    barred: bool = False  # It should have started an attempt, but came through `sync`.
    refused: int = 0
    reason: str = ""  # For the last refusal.
    warning: str = ""
    last_refused: int = 0  # The highest sequence number among its refused snapshots.
    lone: bool = False
    worked_until: float = 0.0  # Its last explicit flush or close, by its own clock.


@dataclass(slots=True)
class Attempt(Record):
    launch: str | None = None
    resume_from: int | None = None
    started: float | None = None  # By its first worker's clock; None until a worker has joined.
    first_join: float | None = None  # Of anyone, until a worker has joined.
    last_join: float = 0.0
    world_size: int | None = None
    config_from: str | None = None  # The worker whose config is kept.
    opened_after: int | None = None  # If a lone script opened the run: its first iteration - 1.

    @property
    def last_inherited(self) -> int | None:
        """The last iteration that it leaves to the jobs before it, if it takes over from them."""
        return self.opened_after if self.resume_from is None else self.resume_from


@dataclass(slots=True)
class RunState(Record):
    attempts: list[Attempt] = field(default_factory=lambda: [Attempt()])
    head: int = -1  # The iteration that the workers flushed most recently, at the front.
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

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        attempts, *rest = msgpack.unpackb(data)
        return cls._from_list([list(map(Attempt._from_list, attempts)), *rest])


@dataclass(slots=True)
class WindowRecord(Record):
    """An iteration that is not sealed."""

    size: int = 0  # Of its snapshots, in bytes.
    first: float | None = None  # When its first snapshot arrived.
    opened: float | None = None  # When the first of a worker, not a guest, arrived.
    last: float = 0.0
    revision: int = -1
    written: float = 0.0
    missing: list[str] = field(default_factory=list)
    merged: int = 0  # How many of its entries, in the order they were filed, its result covers.


@dataclass(slots=True)
class Totals(Record):
    """The lifetime sums at one iteration."""

    iteration: int
    deltas: dict[str, float]
    totals: dict[str, float]
    hidden: list[str]  # Keys that this iteration's result uses for something else.


@dataclass(slots=True)
class Source(Record):
    """Where a metric's fields in `latest` come from."""

    iteration: int
    first: int  # No earlier iteration has the metric.
    suffixes: list[str]  # Empty if that iteration has lost the metric, until an earlier is found.


@dataclass(slots=True)
class Presence(Record):
    """An aggregator's entry in the registry, which it renews while it lives."""

    until: float
    only_run: str | None = None
    more_runs: list[str] = field(default_factory=list)  # That it serves beside `only_run`.
    launch: str | None = None  # Any run of this launch is soon among `more_runs`.

    def serves(self, run: str, now: float, launch: str | None = None) -> bool:
        """Given a worker's `launch`, also whether it is about to."""
        is_expected = self.launch is not None and is_launch_of(self.launch, launch)
        is_listed = self.only_run in (None, run) or run in self.more_runs
        return now < self.until and (is_listed or is_expected)


def stored_state(layout: bytes | None, state: bytes | None) -> RunState:
    """A run's state, from two fields of its `meta` hash."""
    if layout is not None and layout != b"%d" % LAYOUT_VERSION:
        raise ValueError(f"the run is stored in layout {layout.decode()}; upgrade runfold")
    return RunState.unpack(state) if state else RunState()
