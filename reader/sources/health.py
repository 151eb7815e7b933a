"""What a source hands over about how its runs, workers and server are doing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from runfold.config.redis.hazards import Hazard
from runfold.core.stored.records import Presence


@dataclass(frozen=True)
class WorkerHealth:
    """One worker, as its heartbeats and the aggregator know it."""

    worker: str
    guest: bool
    state: Literal["live", "silent", "closed"]
    silent_s: float  # Since it was last heard from.
    iteration: int | None  # The highest that it has flushed.
    refused: int
    reason: str  # For the last refusal.
    process: str = ""


@dataclass(frozen=True)
class HistoryHealth:
    """How a run's history keeps up with it."""

    url: str
    lag_s: float  # How long the oldest change that it lacks has waited.
    fault: str  # Why the last save failed; empty if it did not.


@dataclass(frozen=True)
class RunHealth:
    """One run at one moment: how far it is, who works on it, and what has gone astray."""

    run: str
    now: float  # The server's time.
    attempt: int
    resumed_from: list[int | None]  # Of each attempt.
    iteration: int | None  # The highest published.
    iterations: int
    world_size: int | None
    workers: list[WorkerHealth]  # Of the current attempt, then guests.
    aggregator: str | None  # The one that holds the run.
    backlog: int  # Entries that no aggregator has committed.
    held_bytes: int
    refused: int
    lost: int
    duplicates: int
    unpublished: int = 0  # Iterations whose snapshots are committed, and wait for more.
    heard_s: float | None = None  # Since the last heartbeat of any process that has not closed.
    active_s: float | None = None  # Since anyone was last heard from, closed or not.
    launches: frozenset[str] = frozenset()  # Those of `workers`.
    met: frozenset[str] = frozenset()  # Every process that an aggregator has met, of any start.
    ended_as: str | None = None  # "failed" or "stopped": the first such end of these workers.
    failed_with: int | None = None  # The exit status, if that end is their command's failure.
    # What was guessed or overruled about each start, oldest first, with the start's attempt.
    restart_warnings: list[tuple[int, str]] = field(default_factory=list)
    history: HistoryHealth | None = None  # None if it has none.


@dataclass(frozen=True)
class DeadLetter:
    """Why an aggregator refused a snapshot."""

    time: float  # The server's.
    worker: str | None
    reason: str


@dataclass(frozen=True)
class Memory:
    """One server's use of memory."""

    used_bytes: int
    limit_bytes: int | None


@dataclass(frozen=True)
class Clients:
    """One server's connections."""

    connected: int
    limit: int  # Its `maxclients`.
    rejected: int  # For being over the limit, since the server started.


@dataclass(frozen=True)
class ServiceHealth:
    """What keeps all of a source's runs going."""

    aggregators: dict[str, Presence]  # Those that are live, by id.
    memory: list[Memory]  # Of each server that will say.
    hazards: list[Hazard]
    clients: Sequence[Clients] = ()
    has_evictable_keys: bool = False  # Other programs' keys make way when memory is full.
    back_s: float = math.inf  # Since the server started, or an aggregator reached it again.
    is_live: bool = True  # Files are not: they know of no aggregator, though there may be one.
    history_fault: str = ""  # Why the reader's own history can't be listed.
