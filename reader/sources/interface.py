"""What a place that keeps runs must be able to answer. Nothing here writes.

A source may be a server, a folder of files, or one in front of the other. So no call promises
that anything is live: a source of files trails its runs, and has no aggregators.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from runfold.core.result import Result
from runfold.core.stored.reports import WorkerReport
from runfold.core.stored.run_record import RunRecord
from runfold.core.stored.system import Reading
from runfold.core.stored.troubles import Troubles
from runfold.reader.sources.health import DeadLetter, RunHealth, ServiceHealth
from runfold.reader.sources.overview import Overview
from runfold.reader.sources.values import (
    WHOLE_RUN,
    Block,
    Changes,
    Column,
    Flags,
    Iterations,
    Outline,
    Selects,
    Span,
)


class RunSource(Protocol):
    """A place that keeps runs. Any call that reads, here or in its runs, may raise its `faults`."""

    @property
    def place(self) -> str:
        """Its URL or folder, with no password."""

    @property
    def faults(self) -> tuple[type[Exception], ...]:
        """The errors that mean that the place is at fault, and not the caller or runfold."""

    def explain(self, fault: BaseException) -> str:
        """Which place it is and what is wrong with it, in a few words and with no password."""

    def may_pass(self, fault: BaseException) -> bool:
        """Whether waiting may mend it, as it won't mend a wrong password."""

    def check(self) -> None:
        """Raises one of `faults` unless the place answers. It needs only a worker's rights."""

    def run_names(self, within_s: float | None = None) -> list[str]:
        """The most recently active first.

        With `within_s`, only those where a worker began, closed or lacked an aggregator so lately.
        """

    def has_run(self, name: str) -> bool: ...

    def run(self, name: str, attempt: int | None = None) -> "StoredRun":
        """A run as it stands, or one attempt as it was left. It reads nothing yet."""

    def overviews(self, names: Sequence[str]) -> Iterator[tuple[str, Overview | ValueError]]:
        """Each run with its overview, or with why it can't be read. Far faster than one by one."""

    def service_health(self) -> ServiceHealth: ...

    def close(self) -> None:
        """Lets go of its connections, and never raises. The next read opens new ones."""


class StoredRun(Protocol):
    """One run in a source. One that does not exist reads as empty.

    A read raises ValueError for a run that a later release stored, and LookupError for an attempt
    that the run does not have. Which results belong to which attempt is known only behind here.
    """

    @property
    def name(self) -> str: ...

    @property
    def source(self) -> RunSource: ...

    # Results, of the attempt that was asked for.

    def iterations(self, spans: Sequence[Span] = (WHOLE_RUN,)) -> Iterations:
        """Those that have a result, within `spans`, which are in order and apart."""

    def newest(self, count: int) -> list[int]:
        """The highest `count` iterations that have a result, in rising order."""

    def count(self) -> int:
        """How many iterations have a result."""

    def result(self, iteration: int) -> Result | None: ...

    def results(self, span: Span = WHOLE_RUN, selects: Selects | None = None) -> Iterator[Result]:
        """In order, and never all in memory at once."""

    def blocks(self, span: Span = WHOLE_RUN, selects: Selects | None = None) -> Iterator[Block]:
        """The same, with no Python object for a number: the fast way to read a whole run."""

    def columns(self, iterations: Iterations, fields: Sequence[str]) -> dict[str, Column]:
        """Whole fields at once, such as `loss` and `:time`: the fast way to read a curve."""

    def in_columns(self, iterations: Iterations) -> Flags:
        """Which of them `columns` would read from files, where many cost no more than a few."""

    def latest(self, suffix: str = "") -> Result | None:
        """Each field that ends in `suffix`, from the highest iteration that has its metric."""

    def worker_fields(self, iteration: int) -> dict[str, dict[str, Any]]:
        """Each worker's own fields, in worker order.

        Of a sealed iteration, that is what history keeps (`core/own_values.py`), if there is one.
        """

    def config(self) -> dict[str, Any]:
        """The attempt's own, or else that of the nearest earlier one that has a config."""

    # The run as it stands, whichever attempt was asked for.

    def outline(self) -> Outline: ...

    def record(self) -> RunRecord:
        """Its group, tags and notes, with users' edits, and where it came from."""

    def changes(self, since: str | None, wait_s: float = 0.0) -> Changes:
        """What has changed after the version `since`, waiting up to `wait_s` for something to.

        It is the whole run if `since` is None, or if the source can no longer tell.
        """

    def health(self) -> RunHealth: ...

    def reports(self) -> dict[str, WorkerReport]:
        """The last report under each worker id, which may be from an earlier attempt."""

    def troubles(self) -> Troubles | None:
        """Where NaNs and differing workers may be. None if the first release published it all."""

    def readings(self) -> dict[str, list[Reading]]:
        """Each host's system readings, oldest first."""

    def launches(self) -> set[str]:
        """The launch ids of its workers, also of the newest that no aggregator has met yet."""

    def backlog_age_s(self) -> float:
        """How long the oldest snapshot that no aggregator has committed has waited."""

    def dead_letters(self, most: int) -> list[DeadLetter]:
        """The newest first."""
