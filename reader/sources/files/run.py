"""One run, read from its folder."""

import time
import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from runfold.core.stored.records import Process
from runfold.history.errors import Cause, HistoryError
from runfold.history.folder import History
from runfold.history.manifest import Manifest
from runfold.reader.sources.composed_results import ComposedResults
from runfold.reader.sources.files.own_values import kept_fields, records_at
from runfold.reader.sources.files.saved_layers import SavedLayers
from runfold.reader.sources.files.saved_results import SavedResults
from runfold.reader.sources.health import DeadLetter, HistoryHealth, RunHealth
from runfold.reader.sources.interface import RunSource
from runfold.reader.sources.overview import Overview, overview_of
from runfold.reader.sources.records import META_FIELDS, RunMeta, recorded_health, run_meta
from runfold.reader.sources.results import BaseRun, ResultSource
from runfold.reader.sources.values import WHOLE_RUN, Changes, Span, joined

_POLL_DISK_S, _POLL_STORE_S = 0.1, 1.0
# Heartbeats alone cause no save, so files can't tell a long iteration from an aggregator that died
# with its job. For this long, workers count as what they were at the last save.
_TRUSTED_S = 600.0


class UnreadableRunError(HistoryError, ValueError):
    """One run's folder is at fault, so the other runs of its history still read."""


class FileRun(BaseRun):
    """A `StoredRun`. Each read starts from the newest save."""

    def __init__(
        self, source: RunSource, history: History, name: str, attempt: int | None, silence_s: float
    ) -> None:
        super().__init__(source, name, attempt)
        self.files = history.run(name)
        self._address = history.address
        self._silence_s = silence_s
        self._checked: Manifest | None = None

    def refresh(self) -> Manifest:
        try:
            manifest = self.files.refresh()
            if manifest is not self._checked:
                self.files.check_for_strangers()
                self._checked = manifest
        except HistoryError as error:
            if error.cause is Cause.UNREACHABLE:
                raise
            raise UnreadableRunError(error.where, error.cause, error.detail) from None
        return manifest

    def worker_fields(self, iteration: int) -> dict[str, dict[str, Any]]:
        return self.fields_of(iteration, self._attempt_in(self._checked_meta()))

    def fields_of(self, iteration: int, attempt: int) -> dict[str, dict[str, Any]]:
        lineage = self.meta().lineage(self._hash("processes"))
        records = records_at(self.files, iteration)
        shown = lineage.shown(records.stack.layers, iteration, attempt)
        return kept_fields(shown, self.files, records)

    def changes(self, since: str | None, wait_s: float = 0.0) -> Changes:
        found = self._changes(since)
        if found.spans or wait_s <= 0:
            return found
        time.sleep(min(wait_s, _POLL_DISK_S if self._address.scheme == "file" else _POLL_STORE_S))
        return self._changes(since)

    def overview(self) -> Overview:
        meta = self.meta()
        return overview_of(self._health(meta), meta, *map(self._hash, ("meta", "latest", "edits")))

    def health(self) -> RunHealth:
        return self._health(self.meta())

    def _health(self, meta: RunMeta) -> RunHealth:
        manifest, now = self.files.manifest, time.time()
        processes, beats, endings = map(self._hash, ("processes", "beats", "endings"))
        records = self.name, meta, processes, beats, endings
        health = recorded_health(*records, now, self._silence_s)
        if now < manifest.saved_at + _TRUSTED_S:
            then = recorded_health(*records, min(now, manifest.saved_at), self._silence_s)
            health = replace(health, workers=then.workers)
        return replace(health, history=HistoryHealth(self._address.url, 0.0, ""))

    def launches(self) -> set[str]:
        self.refresh()
        found = {Process.unpack(record).launch for record in self._hash("processes").values()}
        return {launch for launch in found if launch is not None}

    def backlog_age_s(self) -> float:
        return 0.0

    def dead_letters(self, most: int) -> list[DeadLetter]:
        return []

    def _changes(self, since: str | None) -> Changes:
        forks, manifest = self.meta().fork_points(), self.files.manifest
        line = f"{manifest.origin}.{zlib.crc32(repr(forks).encode())}"  # A resume starts a new one.
        version = f"{line}.{manifest.serial}"
        known_line, _, serial = (since or "").rpartition(".")
        if known_line != line or not manifest.edited_since <= int(serial) <= manifest.serial:
            return Changes(version, [WHOLE_RUN])
        edits = (Span(first, last + 1) for at, first, last in manifest.edited if at > int(serial))
        return Changes(version, joined(edits))

    def _hash(self, name: str) -> Mapping[bytes, bytes]:
        return self.files.manifest.hashes.get(name, {})

    def meta(self) -> RunMeta:
        self.refresh()
        return run_meta(*map(self.meta_field, META_FIELDS))

    def meta_field(self, name: str) -> bytes | None:
        return self._hash("meta").get(name.encode())

    def board(self, name: str) -> Mapping[bytes, bytes]:
        self.refresh()
        return self._hash(name)

    def current_results(self) -> ResultSource:
        self.refresh()
        return SavedResults(self.files)

    def earlier_results(self, meta: RunMeta, attempt: int) -> ResultSource:
        lineage = meta.lineage(self._hash("processes"))
        return ComposedResults(SavedLayers(self.files), lineage, attempt)
