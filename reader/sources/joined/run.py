"""One run, read from Redis and from its history."""

from dataclasses import replace
from typing import Any

from runfold.reader.sources.composed_results import ComposedResults
from runfold.reader.sources.files.run import FileRun, saved_worker_fields
from runfold.reader.sources.health import DeadLetter, RunHealth
from runfold.reader.sources.interface import RunSource
from runfold.reader.sources.joined.layers import JoinedLayers
from runfold.reader.sources.joined.results import JoinedResults
from runfold.reader.sources.joined.tiers import Tiers
from runfold.reader.sources.records import RunMeta
from runfold.reader.sources.redis.run import RedisRun
from runfold.reader.sources.results import BaseRun, Results
from runfold.reader.sources.values import WHOLE_RUN, Changes, Span

_BOTH = " "  # Between Redis's part of a version and the history's.


class JoinedRun(BaseRun):
    """A `StoredRun`. While Redis has no state of the run, its history answers for it."""

    def __init__(
        self, source: RunSource, live: RedisRun, tiers: Tiers, attempt: int | None
    ) -> None:
        super().__init__(source, live.name, attempt)
        self._live = live
        self._tiers = tiers

    def worker_fields(self, iteration: int) -> dict[str, dict[str, Any]]:
        meta = self._checked_meta()
        attempt = self._attempt_in(meta)
        if found := self._live.worker_fields(iteration, meta, attempt):
            return found
        files = self._tiers.files(self._tiers.split(Span(0, 0)))
        return saved_worker_fields(files, meta, attempt, iteration) if files else {}

    def changes(self, since: str | None, wait_s: float = 0.0) -> Changes:
        known_live, _, known_saved = (since or "").partition(_BOTH)
        found = self._live.changes(known_live or None, wait_s)
        if (whole := self._in_history_alone()) is None:
            return found._replace(spans=[WHOLE_RUN]) if known_saved else found
        saved = whole.changes(known_saved or None)
        return Changes(found.version + _BOTH + saved.version, found.spans or saved.spans)

    def health(self) -> RunHealth:
        live = self._live.health()
        if (whole := self._in_history_alone()) is None:
            return live
        saved = whole.health()
        return replace(
            saved, aggregator=live.aggregator, backlog=live.backlog, heard_s=live.heard_s
        )

    def launches(self) -> set[str]:
        return self._live.launches()

    def backlog_age_s(self) -> float:
        return self._live.backlog_age_s()

    def dead_letters(self, most: int) -> list[DeadLetter]:
        return self._live.dead_letters(most)

    def meta(self) -> RunMeta:
        found = self._live.meta()
        whole = None if found.is_stored else self._tiers.whole()
        return whole.meta() if whole else found

    def meta_field(self, name: str) -> bytes | None:
        return (self._in_history_alone() or self._live).meta_field(name)

    def current_results(self) -> Results:
        return JoinedResults(self._live.current_results(), self._tiers)

    def earlier_results(self, meta: RunMeta, attempt: int) -> Results:
        if meta.state.layout1_attempts:
            return self._live.archived_results(meta, attempt)
        if whole := self._in_history_alone():
            return whole.earlier_results(meta, attempt)
        layers = JoinedLayers(self._live.layers, self._tiers)
        return ComposedResults(layers, self._live.lineage(meta), attempt)

    def _in_history_alone(self) -> FileRun | None:
        if not self._tiers.is_history_known or self._live.meta().is_stored:
            return None
        return self._tiers.whole()
