"""One run in Redis, as its aggregator sees it: the lease, reads, and the fenced commit."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from redis.exceptions import OutOfMemoryError

from runfold.aggregator.run.passes import Pass
from runfold.aggregator.store.commit import Commit
from runfold.config.redis.client import Script, Server
from runfold.core.stored.keys import GROUP, LAYOUT_VERSION, RunKeys
from runfold.core.stored.records import (
    Process,
    RunState,
    Source,
    Totals,
    WindowRecord,
    stored_state,
)

# Every owner reads under one name, so what a dead one left pending is simply the next one's.
_CONSUMER = "owner"
_PAGE = 200
_FULL_FOR_S = 3.0  # Longer than a refused worker waits before it tries again.

_CLAIM = Script("runfold.aggregator.store", "claim")
_COMMIT = Script("runfold.aggregator.store", "commit")
_RELEASE = Script("runfold.aggregator.store", "release")

Entry = tuple[bytes, Mapping[bytes, bytes] | None]  # A stream entry's id and fields.


class FencedError(Exception):
    """What is in memory may not be what is in Redis. Drop it, and load again."""


class Unsealed(NamedTuple):
    iteration: int
    published: float
    record: WindowRecord
    ids: list[bytes]


def arrival(entry_id: bytes) -> float:
    """When the server took an entry."""
    return int(entry_id.partition(b"-")[0]) / 1000


class Store:
    def __init__(self, server: Server, keys: RunKeys, lease_s: float) -> None:
        self.keys = keys
        self._server = server
        self._lease_ms = int(1000 * lease_s)
        self._token = ""
        self._commits = 0
        self._holding = 0  # Entries read and not yet acknowledged.
        self._clock_offset_s = 0.0

    # The lease and the commit

    def claim(self, owner: str, steal: bool = False) -> str:
        """ "claimed", "busy" or "absent"."""
        self._token = os.urandom(16).hex()  # Random, since a counter repeats after a failover.
        args = self._token, owner, self._lease_ms, GROUP, int(steal)
        outcome: bytes = self._server.call(_CLAIM, (self.keys.lease, self.keys.snapshots), args)
        self._clock_offset_s = self._server.time(self.keys.lease) - time.monotonic()
        return outcome.decode()

    def release(self) -> None:
        self._server.call(_RELEASE, (self.keys.lease,), (self._token,))

    def now(self) -> float:
        """The server's time, or a little earlier."""
        return time.monotonic() + self._clock_offset_s

    def renew(self, passes: Mapping[str, Pass] | None = None) -> None:
        """Passes are kept in the lease, so they end with it."""
        commit = Commit(self.keys)
        for process, (mark, snapshots) in (passes or {}).items():
            commit.set_fields(self.keys.lease, {f"pass:{process}": f"{mark} {snapshots}"})
        self._call_commit(commit)

    def apply(self, commit: Commit, meta: Mapping[str, Any]) -> None:
        commit.finish(self._commits + 1, {**meta, "layout": LAYOUT_VERSION})
        self._call_commit(commit)
        self._commits += 1
        self._holding -= len(commit.acknowledged)

    def _call_commit(self, commit: Commit) -> None:
        types = "".join(commit.types.values())
        fence = self._token, self._commits, self._holding
        args = [*fence, self._lease_ms, GROUP, types, *commit.words]
        outcome, detail = self._server.call(_COMMIT, list(commit.types), args)
        if outcome != b"ok":
            raise FencedError(detail.decode())
        self._clock_offset_s = detail / 1000 - time.monotonic()

    # The stream

    def read_pending(self) -> list[Entry]:
        """What earlier owners read and did not commit."""
        self._holding = 0
        return self._read("0", None, None)

    def read_new(self, count: int, block_s: float) -> list[Entry]:
        return self._read(">", count, int(1000 * block_s) or None)

    def _read(self, position: str, count: int | None, block_ms: int | None) -> list[Entry]:
        streams = {self.keys.snapshots: position}
        reply = self._server.client.xreadgroup(GROUP, _CONSUMER, streams, count, block_ms)
        entries: list[Entry] = reply[0][1] if reply else []
        self._holding += len(entries)
        return entries

    def has_work(self) -> bool:
        """Whether snapshots are waiting, or something has fallen due. Needs no lease."""
        client = self._server.client
        cursor, due = client.hmget(self.keys.meta, "cursor", "due")
        if due and float(due) <= self._server.time(self.keys.meta):
            return True
        return bool(client.xrange(self.keys.snapshots, b"(" + cursor if cursor else "-", count=1))

    def is_full(self) -> bool:
        """Whether the server refuses writes, or has just refused a worker's.

        A request counts towards the limit, so a server can have room for the probe, which writes
        nothing, and none for a snapshot.
        """
        client = self._server.client
        try:
            client.set(f"{self.keys.base}:probe", "", xx=True)
        except OutOfMemoryError:
            return True
        refused_ms = client.hget(self.keys.marks, ":full")
        if refused_ms is None:
            return False
        return self._server.time(self.keys.marks) < int(refused_ms) / 1000 + _FULL_FOR_S

    # The state

    def load_state(self) -> RunState:
        layout, commits, state = self._server.client.hmget(
            self.keys.meta, "layout", "commit", "state"
        )
        self._commits = int(commits or 0)
        return stored_state(layout, state)

    def load_processes(self) -> dict[str, Process]:
        stored = self._server.client.hgetall(self.keys.processes)
        return {name.decode(): Process.unpack(data) for name, data in stored.items()}

    def load_sources(self) -> dict[str, Source]:
        stored = self._server.client.hgetall(self.keys.sources)
        return {key.decode(): Source.unpack(data) for key, data in stored.items()}

    def load_waiting(self) -> list[int]:
        return sorted(map(int, self._server.client.smembers(self.keys.waiting)))

    def beats(self) -> dict[str, float]:
        stored = self._server.client.hgetall(self.keys.beats)
        return {name.decode(errors="replace"): int(ms) / 1000 for name, ms in stored.items()}

    def window(self, iteration: int) -> WindowRecord | None:
        data = self._server.client.hget(self.keys.windows, iteration)
        return WindowRecord.unpack(data) if data else None

    def held_ids(self, iteration: int) -> list[bytes]:
        ids: list[bytes] = (self._server.client.get(self.keys.held(iteration)) or b"").split()
        return ids

    def payloads(self, ids: Sequence[bytes]) -> list[bytes | None]:
        return self._server.payloads(self.keys.snapshots, ids)

    def first_published(self) -> float | None:
        """When the oldest unsealed iteration was."""
        oldest = self._server.client.zrange(self.keys.unsealed, 0, 0, withscores=True)
        return oldest[0][1] if oldest else None

    def unsealed(self, skip: int) -> list[Unsealed]:
        """A page of them, oldest first."""
        client = self._server.client
        page = client.zrange(self.keys.unsealed, skip, skip + _PAGE - 1, withscores=True)
        found = self.unsealed_among([int(iteration) for iteration, _ in page])
        return [each._replace(published=at) for each, (_, at) in zip(found, page, strict=True)]

    def unsealed_among(self, iterations: Sequence[int]) -> list[Unsealed]:
        """One for each iteration; a sealed one has no ids."""
        pipe = self._server.client.pipeline(transaction=False)
        for iteration in iterations:
            pipe.hget(self.keys.windows, iteration).get(self.keys.held(iteration))
        replies = pipe.execute()
        return [
            Unsealed(
                n, 0.0, WindowRecord.unpack(data) if data else WindowRecord(), (ids or b"").split()
            )
            for n, data, ids in zip(iterations, replies[::2], replies[1::2], strict=True)
        ]

    # Results

    def is_published(self, iteration: int) -> bool:
        return self._server.client.zscore(self.keys.current.iterations, iteration) is not None

    def iterations_from(self, first: int, count: int = -1) -> list[int]:
        key = self.keys.current.iterations
        return list(map(int, self._server.client.zrangebyscore(key, first, "+inf", 0, count)))

    def iterations_down_from(self, last: int) -> Iterator[list[int]]:
        """Pages of iterations, highest first."""
        key = self.keys.current.iterations
        while page := self._server.client.zrevrangebyscore(key, last, "-inf", 0, _PAGE):
            yield list(map(int, page))
            last = int(page[-1]) - 1

    def unsealed_times(self, last: int) -> Iterator[tuple[int, float]]:
        """Iterations and their `:time`, from `last` down to the first that is sealed."""
        for page in self.iterations_down_from(last):
            pipe = self._server.client.pipeline(transaction=False)
            for iteration in page:
                pipe.hget(self.keys.windows, iteration)
                pipe.hget(self.keys.current.result(iteration), ":time")
            replies = pipe.execute()
            for iteration, record, flushed in zip(page, replies[::2], replies[1::2], strict=True):
                if not (record and flushed):
                    return
                yield iteration, float(flushed)

    def result(self, iteration: int) -> dict[str, str]:
        stored = self._server.client.hgetall(self.keys.current.result(iteration))
        return {name.decode(): text.decode() for name, text in stored.items()}

    def fields_present(self, iterations: Sequence[int], names: Sequence[str]) -> list[set[str]]:
        """Which of `names` each iteration's result has."""
        pipe = self._server.client.pipeline(transaction=False)
        for iteration in iterations:
            pipe.hmget(self.keys.current.result(iteration), names)
        return [
            {name for name, text in zip(names, texts, strict=True) if text is not None}
            for texts in pipe.execute()
        ]

    def totals_down_from(self, last: int, count: int) -> list[Totals]:
        stored = self._server.client.zrevrangebyscore(self.keys.totals, last, "-inf", 0, count)
        return [Totals.unpack(data) for data in stored]

    def totals_between(self, first: int, last: int) -> dict[int, Totals]:
        stored = map(
            Totals.unpack, self._server.client.zrangebyscore(self.keys.totals, first, last)
        )
        return {totals.iteration: totals for totals in stored}
