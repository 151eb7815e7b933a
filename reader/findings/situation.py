"""All that the verdicts rest on, as plain data. `gathering.py` reads it from a source."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from runfold.core.stored.reports import Ending, WorkerReport

SpellKind = Literal["nonfinite", "diverged"]


@dataclass(slots=True)
class Member:
    """One worker of the run as it stands. Guests are none."""

    worker: str
    state: Literal["live", "silent", "closed"]
    heard_at: float  # By the server's clock, as all times here are.
    iteration: int | None = None  # The highest that it has flushed.
    report: WorkerReport | None = None  # A worker of the first release sends none.

    @property
    def ending(self) -> Ending | None:
        return self.report.ending if self.report else None

    @property
    def next_iteration(self) -> int:
        """The one that it works on."""
        return 0 if self.iteration is None else self.iteration + 1


class Slowest(NamedTuple):
    """What one result says of a timer."""

    worker: str
    skew: float
    mean_s: float


@dataclass
class Timings:
    """Each worker's own seconds in each timer, over the last few iterations."""

    iterations: list[int] = field(default_factory=list)
    # Key → worker → its value in each of those iterations.
    seconds: dict[str, dict[str, list[float | None]]] = field(default_factory=dict)
    slowest: dict[str, list[Slowest]] = field(default_factory=dict)  # By key.


@dataclass
class Trends:
    """Some fields of the results, over many iterations: what tells since when."""

    iterations: list[int] = field(default_factory=list)
    fields: dict[str, list[float | None]] = field(default_factory=dict)
    slowest: dict[str, list[str | None]] = field(default_factory=dict)  # By timer.


class Sighting(NamedTuple):
    """One result in which a key has a NaN or an infinity, or workers that differ."""

    iteration: int
    workers: list[str]  # Empty for a NaN that nobody sent, as when a total overflows.
    among: int  # How many workers the result has.


class Spell(NamedTuple):
    """One key's trouble, from its first sighting to its last."""

    kind: SpellKind
    key: str
    first: Sighting
    last: Sighting
    is_over: bool  # The key has been in order since.


@dataclass
class Situation:
    """A run now, or as far as the iteration `until`."""

    run: str
    now: float
    members: list[Member]  # In worker order.
    world_size: int | None = None
    # The exit status of the run's command, if that has failed and no worker has.
    failed_with: int | None = field(default=None, kw_only=True)
    spells: list[Spell] = field(default_factory=list, kw_only=True)
    start: int = 0
    until: int | None = None
    guests_worked_at: float | None = None  # When a guest last logged or flushed.
    timings: Timings = field(default_factory=Timings)
    trends: Trends = field(default_factory=Trends)


def hosts_of(members: Iterable[Member]) -> list[str]:
    return list(dict.fromkeys(each.report.host for each in members if each.report))
