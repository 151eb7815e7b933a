"""One run, read from Redis."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from runfold.config.redis.client import Server
from runfold.config.redis.layers import LayerReader
from runfold.core.attempt_history import fields_by_worker
from runfold.core.layers import Lineage
from runfold.core.own_values import Piece, unpack_pieces
from runfold.core.stored import layout1
from runfold.core.stored.held import unpack_held
from runfold.core.stored.keys import RunKeys
from runfold.core.stored.records import Process, WindowRecord
from runfold.core.wire.snapshot import Snapshot
from runfold.reader.sources.health import DeadLetter, RunHealth
from runfold.reader.sources.records import META_FIELDS, RunMeta, run_meta
from runfold.reader.sources.redis import health, notices
from runfold.reader.sources.redis.stored_results import StoredResults
from runfold.reader.sources.redis.tiers import Split, read_split
from runfold.reader.sources.values import Changes, Span

if TYPE_CHECKING:
    from runfold.core.wire.decoder import Invalid

LONGEST_WAIT_S = 1.0

_NEWEST_SNAPSHOTS = 4


class RedisRun:
    """What Redis has of a run. `joined/run.py` makes a `StoredRun` of it."""

    def __init__(
        self, server: Server, patient_server: Server, keys: RunKeys, silence_s: float
    ) -> None:
        self.name = keys.run
        self.layers = LayerReader(server, keys)
        self._server = server
        self._patient_server = patient_server
        self._keys = keys
        self._silence_s = silence_s
        self._knows_layout = False

    def meta(self) -> RunMeta:
        """Raises ValueError for a later layout."""
        fields = self._server.client.hmget(self._keys.meta, META_FIELDS)
        meta, self._knows_layout = run_meta(*fields), fields[0] is not None
        return meta

    def meta_field(self, name: str) -> bytes | None:
        stored: bytes | None = self._server.client.hget(self._keys.meta, name)
        return stored

    def lineage(self, meta: RunMeta) -> Lineage:
        return meta.lineage(self._server.client.hgetall(self._keys.processes))

    def split(self, span: Span, with_unsaved: bool) -> Split:
        return read_split(self._server, self._keys, span, with_unsaved)

    def current_results(self) -> StoredResults:
        if not self._knows_layout:
            self.meta()
        return StoredResults.current(self._server, self._keys)

    def archived_results(self, meta: RunMeta, attempt: int) -> StoredResults:
        return StoredResults.archived(self._server, self._keys, meta.tree, attempt)

    def worker_fields(
        self, iteration: int, meta: RunMeta, attempt: int
    ) -> dict[str, dict[str, Any]]:
        """From its snapshots, so there are none once the iteration is sealed."""
        client = self._server.client
        hosts = unpack_held(client.get(self._keys.held(iteration)) if iteration >= 0 else None)
        payloads = self._server.payloads(self._keys.snapshots, list(hosts))
        decoded = zip(hosts, _decoded([data or b"" for data in payloads]), strict=True)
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
        return fields_by_worker(snapshots, hosts, iteration, lineage, attempt)

    def has_sealed_layer(self, iteration: int) -> bool:
        """Whether an iteration that has snapshots also has values whose snapshots are gone."""
        packed = self._server.client.hget(self._keys.windows, iteration)
        return packed is None or WindowRecord.unpack(packed).sealed != 0

    def own(self, iteration: int) -> list[Piece]:
        """Workers' own values that history has yet to save."""
        return list(unpack_pieces(self._server.client.get(self._keys.own(iteration)) or b""))

    def changes(self, since: str | None, wait_s: float = 0.0) -> Changes:
        found = notices.changes_since(self._server, self._keys, since)
        if found.spans or wait_s <= 0:
            return found
        wait_s = min(wait_s, LONGEST_WAIT_S)
        notices.wait_for_notice(self._patient_server, self._keys, found.version, wait_s)
        return notices.changes_since(self._server, self._keys, found.version)

    def health(self) -> RunHealth:
        return health.run_health(self._server, self._keys, self._silence_s)

    def board(self, name: str) -> Mapping[bytes, bytes]:
        return dict(self._server.client.hscan_iter(getattr(self._keys, name), count=500))

    def launches(self) -> set[str]:
        # The stream first: a snapshot leaves it only after its process has got a record.
        entries = self._server.client.xrevrange(self._keys.snapshots, count=_NEWEST_SNAPSHOTS)
        decoded = _decoded([fields.get(b"data", b"") for _, fields in entries])
        found = {each.header.launch for each in decoded if isinstance(each, Snapshot)}
        records = self._server.client.hvals(self._keys.processes)
        found |= {Process.unpack(record).launch for record in records}
        return {launch for launch in found if launch is not None}

    def backlog_age_s(self) -> float:
        return health.backlog_age_s(self._server, self._keys)

    def dead_letters(self, most: int) -> list[DeadLetter]:
        return health.dead_letters(self._server, self._keys, most)


def _decoded(payloads: list[bytes]) -> "list[Snapshot | Invalid]":
    from runfold.core.wire.decoder import Decoder  # It imports pydantic, which results don't need.

    return Decoder().decode(payloads)
