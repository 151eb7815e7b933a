"""One run in Redis, as its aggregator sees it: the lease, reads, and the fenced commit."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from redis.exceptions import OutOfMemoryError, ResponseError

from runfold.aggregator.run.arrivals import Entry
from runfold.aggregator.run.full_server import Pass
from runfold.aggregator.run.sequence import Forgotten
from runfold.aggregator.run.windows import Unsealed
from runfold.aggregator.store.commit import Commit
from runfold.aggregator.store.results import ResultStore
from runfold.config.redis.client import Script, Server
from runfold.config.redis.layers import LayerReader
from runfold.core.stored.held import Hosts, held_ids, unpack_held
from runfold.core.stored.keys import GROUP, LAYOUT_VERSION, RunKeys
from runfold.core.stored.layout1 import stored_tree
from runfold.core.stored.records import (
    Process,
    RunState,
    WindowRecord,
    stored_state,
)
from runfold.core.stored.tree import Tree

# Every owner reads under one name, so what a dead one left pending is simply the next one's.
_CONSUMER = "owner"
_PAGE = 200
_FULL_FOR_S = 3.0  # Longer than a refused worker waits before it tries again.

_CLAIM = Script("runfold.aggregator.store", "claim")
_COMMIT = Script("runfold.aggregator.store", "commit")
_DOZE = Script("runfold.aggregator.store", "doze")
_RELEASE = Script("runfold.aggregator.store", "release")


class FencedError(Exception):
    """What is in memory may not be what is in Redis. Drop it, and load again."""


class Meta(NamedTuple):
    """What a run's `meta` hash holds for its aggregator."""

    state: RunState
    tree: Tree
    forgotten: Forgotten


class Store:
    """Reads see only what is committed."""

    def __init__(self, server: Server, keys: RunKeys, lease_s: float) -> None:
        self.keys = keys
        self.server = server
        self.results = ResultStore(server, keys)
        self._lease_ms = int(1000 * lease_s)
        self._probe = f"{keys.base}:probe"
        self._token = ""
        self._commits = 0
        self._holding = 0  # Entries read and not yet acknowledged.
        self._clock_offset_s = 0.0
        self._renewed_at = 0.0

    # The lease and the commit

    def claim(self, owner: str, steal: bool = False) -> str:
        """Returns "claimed", "busy" or "absent"."""
        self._token = os.urandom(16).hex()  # Random, since a counter repeats after a failover.
        args = self._token, owner, self._lease_ms, GROUP, int(steal)
        outcome: bytes = self.server.call(_CLAIM, (self.keys.lease, self.keys.snapshots), args)
        self._clock_offset_s = self.server.time(self.keys.lease) - time.monotonic()
        self._renewed_at = time.monotonic()
        return outcome.decode()

    def release(self) -> None:
        self.server.call(_RELEASE, (self.keys.lease,), (self._token,))

    def now(self) -> float:
        """The server's time, or a little earlier."""
        return time.monotonic() + self._clock_offset_s

    def is_lease_waning(self) -> bool:
        """Whether long work must commit what it has, or risk losing the run and all of that."""
        return time.monotonic() > self._renewed_at + self._lease_ms / 1000 / 4

    def renew(self, passes: Mapping[str, Pass] | None = None) -> None:
        """Passes are kept in the lease, so they end with it."""
        commit = Commit(self.keys)
        for process, (mark, snapshots) in (passes or {}).items():
            commit.set_fields(self.keys.lease, {f"pass:{process}": f"{mark} {snapshots}"})
        self._call_commit(commit)

    def apply(self, commit: Commit, meta: Mapping[str, Any]) -> None:
        cursor = {"cursor": commit.acknowledged[-1]} if commit.acknowledged else {}
        commit.finish(self._commits + 1, {"layout": LAYOUT_VERSION, **cursor, **meta})
        self._call_commit(commit)
        self._commits += 1
        self._holding -= len(commit.acknowledged)

    def _call_commit(self, commit: Commit) -> None:
        types = "".join(commit.types.values())
        fence = self._token, self._commits, self._holding
        args = [*fence, self._lease_ms, GROUP, types, *commit.words]
        outcome, detail = self.server.call(_COMMIT, list(commit.types), args)
        if outcome != b"ok":
            raise FencedError(detail.decode())
        self._renewed_at = time.monotonic()
        self._clock_offset_s = detail / 1000 - self._renewed_at

    # The stream

    def read_pending(self) -> list[Entry]:
        """What earlier owners read and did not commit."""
        self._holding = 0
        return self._read("0", None, None)

    def read_new(self, count: int, block_s: float) -> list[Entry]:
        return self._read(">", count, int(1000 * block_s) or None)

    def _read(self, position: str, count: int | None, block_ms: int | None) -> list[Entry]:
        streams = {self.keys.snapshots: position}
        reply = self.server.client.xreadgroup(GROUP, _CONSUMER, streams, count, block_ms)
        entries: list[Entry] = reply[0][1] if reply else []
        self._holding += len(entries)
        return entries

    def doze(
        self, count: int, block_s: float, silence_s: float, goes_on: Callable[[int], bool]
    ) -> list[Entry]:
        """Waits for entries and keeps the lease, for as long as the number heard from `goes_on`.

        Each round is one write of the same bytes and one waking, or a fifth of redis-py's work.
        """
        keys, pool = self.keys, self.server.node(self.keys.snapshots).connection_pool
        read = "XREADGROUP", "GROUP", GROUP, _CONSUMER, "COUNT", count, "BLOCK"
        names = keys.lease, keys.meta, keys.snapshots, keys.beats, keys.marks, self._probe
        times_ms = self._lease_ms, int(1000 * silence_s), int(1000 * _FULL_FOR_S)
        commands = [
            (*read, max(1, int(1000 * block_s)), "STREAMS", keys.snapshots, ">"),
            (
                "EVAL",
                _DOZE.source,
                len(names),
                *names,
                self._token,
                self._commits,
                GROUP,
                *times_ms,
            ),
        ]
        found, connection = None, pool.get_connection()
        try:
            packed = [b"".join(connection.pack_commands(commands))]
            while True:
                connection.send_packed_command(packed, check_health=False)
                found = connection.read_response()
                if not goes_on(connection.read_response()) or found:
                    break
        except ResponseError:  # The ordinary calls follow a slot that moves, or name the fault.
            connection.disconnect()
        finally:
            pool.release(connection)
        entries: list[Entry] = [
            (entry_id, dict(zip(words[::2], words[1::2], strict=True)))
            for entry_id, words in (found[0][1] if found else ())
        ]
        self._holding += len(entries)
        return entries

    def has_work(self) -> bool:
        """Whether snapshots are waiting, or something has fallen due. Needs no lease."""
        client = self.server.client
        cursor, due = client.hmget(self.keys.meta, "cursor", "due")
        if due and float(due) <= self.server.time(self.keys.meta):
            return True
        return bool(client.xrange(self.keys.snapshots, b"(" + cursor if cursor else "-", count=1))

    def is_full(self) -> bool:
        """Whether the server refuses writes, or has just refused a worker's.

        A request counts towards the limit, so a server can have room for the probe, which writes
        nothing, and none for a snapshot.
        """
        client = self.server.client
        try:
            client.set(self._probe, "", xx=True)
        except OutOfMemoryError:
            return True
        refused_ms = client.hget(self.keys.marks, ":full")
        if refused_ms is None:
            return False
        return self.server.time(self.keys.marks) < int(refused_ms) / 1000 + _FULL_FOR_S

    # The state

    def load_meta(self) -> Meta:
        fields = "layout", "commit", "state", "tree", "forgotten"
        layout, commits, packed, tree, forgotten = self.server.client.hmget(self.keys.meta, fields)
        self._commits, state = int(commits or 0), stored_state(layout, packed)
        gone = Forgotten.unpack(forgotten) if forgotten else Forgotten()
        return Meta(state, stored_tree(state, tree), gone)

    def load_processes(self) -> dict[str, Process]:
        stored = self.server.client.hgetall(self.keys.processes)
        return {name.decode(): Process.unpack(data) for name, data in stored.items()}

    def load_waiting(self) -> list[int]:
        return sorted(map(int, self.server.client.smembers(self.keys.waiting)))

    def meta_fields(self, *names: str) -> list[bytes | None]:
        return list(self.server.client.hmget(self.keys.meta, names))

    def beats(self) -> dict[str, float]:
        stored = self.server.client.hgetall(self.keys.beats)
        return {name.decode(errors="replace"): int(ms) / 1000 for name, ms in stored.items()}

    def window_records(self, iterations: Sequence[int]) -> list[WindowRecord | None]:
        stored = self.server.client.hmget(self.keys.windows, iterations) if iterations else []
        return [WindowRecord.unpack(data) if data else None for data in stored]

    def held(self, iteration: int) -> Hosts:
        return unpack_held(self.server.client.get(self.keys.held(iteration)))

    def payloads(self, ids: Sequence[bytes]) -> list[bytes | None]:
        return self.server.payloads(self.keys.snapshots, ids)

    def first_published(self) -> float | None:
        """When the oldest unsealed iteration was."""
        oldest = self.server.client.zrange(self.keys.unsealed, 0, 0, withscores=True)
        return oldest[0][1] if oldest else None

    def unsealed(self, skip: int) -> list[Unsealed]:
        """A page of them, oldest first."""
        client = self.server.client
        page = client.zrange(self.keys.unsealed, skip, skip + _PAGE - 1, withscores=True)
        found = self.unsealed_among([int(iteration) for iteration, _ in page])
        return [each._replace(published=at) for each, (_, at) in zip(found, page, strict=True)]

    def unsealed_among(self, iterations: Sequence[int]) -> list[Unsealed]:
        """One for each iteration; a sealed one has no ids."""
        pipe = self.server.client.pipeline(transaction=False)
        for iteration in iterations:
            pipe.hget(self.keys.windows, iteration).get(self.keys.held(iteration))
        replies = pipe.execute()
        return [
            Unsealed(n, 0.0, WindowRecord.unpack(data).size if data else 0, held_ids(ids))
            for n, data, ids in zip(iterations, replies[::2], replies[1::2], strict=True)
        ]

    # Layout 1

    def layout1_windows(self) -> dict[int, bytes]:
        return {int(n): data for n, data in self.server.client.hgetall(self.keys.windows).items()}

    def layout1_results(self, attempt: int | None, first: int) -> dict[int, dict[str, str]]:
        """A page of an attempt's archive or, for None, of the current results."""
        keys = self.keys.current if attempt is None else self.keys.archive(attempt)
        page = self.server.client.zrangebyscore(keys.iterations, first, "+inf", 0, _PAGE)
        iterations = list(map(int, page))
        hashes = LayerReader(self.server, self.keys).hashes(list(map(keys.result, iterations)))
        return dict(zip(iterations, hashes, strict=True))
