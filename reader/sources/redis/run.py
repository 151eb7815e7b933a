"""One run, read from Redis."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from runfold.config.redis.client import Server
from runfold.core.merge import merge
from runfold.core.names import worker_order
from runfold.core.result import ABOUT, Result
from runfold.core.stored.keys import RunKeys
from runfold.core.stored.records import Process, RunState, stored_state
from runfold.core.stored.text import parse
from runfold.core.wire.decoder import Decoder
from runfold.core.wire.snapshot import Snapshot
from runfold.reader.sources.health import DeadLetter, RunHealth
from runfold.reader.sources.interface import RunSource
from runfold.reader.sources.redis import health, notices, timeline
from runfold.reader.sources.redis.hashes import as_column, as_result
from runfold.reader.sources.values import WHOLE_RUN, Changes, Column, Iterations, Outline, Span

LONGEST_WAIT_S = 1.0

_PAGE_FIELDS = 50_000
_FIRST_PAGE, _LARGEST_PAGE = 8, 500  # Results.
_SCAN_FIELDS = 10_000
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
        pipe, stretches = self._pipeline(), self._timeline().stretches
        for span in spans:
            for stretch in stretches:
                pipe.zrangebyscore(stretch.keys.iterations, *_overlap(stretch, span))
        return np.array([int(each) for page in pipe.execute() for each in page], np.int64)

    def newest(self, count: int) -> list[int]:
        found: list[bytes] = []
        for keys, first, last in self._timeline().stretches:
            found += self._server.client.zrevrangebyscore(keys.iterations, last, first, 0, count)
        return sorted(map(int, found))[-count:]

    def count(self) -> int:
        client, stretches = self._server.client, self._timeline().stretches
        return sum(client.zcount(keys.iterations, first, last) for keys, first, last in stretches)

    def result(self, iteration: int) -> Result | None:
        return as_result(self._hashes([iteration])[0])

    def results(
        self, span: Span = WHOLE_RUN, selects: Callable[[str], bool] | None = None
    ) -> Iterator[Result]:
        count = _FIRST_PAGE
        while iterations := self._first_iterations(span, count):
            hashes = self._hashes(iterations)
            for stored in hashes:
                if (result := as_result(stored, selects)) is not None:
                    yield result
            # A page holds about the same number of fields, however wide the results are.
            count = min(_PAGE_FIELDS // (max(map(len, hashes)) + 1) + 1, _LARGEST_PAGE)
            span = Span(iterations[-1] + 1, span.stop)

    def columns(self, iterations: Iterations, fields: Sequence[str]) -> dict[str, Column]:
        if not fields:
            return {}
        pipe, places = self._pipeline(), self._timeline()
        names = [field.encode() for field in fields]
        for iteration in iterations.tolist():
            pipe.execute_command("HMGET", places.result_key(iteration), *names)
        rows = pipe.execute()
        return {field: as_column([row[at] for row in rows]) for at, field in enumerate(fields)}

    def latest(self, suffix: str = "") -> Result | None:
        client, key = self._server.client, self._timeline().latest
        if not suffix:
            return as_result(client.hgetall(key))
        pattern = "*" + re.sub(r"([\\*?\[\]])", r"\\\1", suffix)
        stored = dict(client.hscan_iter(key, match=pattern, count=_SCAN_FIELDS))
        about = zip(ABOUT, client.hmget(key, ABOUT), strict=True)
        return as_result(stored | {name.encode(): text for name, text in about if text})

    def worker_fields(self, iteration: int) -> dict[str, dict[str, Any]]:
        if not self._timeline().has_snapshots_of(iteration):
            return {}
        ids = (self._server.client.get(self._keys.held(iteration)) or b"").split()
        payloads = self._server.payloads(self._keys.snapshots, ids)
        by_worker = defaultdict(list)
        for snapshot in Decoder().decode([data or b"" for data in payloads]):
            if not isinstance(snapshot, Snapshot):  # It was sealed just now.
                return {}
            by_worker[snapshot.header.worker].append(snapshot)
        return {w: merge(by_worker[w]).fields() for w in sorted(by_worker, key=worker_order)}

    def config(self) -> dict[str, Any]:
        fields = timeline.config_fields(self._state().attempts, self._attempt)
        stored = next(filter(None, self._server.client.hmget(self._keys.meta, fields)), b"{}")
        return dict(parse(stored.decode()))

    def outline(self) -> Outline:
        state = self._state()
        return Outline([each.resume_from for each in state.attempts], state.highest, state.floor)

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

    def _state(self) -> RunState:
        """Raises for a later layout, and for an attempt that the run does not have."""
        layout, packed = self._server.client.hmget(self._keys.meta, "layout", "state")
        state = stored_state(layout, packed)
        self._knows_layout = layout is not None
        if self._attempt is not None and not 0 <= self._attempt < len(state.attempts):
            last = len(state.attempts) - 1
            raise LookupError(f"run {self.name!r} has attempts 0 to {last}, not {self._attempt}")
        return state

    def _timeline(self) -> timeline.Timeline:
        """Looked up for each read, since a resume moves the results of the attempt before it."""
        if self._attempt is not None:
            return timeline.as_it_was_left(self._keys, self._state().attempts, self._attempt)
        if not self._knows_layout:
            self._state()
        return timeline.as_it_stands(self._keys)

    def _first_iterations(self, span: Span, count: int) -> list[int]:
        """Up to `count` of them, and none only if the span has none."""
        for stretch in self._timeline().stretches:
            key, bounds = stretch.keys.iterations, _overlap(stretch, span)
            if page := self._server.client.zrangebyscore(key, *bounds, 0, count):
                return list(map(int, page))
        return []

    def _hashes(self, iterations: Sequence[int]) -> list[dict[bytes, bytes]]:
        pipe, places = self._pipeline(), self._timeline()
        for iteration in iterations:
            pipe.hgetall(places.result_key(iteration))
        return list(pipe.execute())

    def _pipeline(self) -> Any:
        return self._server.client.pipeline(transaction=False)


def _overlap(stretch: timeline.Stretch, span: Span) -> tuple[int, float]:
    """The first and the last iteration that both have."""
    last = math.inf if span.stop is None else span.stop - 1
    return max(stretch.first, span.start), min(stretch.last, last)
