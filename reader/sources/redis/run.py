"""One run, read from Redis."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from runfold.config.redis.client import Server
from runfold.config.redis.layers import LayerReader
from runfold.core.attempt_history import fields_by_worker
from runfold.core.result import Result
from runfold.core.stored import layout1
from runfold.core.stored.held import unpack_held
from runfold.core.stored.keys import RunKeys
from runfold.core.stored.records import Process
from runfold.core.stored.text import parse
from runfold.core.wire.decoder import Decoder
from runfold.core.wire.snapshot import Snapshot
from runfold.reader.sources.health import DeadLetter, RunHealth
from runfold.reader.sources.interface import RunSource
from runfold.reader.sources.redis import health, notices
from runfold.reader.sources.redis.composed_results import ComposedResults
from runfold.reader.sources.redis.hashes import as_column, as_result
from runfold.reader.sources.redis.lineage import META_FIELDS, RunMeta, run_meta
from runfold.reader.sources.redis.stored_results import StoredResults
from runfold.reader.sources.values import WHOLE_RUN, Changes, Column, Iterations, Outline, Span

LONGEST_WAIT_S = 1.0

_NEWEST_SNAPSHOTS = 4


class RedisRun:
    """A `StoredRun`, where each call is described."""

    def __init__(
        self,
        source: RunSource,
        server: Server,
        patient_server: Server,
        keys: RunKeys,
        attempt: int | None,
        silence_s: float,
    ) -> None:
        self.name = keys.run
        self.source = source
        self._server = server
        self._patient_server = patient_server
        self._keys = keys
        self._attempt = attempt
        self._silence_s = silence_s
        self._knows_layout = False

    def iterations(self, spans: Sequence[Span] = (WHOLE_RUN,)) -> Iterations:
        return np.array(self._results().iterations(spans), np.int64)

    def newest(self, count: int) -> list[int]:
        return self._results().newest(count)

    def count(self) -> int:
        return self._results().count()

    def result(self, iteration: int) -> Result | None:
        return as_result(self._results().hash(iteration))

    def results(
        self, span: Span = WHOLE_RUN, selects: Callable[[str], bool] | None = None
    ) -> Iterator[Result]:
        reading = self._results()
        for page in reading.pages(span):
            # An attempt that was the last when this began may have been replaced in its hashes.
            is_pinned = self._attempt is not None and isinstance(reading, StoredResults)
            if is_pinned and isinstance(self._results(), ComposedResults):
                yield from self.results(span, selects)
                return
            for stored in page:
                if (result := as_result(stored, selects)) is not None:
                    span = Span(result.iteration + 1, span.stop)
                    yield result

    def columns(self, iterations: Iterations, fields: Sequence[str]) -> dict[str, Column]:
        if not fields:
            return {}
        rows = self._results().cells(iterations.tolist(), [field.encode() for field in fields])
        return {field: as_column([row[at] for row in rows]) for at, field in enumerate(fields)}

    def latest(self, suffix: str = "") -> Result | None:
        return as_result(self._results().latest(suffix))

    def worker_fields(self, iteration: int) -> dict[str, dict[str, Any]]:
        client, meta = self._server.client, self._meta()
        hosts = unpack_held(client.get(self._keys.held(iteration)) if iteration >= 0 else None)
        payloads = self._server.payloads(self._keys.snapshots, list(hosts))
        decoded = zip(hosts, Decoder().decode([data or b"" for data in payloads]), strict=True)
        snapshots = {entry_id: each for entry_id, each in decoded if isinstance(each, Snapshot)}
        if not snapshots or len(snapshots) < len(hosts):  # It is sealed, perhaps just now.
            return {}
        if meta.state.layout1_attempts:  # It kept no hosts.
            lineage = meta.lineage(client.hgetall(self._keys.processes))
            start = layout1.start_at(iteration, meta.tree)
            hosts = dict.fromkeys(hosts, layout1.authors_of(lineage.processes).get(start))
        senders = {each.header.process for each in snapshots.values()}
        names = [name.encode() for name in senders.union(filter(None, hosts.values()))]
        records = client.hmget(self._keys.processes, names)
        lineage = meta.lineage(dict(zip(names, records, strict=True)))
        return fields_by_worker(snapshots, hosts, iteration, lineage, self._attempt_in(meta))

    def config(self) -> dict[str, Any]:
        meta = self._meta()
        field = meta.tree.attempts[self._attempt_in(meta)].config
        stored = field and self._server.client.hget(self._keys.meta, field)
        return dict(parse(stored.decode())) if stored else {}

    def outline(self) -> Outline:
        meta = self._meta()
        return Outline(meta.fork_points(), meta.state.highest, meta.state.floor)

    def changes(self, since: str | None, wait_s: float = 0.0) -> Changes:
        found = notices.changes_since(self._server, self._keys, since)
        if found.spans or wait_s <= 0:
            return found
        wait_s = min(wait_s, LONGEST_WAIT_S)
        notices.wait_for_notice(self._patient_server, self._keys, found.version, wait_s)
        return notices.changes_since(self._server, self._keys, found.version)

    def health(self) -> RunHealth:
        return health.run_health(self._server, self._keys, self._silence_s)

    def launches(self) -> set[str]:
        # The stream first: a snapshot leaves it only after its process has got a record.
        entries = self._server.client.xrevrange(self._keys.snapshots, count=_NEWEST_SNAPSHOTS)
        decoded = Decoder().decode([fields.get(b"data", b"") for _, fields in entries])
        found = {each.header.launch for each in decoded if isinstance(each, Snapshot)}
        records = self._server.client.hvals(self._keys.processes)
        found |= {Process.unpack(record).launch for record in records}
        return {launch for launch in found if launch is not None}

    def backlog_age_s(self) -> float:
        return health.backlog_age_s(self._server, self._keys)

    def dead_letters(self, most: int) -> list[DeadLetter]:
        return health.dead_letters(self._server, self._keys, most)

    def _meta(self) -> RunMeta:
        """Raises for a later layout, and for an attempt that the run does not have."""
        fields = self._server.client.hmget(self._keys.meta, META_FIELDS)
        meta, self._knows_layout = run_meta(*fields), fields[0] is not None
        last = meta.tree.current
        if self._attempt is not None and not 0 <= self._attempt <= last:
            raise LookupError(f"run {self.name!r} has attempts 0 to {last}, not {self._attempt}")
        return meta

    def _attempt_in(self, meta: RunMeta) -> int:
        return meta.tree.current if self._attempt is None else self._attempt

    def _results(self) -> StoredResults | ComposedResults:
        """Looked up for each read, since a resume moves the results of the attempt before it."""
        server, keys = self._server, self._keys
        if self._attempt is not None or not self._knows_layout:
            meta = self._meta()
            if (attempt := self._attempt_in(meta)) < meta.tree.current:
                if meta.state.layout1_attempts:
                    return StoredResults.archived(server, keys, meta.tree, attempt)
                lineage = meta.lineage(server.client.hgetall(keys.processes))
                return ComposedResults(LayerReader(server, keys), lineage, attempt)
        return StoredResults.current(server, keys)
