"""Everything that a process says to Redis."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from redis.exceptions import ResponseError

from runfold.config.redis.client import Script, Server
from runfold.config.settings import Settings
from runfold.core.limits import MIB
from runfold.core.stored.keys import Board, RunKeys, aggregators_key, runs_key
from runfold.core.stored.records import Presence, Process
from runfold.core.stored.system import DUTY
from runfold.producer.delivery.spool import Parcel
from runfold.producer.process.identity import dead_among

# A script blocks the server for 2 to 3 ms for each MiB that passes through it.
BATCH_BYTES = MIB
BATCH_PARCELS = 500

_SLOWEST_BYTES_PER_S = MIB
_LATE_AFTER_S = 1.0
_APPEND = Script("runfold.producer.delivery", "append")
_POST = Script("runfold.producer.delivery", "post")
_DUTY = Script("runfold.producer.delivery", "duty")
_ANNOUNCE = Script("runfold.producer.delivery", "announce")

Origin = Literal["live", "full", "closed", "sync"]


class Reply(NamedTuple):
    """What Redis answers to an append."""

    before: int  # The last sequence number that Redis had.
    mark: int  # The last that it has now.
    now_ms: int
    served: bool
    packed_record: bytes

    def record(self) -> Process | None:
        """What the aggregator knows of this process."""
        return Process.unpack(self.packed_record) if self.packed_record else None


class Link:
    """The commands of one process of one run."""

    def __init__(self, settings: Settings, keys: RunKeys, process: str, server: Server) -> None:
        self._settings = settings
        self._keys = keys
        self._process = process
        self._server = server

    def append(
        self, needed: int, parcels: Sequence[Parcel], origin: Origin, clock: str = ""
    ) -> Reply:
        """Appends unless Redis lacks the snapshot `needed`. With no parcels it is a heartbeat.

        For `sync`, `clock` is what its spool tells of the process's clock; see docs/format.md.
        """
        keys = self._keys
        names = (keys.snapshots, keys.marks, keys.beats, keys.lease, keys.processes)
        pairs = [part for parcel in parcels for part in (parcel.seq, parcel.data)]
        due = time.time() - _LATE_AFTER_S
        last_late = max((parcel.seq for parcel in parcels if parcel.time < due), default=0)
        args = [self._process, needed, origin, last_late, clock, *pairs]
        size = len(parcels[0].data) if parcels else 0
        if size <= 2 * BATCH_BYTES:
            return Reply(*self._server.call(_APPEND, names, args))
        # A socket's timeout covers a whole send, so a large one on a slow link would never end.
        with Server(self._settings, extra_timeout_s=size / _SLOWEST_BYTES_PER_S) as patient:
            return Reply(*patient.call(_APPEND, names, args))

    def announce(self) -> None:
        self._server.call(_ANNOUNCE, [runs_key(self._keys.prefix)], [self._keys.run])

    def post(self, board: Board, name: str, data: bytes) -> None:
        self._server.call(_POST, [getattr(self._keys, board)], [name, data])

    def claim_host(self, host: str, for_s: float, with_series: bool) -> tuple[float, bytes]:
        """A `Claim`; see `system/duty.py`."""
        args = [DUTY + host, host, self._process, int(1000 * for_s), int(with_series)]
        taken_ms, series = self._server.call(_DUTY, [self._keys.hosts], args)
        return taken_ms / 1000, series

    def will_be_served(self, reply: Reply, launch: str | None = None) -> bool:
        """Whether an aggregator holds the run, or lives and is about to find it."""
        if reply.served:
            return True
        registry = self._server.client.hvals(aggregators_key(self._keys.prefix))
        now = reply.now_ms / 1000
        return any(Presence.unpack(entry).serves(self._keys.run, now, launch) for entry in registry)

    def report_deaths(self) -> None:
        """Zeroes the heartbeats of processes that were killed on this machine.

        Readers would otherwise take them for live until their heartbeats are overdue.
        """
        beats = self._server.client.hgetall(self._keys.beats)
        if dead := dead_among(name.decode() for name, beat in beats.items() if beat != b"0"):
            self._server.client.hset(self._keys.beats, mapping=dict.fromkeys(dead, 0))

    def wait_for_replica(self, timeout_s: float) -> None:
        """Where there is a replica, waits until it has this connection's writes."""
        node = self._server.node(self._keys.snapshots)
        with suppress(ResponseError):  # Some servers and users have no INFO or WAIT.
            if node.info("replication").get("connected_slaves"):
                node.wait(1, max(1, int(1000 * min(timeout_s, self._settings.timeout_s / 2))))
