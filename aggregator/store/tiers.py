"""What Redis holds for a run's history: what is unsaved, and what may leave."""

import math
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby

from redis.exceptions import ResponseError

from runfold.aggregator.store.run_store import Store
from runfold.core.stored.keys import BOARDS, LAYOUT_VERSION
from runfold.core.stored.records import Stack, Totals
from runfold.core.stored.run_record import Edits
from runfold.core.stored.tiers import LAYERS, MARK_FIELD, SHELF, TOTALS, HistoryMark, Lines

NEAR_FULL = 0.75  # Of `maxmemory`.
FEWEST_KEPT = 10  # Of a run's results, when they leave to make room.
PAGE_FIELDS = 400_000  # How many are read back from history at once.
SAVE_FIELDS = 1_200_000  # So many are saved without delay. They make a file that is not rewritten.

_PAGE = 2_000
_FIRST_READ, _LARGEST_READ = 4, 256  # Iterations.
_BYTES_PER_FIELD = 24  # Of a row in memory, so as to count large values as several fields.
_FIELDS_PER_ITERATION = 10  # The same, for its records.


@dataclass(slots=True)
class Page:
    """Unsaved iterations, as Redis has them at one moment."""

    stamp: int  # Of the last change that it covers.
    is_last: bool = False  # No change is left over.
    weight: int = 0  # In fields.
    stacks: dict[int, Stack] = field(default_factory=dict)  # Of every iteration in it.
    results: dict[int, Lines] = field(default_factory=dict)
    records: dict[int, dict[str, bytes]] = field(default_factory=dict)
    own: dict[int, bytes] = field(default_factory=dict)  # Packed pieces.


class TierStore:
    """Reads see only what is committed."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._server = store.server
        self._keys = store.keys

    def mark(self) -> HistoryMark | None:
        packed = self._server.client.hget(self._keys.meta, MARK_FIELD)
        return HistoryMark.unpack(packed) if packed else None

    def has_state(self) -> bool:
        return bool(self._server.client.hexists(self._keys.meta, "state"))

    def has_known_layout(self) -> bool:
        layout = self._server.client.hget(self._keys.meta, "layout")
        return layout is not None and int(layout) <= LAYOUT_VERSION

    def small_hashes(self) -> dict[str, dict[bytes, bytes]]:
        names = "meta", "latest", "sources", "processes", "beats", "edits"
        client = self._server.client
        pipe = client.pipeline(transaction=False)
        for name in names:
            pipe.hgetall(f"{self._keys.base}:{name}")
        hashes = dict(zip(names, pipe.execute(), strict=True))
        # Page by page, since thousands of workers post megabytes.
        boards = {b: dict(client.hscan_iter(getattr(self._keys, b), count=500)) for b in BOARDS}
        return hashes | boards

    def liveness(self) -> int:
        """A digest that changes whenever a worker is heard from, found dead, or fails.

        So it does when a user edits the run's record, which passes through no commit either.
        """
        pipe = self._server.client.pipeline(transaction=False)
        pipe.hvals(self._keys.beats).hvals(self._keys.endings).hvals(self._keys.edits)
        replies = pipe.execute()
        return zlib.crc32(b" ".join(sorted(value for reply in replies for value in reply)))

    def edits(self) -> Edits:
        return dict(self._server.client.hgetall(self._keys.edits))

    def add_edits(self, edits: Edits) -> None:
        if edits:
            self._server.client.hset(self._keys.edits, mapping=edits)

    def first_total(self) -> int | None:
        first = self._server.client.zrange(self._keys.totals, 0, 0)
        return Totals.unpack(first[0]).iteration if first else None

    def windows(self) -> list[int]:
        return list(map(int, self._server.client.hkeys(self._keys.windows)))

    def spared(self) -> list[bytes]:
        return list(self._server.client.smembers(self._keys.spared))

    def width(self) -> int:
        """At most how many fields a result has."""
        return int(self._server.client.hlen(self._keys.current.latest)) + _FIELDS_PER_ITERATION

    # What is unsaved

    def last_stamp(self) -> int:
        last = self._server.client.zrange(self._keys.unsaved, -1, -1, withscores=True)
        return int(last[0][1]) if last else 0

    def unsaved_through(self, stamp: float) -> list[int]:
        """A page of them."""
        found = self._server.client.zrangebyscore(self._keys.unsaved, 0, stamp, 0, _PAGE)
        return list(map(int, found))

    def withdrawn(self, first: int, last: int) -> set[int]:
        return set(map(int, self._server.client.zrangebyscore(self._keys.withdrawn, first, last)))

    def stacks_from(self, first: int) -> list[Stack]:
        return self._stacks(first, math.inf)

    def page_after(self, stamp: int, known: Mapping[int, Lines]) -> Page:
        """`known` has results as they stand, which saves reading them."""
        page, count, client = Page(stamp), _FIRST_READ, self._server.client
        while page.weight < 1.5 * SAVE_FIELDS and not page.is_last:
            key, after = self._keys.unsaved, page.stamp + 1
            listed = client.zrangebyscore(key, after, "+inf", 0, count, withscores=True)
            page.is_last = len(listed) < count
            if listed:
                page.stamp = int(listed[-1][1])
                self._read(sorted(int(iteration) for iteration, _ in listed), known, page)
                fitting = SAVE_FIELDS * len(page.stacks) // page.weight // 10
                count = max(1, min(fitting, 4 * count, _LARGEST_READ))
        return page

    def _read(self, iterations: Sequence[int], known: Mapping[int, Lines], page: Page) -> None:
        keys, pipe = self._keys, self._server.client.pipeline(transaction=False)
        results = {iteration: known[iteration] for iteration in iterations if iteration in known}
        for iteration in (unknown := [each for each in iterations if each not in results]):
            pipe.hgetall(keys.current.result(iteration))
        stored = zip(unknown, pipe.execute(), strict=True)
        results |= {iteration: Lines.of_bytes(fields) for iteration, fields in stored if fields}
        page.results |= results
        own = self._server.client.mget(list(map(keys.own, iterations)))
        stacks, totals = (
            self._scored(keys.layers, iterations),
            self._scored(keys.totals, iterations),
        )
        shelved: list[tuple[int, int]] = []
        for iteration, pieces in zip(iterations, own, strict=True):
            records = page.records[iteration] = {}
            stack = page.stacks[iteration] = Stack(iteration, [])
            if iteration in stacks:
                records[LAYERS] = stacks[iteration]
                stack = page.stacks[iteration] = Stack.unpack(stacks[iteration])
            if iteration in totals:
                records[TOTALS] = totals[iteration]
            if pieces:
                page.own[iteration] = pieces
            shelved += [(iteration, number) for each in stack.layers for number in each.shelved()]
        names = [keys.shelf_field(*each) for each in shelved]
        bodies = self._server.client.hmget(keys.shelf, names) if names else []
        for (iteration, number), body in zip(shelved, bodies, strict=True):
            if body:
                page.records[iteration][f"{SHELF}{number}"] = body
        size = sum(map(len, filter(None, [*own, *bodies])))
        size += sum(len(lines.values) for lines in results.values())
        fields = len(results) * next((each.names.count("\n") for each in results.values()), 0)
        page.weight += max(fields, size // _BYTES_PER_FIELD) + _FIELDS_PER_ITERATION * len(
            iterations
        )

    def _scored(self, key: str, iterations: Sequence[int]) -> dict[int, bytes]:
        """With one command, unless many others lie between them."""
        client, spans = self._server.client, [(iterations[0], iterations[-1])]
        if client.zcount(key, *spans[0]) > 2 * len(iterations):
            spans = [(iteration, iteration) for iteration in iterations]
        pipe = client.pipeline(transaction=False)
        for span in spans:
            pipe.zrangebyscore(key, *span, withscores=True)
        return {int(iteration): data for found in pipe.execute() for data, iteration in found}

    # What may leave

    def count_stacks(self) -> int:
        return int(self._server.client.zcard(self._keys.layers))

    def count_results(self) -> int:
        return int(self._server.client.zcard(self._keys.current.iterations))

    def leaving(
        self, highest: int, kept: int, kept_above: int, busy: Collection[int]
    ) -> Iterator[list[Stack]]:
        """A page of saved iterations, in stretches.

        The `kept` results up to `highest` stay, and the next `kept_above` iterations, which only
        earlier attempts have and this one is about to reach.
        """
        client, keys = self._server.client, self._keys
        results = client.zcount(keys.current.iterations, 0, highest)
        oldest = client.zrange(keys.current.iterations, *[max(0, results - kept)] * 2)
        below = min([highest, *map(int, oldest)]) - 1
        for stacks in (self._stacks(0, below), self._stacks(highest + 1, math.inf, kept_above)):
            iterations = [stack.iteration for stack in stacks]
            stamps = client.zmscore(keys.unsaved, iterations) if stacks else []
            staying = {n for n, stamp in zip(iterations, stamps, strict=True) if stamp or n in busy}
            yield from _stretches(stacks, staying)

    def is_near_full(self) -> bool:
        with suppress(ResponseError):  # Some servers and users have no INFO.
            info = self._server.node(self._keys.meta).info("memory")
            used = info.get("used_memory", 0) - info.get("mem_not_counted_for_evict", 0)
            return bool(used > NEAR_FULL * (info.get("maxmemory") or math.inf))
        return self._store.is_full()

    def _stacks(self, first: float, last: float, skip: int = 0) -> list[Stack]:
        stored = self._server.client.zrangebyscore(self._keys.layers, first, last, skip, _PAGE)
        return list(map(Stack.unpack, stored))


def _stretches(stacks: Sequence[Stack], staying: Collection[int]) -> list[list[Stack]]:
    groups = groupby(stacks, lambda stack: stack.iteration in staying)
    return [list(stretch) for stays, stretch in groups if not stays]
