"""Batches, in order, reduced into tallies and encoded as snapshots.

Background threads normally do this. A training thread joins in when a buffer fills or they fall
behind, which is what bounds memory. So nothing under the lock waits for a device, disk or network.
"""

import operator
import threading
import time
from collections import defaultdict
from functools import partial
from itertools import accumulate, chain
from typing import Any

import numpy as np

from runfold.core.reducers.base import Columnar
from runfold.core.wire.snapshot import Body
from runfold.core.wire.unpacking import SMALL_BYTES, SNAPSHOT_LIMITS, describe_limit, measure
from runfold.producer.delivery.outbox import Outbox
from runfold.producer.delivery.spool import Parcel
from runfold.producer.process.identity import Identity
from runfold.producer.recording.recorder import Batch, Buffers
from runfold.producer.recording.tracks import Track, as_array
from runfold.producer.warner import Warner

_Taken = list[tuple[Track, list[Any]]]


class Packer:
    def __init__(
        self, buffers: Buffers, outbox: Outbox, identity: Identity, config: str | None, warn: Warner
    ) -> None:
        self.lock = threading.RLock()
        # Those whose tally goes into the next snapshot, and whether it has changed since the last.
        self.active: dict[Track, bool] = {}
        self._buffers = buffers
        self._outbox = outbox
        self._header = identity.header()
        self._config = config
        self._warn = warn
        self._made_at = time.monotonic()
        self._seq = 0
        self._packed_cost = 0

    @property
    def backlog(self) -> int:
        """About how many values wait in batches."""
        return self._buffers.queued_cost - self._packed_cost

    def pack_ready(self, wait_for_lock: bool = True) -> Batch | None:
        """Packs the batches queued so far, up to one that a device still owes; returns that."""
        batches = self._buffers.batches
        if not self.lock.acquire(blocking=wait_for_lock):
            return None
        try:
            with np.errstate(all="ignore"):
                for _ in range(len(batches)):
                    if not batches:  # A signal handler's `state_dict` or `peek` has packed them.
                        break
                    if batches[0].promises and not self._is_ready(batches[0]):
                        return batches[0]
                    self._pack(batches.popleft())
        finally:
            self.lock.release()
        return None

    def pack_all(self) -> None:
        """Packs the batches queued so far, waiting for devices."""
        while owed := self.pack_ready():
            try:
                for promise in owed.promises:
                    promise.read()
            except RuntimeError as error:
                self._give_up_on_device(owed, error)

    def _is_ready(self, batch: Batch) -> bool:
        try:
            return all(promise.ready() for promise in batch.promises)
        except RuntimeError as error:
            self._give_up_on_device(batch, error)
            return True

    def _give_up_on_device(self, batch: Batch, error: RuntimeError) -> None:
        """After a device's fault, the keys on the host are still worth sending."""
        with self.lock:
            if batch.promises:
                keys = [track.key for track, _ in batch.taken if track.has_promises]
                self._warn("device", f"can't read {keys[:5]} from their device: {error}")
                batch.taken = [each for each in batch.taken if not each[0].has_promises]
                batch.promises = []
                self._count_as_lost()

    def _count_as_lost(self) -> None:
        self._seq += 1  # The aggregator counts the gap.
        self._outbox.note_dropped()

    def _pack(self, batch: Batch) -> None:
        self._packed_cost += batch.cost
        body = Body()
        if batch.kind in ("flush", "rest"):
            self._reduce(batch, body)
        else:
            self._fold(batch.taken)
        batch.taken, batch.promises = [], []
        if batch.kind:
            data = self._encode(batch, body)
            counted = batch.kind in ("flush", "rest")
            self._outbox.put(
                Parcel(self._seq, batch.wall_time, counted, data), batch.monotonic_time
            )
            batch.seq = self._seq

    def _fold(self, taken: _Taken) -> None:
        for track, entries in taken:
            self.active[track] = True
            track.fold(entries)

    def _reduce(self, batch: Batch, body: Body) -> None:
        groups: dict[str | None, _Taken] = defaultdict(list)
        for each in batch.taken:
            track = each[0]
            groups[None if track.mixed or track in self.active else track.bulk].append(each)
        for label, taken in groups.items():
            if label is None or not _add_in_bulk(taken, body):
                self._fold(taken)
        for track, has_changed in self.active.items():
            # Other workers may have nothing left at close. Alone, an old EMA would stand for all.
            if batch.kind == "rest" and not has_changed:
                continue
            tally = track.tally
            since = self._made_at if track.flushed_at is None else track.flushed_at
            state = tally.state(batch.wall_time, batch.monotonic_time - since)
            body.add(track.key, tally.spec, state, tally.nan, tally.inf)
            if state is not None:
                track.flushed_at = batch.monotonic_time
                if tally.reducer.accumulates:
                    track.lifetime += tally.reducer.own_value(state, tally.spec)
            tally.clear()
        self.active = {track: False for track in self.active if track.tally.reducer.carries_over}

    def _encode(self, batch: Batch, body: Body) -> bytes:
        header = {**self._header, "seq": self._seq + 1, "time": batch.wall_time}
        if batch.kind != "flush":
            header["kind"] = batch.kind
        if batch.iteration is not None:
            header["iteration"] = batch.iteration
        data = body.encode(header, self._config)
        if len(data) > SMALL_BYTES and _excess(data):
            self._count_as_lost()
            data = self._cut_down(body, {**header, "seq": self._seq + 1})
        self._seq += 1
        # A lone script learns only at its first flush which attempt its config belongs to.
        if batch.kind == "flush" or "lone" not in header:
            self._config = None
        return data

    def _cut_down(self, body: Body, header: dict[str, Any]) -> bytes:
        """An aggregator would refuse all of this snapshot, so give up its largest keys instead."""
        while excess := _excess(data := body.encode(header, self._config)):
            limit, amount = excess
            keys = body.shed(amount, partial(_size_against, limit))
            body = body if keys else Body()
            names = ", ".join(map(repr, keys[:5])) + (
                f" and {len(keys) - 5} more" * (len(keys) > 5)
            )
            self._warn(
                f"size {keys[:1]}",
                f"dropped {names or 'every key'} from a flush, whose snapshot had "
                f"{describe_limit(limit)}; flush more often, or use reduce='sketch'",
            )
        return data


def _excess(data: bytes) -> tuple[int, int] | None:
    """Which of the limits a snapshot is past, and by at least how much."""
    over = map(operator.sub, measure(data), SNAPSHOT_LIMITS)
    return next(((limit, amount) for limit, amount in enumerate(over) if amount > 0), None)


def _size_against(limit: int, data: bytes) -> int:
    return measure(data)[limit]


def _add_in_bulk(taken: _Taken, body: Body) -> bool:
    """Reduces many keys with a few array operations, unless a value is not finite."""
    tracks, entries = zip(*taken, strict=True)
    values = as_array(list(chain.from_iterable(entries)))
    if not np.isfinite(values).all():
        return False
    tally = tracks[0].tally
    assert isinstance(tally.reducer, Columnar)
    starts = np.array([0, *accumulate(map(len, entries[:-1]))])
    states = tally.reducer.pool(tally.reducer.lift(values, None), starts)
    body.add_columns([track.key for track in tracks], tally.spec, states)
    return True
