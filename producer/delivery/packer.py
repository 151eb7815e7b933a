"""Batches, in order, turned into snapshots. This waits for devices, but for no disk or network."""

import operator
from functools import partial
from typing import Any

import numpy as np

from runfold.core.wire.snapshot import Body
from runfold.core.wire.unpacking import SMALL_BYTES, SNAPSHOT_LIMITS, describe_limit, measure
from runfold.producer.batches import Batch, BatchQueue, promises_in
from runfold.producer.delivery.outbox import Outbox
from runfold.producer.delivery.spool import Parcel
from runfold.producer.delivery.tallies import Taken, Tallies
from runfold.producer.plan import Plan
from runfold.producer.process.provenance import Provenance
from runfold.producer.warner import Warner

_FROM_CHECKPOINT = (
    "this Producer came from a saved file, so what it logged is ignored and the run stays as it "
    "was. To add to that run, name the iteration in `flush(N)`, or make a new Producer"
)


class Packer:
    """Takes batches from the queue, numbers their snapshots, and puts those in the outbox."""

    def __init__(self, queue: BatchQueue, outbox: Outbox, plan: Plan, warn: Warner) -> None:
        identity = plan.identity
        self.tallies = Tallies(warn)
        self.has_joined = False
        self._queue = queue
        self._outbox = outbox
        self._header = identity.header()
        self._is_guest = identity.guest
        self._from_checkpoint = plan.from_checkpoint
        self._config = plan.config
        self.provenance = plan.labels and Provenance(plan.labels, identity)
        self._is_placed = not identity.lone
        self._warn = warn
        self._iteration = -1 if identity.resume_from is None else identity.resume_from
        self._seq = 0

    def run(self) -> None:
        """Until the close is packed."""
        while not self._queue.finished:
            self.pack_next()
        self._outbox.note_complete()

    def pack_next(self) -> None:
        with self._queue.next() as batch, np.errstate(all="ignore"):
            try:
                self._pack(batch)
            except Exception as error:  # As from a lack of memory. The next batch may do better.
                self._warn.of_failure("packer", error)
                self._count_as_lost(batch)
                if batch.kind != "fold":
                    self.tallies.discard_unflushed()  # Or they would land in the next iteration.
            if batch.kind in ("close", "drop") and self.has_joined:
                self._put(batch.kind, batch, Body())
            batch.seq = self._seq
            if batch.then:
                batch.then()

    def _pack(self, batch: Batch) -> None:
        if batch.kind not in ("fold", "join") and batch.iteration is None and self._from_checkpoint:
            self._ignore(batch)
            return
        self._config = batch.config or self._config
        taken = self._arrived(batch)
        if batch.kind == "fold":
            self.tallies.fold(taken)
        elif batch.kind == "join":
            self._join(batch)
        elif batch.kind == "flush":
            self._flush("flush", batch, taken)
        elif taken or self.tallies.has_unflushed:
            self._flush("rest", batch, taken)

    def _ignore(self, batch: Batch) -> None:
        if any(batch.entries) or self.tallies.has_unflushed:
            self._warn("checkpoint", _FROM_CHECKPOINT)
        self.tallies.discard_unflushed()

    def _arrived(self, batch: Batch) -> Taken:
        """The batch's entries, once devices have delivered theirs."""
        taken = batch.by_key()
        owed = {
            key.key: found
            for key, entries in taken
            if key.has_promises and (found := promises_in(entries))
        }
        try:
            if pending := [each for group in owed.values() for each in group if not each.ready()]:
                with self._queue.waiting_for_device():
                    for promise in pending:
                        promise.read()
        except RuntimeError as error:  # The keys on the host are still worth sending.
            self._warn("device", f"can't read {list(owed)[:5]} from their device: {error}")
            self._count_as_lost(batch)
            return [each for each in taken if each[0].key not in owed]
        return taken

    def _join(self, batch: Batch) -> None:
        """A copy of a Producer joins the run only once it has something to say."""
        if not self.has_joined:
            self._put("join", batch, Body())
            self.has_joined = True

    def _flush(self, kind: str, batch: Batch, taken: Taken) -> None:
        self._join(batch)
        iteration = batch.iteration
        if iteration is None and not self._is_guest:
            iteration = self._iteration + 1
        if iteration is not None:
            self._iteration = iteration
        if kind == "flush":
            has_values = bool(taken or self.tallies.has_unflushed)
            self._queue.packed_flushes.append((batch.monotonic_time, iteration, has_values))
        body = self.tallies.flush(taken, batch.wall_time, batch.monotonic_time, kind == "rest")
        self._put(kind, batch, body, iteration)

    def _count_as_lost(self, batch: Batch) -> None:
        self._join(batch)
        self._seq += 1  # The aggregator counts the gap.
        self._outbox.note_dropped()

    def _put(self, kind: str, batch: Batch, body: Body, iteration: int | None = None) -> None:
        header = {**self._header, "seq": self._seq + 1, "time": batch.wall_time}
        if kind != "flush":
            header["kind"] = kind
        if iteration is not None:
            header["iteration"] = iteration
        repeats, is_last = not self._is_placed, kind in ("close", "drop")
        said = self.provenance.news(repeats, is_last) if self.provenance else None
        data = body.encode(header, self._config, said)
        if len(data) > SMALL_BYTES and _excess(data):
            self._count_as_lost(batch)
            data = self._cut_down(body, {**header, "seq": self._seq + 1}, said)
        self._seq += 1
        # A lone script learns only at its first flush which attempt its config belongs to.
        self._is_placed |= kind == "flush"
        if self._is_placed:
            self._config = None
        parcel = Parcel(self._seq, batch.wall_time, kind in ("flush", "rest"), data)
        self._outbox.put(parcel, batch.monotonic_time)

    def _cut_down(self, body: Body, header: dict[str, Any], said: dict[str, Any] | None) -> bytes:
        """An aggregator would refuse all of this snapshot, so give up its largest keys instead."""
        while excess := _excess(data := body.encode(header, self._config, said)):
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
