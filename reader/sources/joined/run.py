"""One run, read from Redis and from its history."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from runfold.core.names import worker_order
from runfold.reader.sources.composed_results import ComposedResults
from runfold.reader.sources.files.own_values import kept_fields, records_at
from runfold.reader.sources.files.run import FileRun
from runfold.reader.sources.health import DeadLetter, RunHealth
from runfold.reader.sources.interface import RunSource
from runfold.reader.sources.joined.layers import JoinedLayers
from runfold.reader.sources.joined.results import JoinedResults
from runfold.reader.sources.joined.tiers import Tiers
from runfold.reader.sources.records import RunMeta
from runfold.reader.sources.redis.run import RedisRun
from runfold.reader.sources.results import BaseRun, ResultSource
from runfold.reader.sources.values import WHOLE_RUN, Changes, Span

_BOTH = " "  # Between Redis's part of a version and the history's.


def with_live_part(saved: RunHealth, live: RunHealth) -> RunHealth:
    """For a run of which Redis has no state, though it may have workers and snapshots."""
    return replace(saved, aggregator=live.aggregator, backlog=live.backlog, heard_s=live.heard_s)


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
        fields = self._live.worker_fields(iteration, meta, attempt)
        if fields and (meta.state.layout1_attempts or not self._live.has_sealed_layer(iteration)):
            return fields
        kept = self._kept_fields(iteration, meta, attempt)
        workers = sorted(fields.keys() | kept.keys(), key=worker_order)
        return {worker: fields.get(worker, {}) | kept.get(worker, {}) for worker in workers}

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
        return with_live_part(whole.health(), live)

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

    def board(self, name: str) -> Mapping[bytes, bytes]:
        whole = self._in_history_alone()
        return {**(whole.board(name) if whole else {}), **self._live.board(name)}

    def current_results(self) -> ResultSource:
        return JoinedResults(self._live.current_results(), self._tiers)

    def earlier_results(self, meta: RunMeta, attempt: int) -> ResultSource:
        if meta.state.layout1_attempts:
            return self._live.archived_results(meta, attempt)
        if whole := self._in_history_alone():
            return whole.earlier_results(meta, attempt)
        layers = JoinedLayers(self._live.layers, self._tiers)
        return ComposedResults(layers, self._live.lineage(meta), attempt)

    def _kept_fields(
        self, iteration: int, meta: RunMeta, attempt: int
    ) -> dict[str, dict[str, Any]]:
        """What outlasts the snapshots: in history, or in Redis until the next save."""
        if not 0 <= iteration < 2**63:
            return {}
        stacks, unsaved = self._live.layers.stacks_at([iteration]), self._live.own(iteration)
        split = self._tiers.split(Span(iteration, iteration + 1))
        if not split.has_state:
            whole = self._tiers.whole()
            return whole.fields_of(iteration, attempt) if whole else {}
        if not (split.mark and (stacks or split.records_have_left(np.array([iteration]))[0])):
            return {}
        files = self._tiers.files(split)
        records = records_at(files, iteration)
        layers = stacks[0].layers if stacks else records.stack.layers
        shown = self._live.lineage(meta).shown(layers, iteration, attempt)
        return kept_fields(shown, files, records, unsaved)

    def _in_history_alone(self) -> FileRun | None:
        if not self._tiers.is_history_known or self._live.meta().is_stored:
            return None
        return self._tiers.whole()
