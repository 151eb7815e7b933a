"""The calls that read one attempt's results, and the part of a run that every source shares."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, Protocol

import numpy as np

from runfold.core.result import Result
from runfold.core.stored.reports import WorkerReport, stored_reports
from runfold.core.stored.run_record import RECORD_FIELD, RunRecord
from runfold.core.stored.system import Reading, stored_readings
from runfold.core.stored.text import parse
from runfold.core.stored.troubles import TROUBLES_FIELD, Troubles
from runfold.reader.sources.hashes import Hash, as_block, as_column, as_result
from runfold.reader.sources.interface import RunSource
from runfold.reader.sources.records import RunMeta
from runfold.reader.sources.values import (
    WHOLE_RUN,
    Block,
    Column,
    Flags,
    Iterations,
    Outline,
    Selects,
    Span,
)

_PINNED_PAGE = 32  # Results that are read between two checks that their attempt is still the last.


class ResultSource(Protocol):
    """One attempt's results, wherever they are. `StoredRun` describes each call."""

    def iterations(self, spans: Sequence[Span]) -> Iterations: ...

    def newest(self, count: int) -> list[int]: ...

    def count(self) -> int: ...

    def result(self, iteration: int) -> Result | None: ...

    def results(self, span: Span, selects: Selects | None) -> Iterator[Result]: ...

    def blocks(self, span: Span, selects: Selects | None) -> Iterator[Block]: ...

    def columns(self, iterations: Iterations, fields: Sequence[str]) -> dict[str, Column]: ...

    def in_columns(self, iterations: Iterations) -> Flags: ...

    def latest(self, suffix: str) -> Result | None: ...


class HashResults(ABC):
    """Most of `Results`, for those that come as a hash for each iteration."""

    @abstractmethod
    def hash(self, iteration: int) -> Hash: ...

    @abstractmethod
    def pages(self, span: Span) -> Iterator[list[Hash]]: ...

    @abstractmethod
    def cells(self, iterations: Sequence[int], names: Sequence[bytes]) -> list[list[Any]]: ...

    def result(self, iteration: int) -> Result | None:
        return as_result(self.hash(iteration))

    def results(self, span: Span, selects: Selects | None) -> Iterator[Result]:
        found = (as_result(stored, selects) for page in self.pages(span) for stored in page)
        return (result for result in found if result is not None)

    def blocks(self, span: Span, selects: Selects | None) -> Iterator[Block]:
        return (as_block(page, selects) for page in self.pages(span))

    def columns(self, iterations: Iterations, fields: Sequence[str]) -> dict[str, Column]:
        rows = self.cells(iterations.tolist(), [field.encode() for field in fields])
        return {field: as_column([row[at] for row in rows]) for at, field in enumerate(fields)}

    def in_columns(self, iterations: Iterations) -> Flags:
        return np.zeros(len(iterations), bool)


class BaseRun(ABC):
    """The calls of a `StoredRun` that follow from its `meta` hash and its `Results`."""

    def __init__(self, source: RunSource, name: str, attempt: int | None) -> None:
        self.source = source
        self.name = name
        self._attempt = attempt

    @abstractmethod
    def meta(self) -> RunMeta:
        """Raises ValueError for a later layout."""

    @abstractmethod
    def meta_field(self, name: str) -> bytes | None: ...

    @abstractmethod
    def board(self, name: str) -> Mapping[bytes, bytes]:
        """A hash in which workers post: `reports`, `hosts` or `endings`; or users' `edits`."""

    @abstractmethod
    def current_results(self) -> ResultSource: ...

    @abstractmethod
    def earlier_results(self, meta: RunMeta, attempt: int) -> ResultSource: ...

    def iterations(self, spans: Sequence[Span] = (WHOLE_RUN,)) -> Iterations:
        return self._results().iterations(spans)

    def newest(self, count: int) -> list[int]:
        return self._results().newest(count)

    def count(self) -> int:
        return self._results().count()

    def result(self, iteration: int) -> Result | None:
        return self._results().result(iteration)

    def results(self, span: Span = WHOLE_RUN, selects: Selects | None = None) -> Iterator[Result]:
        is_pinned = self._is_pinned_to_last()
        found = self._results().results(span, selects)
        if not is_pinned:
            yield from found
            return
        while (page := list(islice(found, _PINNED_PAGE))) and self._is_pinned_to_last():
            span = Span(page[-1].iteration + 1, span.stop)
            yield from page
        if not self._is_pinned_to_last():
            yield from self.results(span, selects)

    def blocks(self, span: Span = WHOLE_RUN, selects: Selects | None = None) -> Iterator[Block]:
        is_pinned = self._is_pinned_to_last()
        for block in self._results().blocks(span, selects):
            if is_pinned and not self._is_pinned_to_last():
                break
            if len(block.iterations):
                span = Span(int(block.iterations[-1]) + 1, span.stop)
                yield block
        if is_pinned and not self._is_pinned_to_last():
            yield from self.blocks(span, selects)

    def columns(self, iterations: Iterations, fields: Sequence[str]) -> dict[str, Column]:
        return self._results().columns(iterations, fields) if fields else {}

    def in_columns(self, iterations: Iterations) -> Flags:
        return self._results().in_columns(iterations)

    def latest(self, suffix: str = "") -> Result | None:
        return self._results().latest(suffix)

    def config(self) -> dict[str, Any]:
        meta = self._checked_meta()
        field = meta.tree.attempts[self._attempt_in(meta)].config
        stored = field and self.meta_field(field)
        return dict(parse(stored.decode())) if stored else {}

    def record(self) -> RunRecord:
        self.meta()  # A source of files looks for a newer save.
        return RunRecord.load(self.meta_field(RECORD_FIELD), self.board("edits"))

    def reports(self) -> dict[str, WorkerReport]:
        return stored_reports(self.board("reports"))

    def readings(self) -> dict[str, list[Reading]]:
        return stored_readings(self.board("hosts"))

    def troubles(self) -> Troubles | None:
        self.meta()  # A source of files looks for a newer save.
        packed = self.meta_field(TROUBLES_FIELD)
        return Troubles.unpack(packed) if packed else None

    def outline(self) -> Outline:
        meta = self._checked_meta()
        return Outline(meta.fork_points(), meta.state.highest, meta.state.floor)

    def _checked_meta(self) -> RunMeta:
        """Raises for a later layout, and for an attempt that the run does not have."""
        meta = self.meta()
        last = meta.tree.current
        if self._attempt is not None and not 0 <= self._attempt <= last:
            raise LookupError(f"run {self.name!r} has attempts 0 to {last}, not {self._attempt}")
        return meta

    def _attempt_in(self, meta: RunMeta) -> int:
        return meta.tree.current if self._attempt is None else self._attempt

    def _is_pinned_to_last(self) -> bool:
        """If so, a resume in mid-read would replace the results that were asked for."""
        return self._attempt is not None and self._attempt == self._checked_meta().tree.current

    def _results(self) -> ResultSource:
        """Looked up for each read, since a resume moves the results of the attempt before it."""
        if (
            self._attempt is not None
            and self._attempt < (meta := self._checked_meta()).tree.current
        ):
            return self.earlier_results(meta, self._attempt)
        return self.current_results()
