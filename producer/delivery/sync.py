"""Sends the spool files that processes have left behind."""

import heapq
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, groupby
from pathlib import Path
from tempfile import TemporaryFile

from redis.exceptions import ResponseError

from runfold.config.redis.client import Server
from runfold.config.settings import Settings
from runfold.core.stored.keys import RunKeys, runs_key
from runfold.producer.delivery.link import BATCH_BYTES, BATCH_PARCELS, Link, Reply
from runfold.producer.delivery.spool import SUFFIX, Parcel, Spool
from runfold.producer.delivery.spool_clocks import offsets_s, significant

_VERDICT_WAIT_S = 10.0


@dataclass
class Synced:
    """What became of one process's files."""

    files: list[Path]
    run: str | None = None
    sent: int = 0  # Flushes that Redis did not have.
    already_there: int = 0
    torn_bytes: int = 0  # Of a last record that a kill cut short.
    in_use: bool = False  # Its process is alive, and will send it itself.
    kept_because: str | None = None
    meant_for: str | None = None  # The server that its process was given, if not this one.


def sync(settings: Settings, aggregate: Callable[[str, str], None]) -> list[Synced]:
    """Sends every file in `spool_dir`, and removes those whose snapshots were all taken.

    Only an aggregator can tell whether they were. For a run that has none, or whose aggregator is
    slow to say, `aggregate(prefix, run)` must process what is waiting. A run that fails keeps its
    files and stops no other; a server that can't be reached raises.
    """
    outcomes = []
    with Server(settings) as server, ExitStack() as files:
        by_process: dict[str, list[Spool]] = defaultdict(list)
        for path in sorted(settings.spool_dir.glob(f"*{SUFFIX}")):
            try:
                spool = Spool.adopt(path)
            except BlockingIOError:
                outcomes.append(Synced([path], in_use=True))
            except FileNotFoundError:
                continue  # Its process has just sent it.
            except (OSError, ValueError) as error:
                reason = str(error).partition("\n")[0]
                outcomes.append(Synced([path], kept_because=f"unreadable: {reason}"))
            else:
                files.callback(spool.close)
                by_process[spool.label.process].append(spool)
        offsets = _clock_offsets_s(server, settings, list(chain.from_iterable(by_process.values())))
        uploads = [
            _Upload(settings, server, spools, offsets.get(name))
            for name, spools in by_process.items()
        ]
        for upload, batch in _oldest_first(uploads):
            with upload.noting_failure():
                upload.send(batch)
        for upload in uploads:
            with upload.noting_failure():
                upload.settle(aggregate)
    return outcomes + [upload.outcome for upload in uploads]


def _oldest_first(uploads: Sequence["_Upload"]) -> Iterator[tuple["_Upload", list[Parcel]]]:
    """Batches in the order of their flushes, across all processes.

    So they arrive as they would have live. If one worker got ahead, its iterations could be sealed
    or removed before the others' arrive.
    """
    merged = heapq.merge(*(each.parcels() for each in uploads), key=_server_time)
    for upload, own in groupby(merged, key=lambda each: each[0]):
        batch: list[Parcel] = []
        size = 0
        for _, parcel in own:
            size += len(parcel.data)
            if batch and (size > BATCH_BYTES or len(batch) == BATCH_PARCELS):
                yield upload, batch
                batch, size = [], len(parcel.data)
            batch.append(parcel)
        yield upload, batch


def _server_time(each: tuple["_Upload", Parcel]) -> float:
    upload, parcel = each
    return parcel.time + upload.offset_s


def _clock_offsets_s(
    server: Server, settings: Settings, spools: Sequence[Spool]
) -> dict[str, float]:
    """What to add to each process's times for the server's clock, where its spool can tell."""
    beginnings = {s.label.process: s.label.beginning for s in spools if s.label.beginning}
    if not beginnings:
        return {}
    spans = {spool.path.name: span for spool in spools if (span := spool.span())}
    server_ahead_s = 0.0
    with suppress(OSError), TemporaryFile(dir=settings.spool_dir) as probe:
        folder_time = os.fstat(probe.fileno()).st_mtime
        server_ahead_s = significant(server.time(runs_key(settings.prefix)) - folder_time)
    return {name: s + server_ahead_s for name, s in offsets_s(beginnings, spans).items()}


class _Upload:
    """One process's files, oldest first."""

    def __init__(
        self, settings: Settings, server: Server, spools: Sequence[Spool], offset_s: float | None
    ) -> None:
        self._server = server
        self._spools = spools
        self._label = label = spools[0].label
        self._link = Link(settings, RunKeys(label.prefix, label.run), label.process, server)
        self.offset_s = offset_s or 0.0
        named = len(label.beginning.found) if label.beginning else 0
        self._clock = "" if offset_s is None else f"{offset_s!r} {named}"
        self._first = self._last = 0  # The sequence numbers sent so far.
        self._has_failed = False
        self.outcome = Synced([spool.path for spool in spools], label.run)
        if label.server != str(settings.address):
            self.outcome.meant_for = label.server

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except (ResponseError, ValueError) as error:  # The latter: a run stored by a later runfold.
            self._has_failed = True
            is_refusal = isinstance(error, ResponseError)
            self.outcome.kept_because = self._server.explain(error) if is_refusal else str(error)

    def parcels(self) -> Iterator[tuple["_Upload", Parcel]]:
        for spool in self._spools:
            while parcel := spool.read():
                yield self, parcel
            if spool.ends_torn():
                self.outcome.torn_bytes += spool.unread_bytes
            elif spool.unread_bytes:
                self.outcome.kept_because = f"damaged: {spool.unread_bytes} bytes are unreadable"

    def send(self, batch: list[Parcel]) -> None:
        if self._has_failed:  # Going on would move the mark past what is unsent, for good.
            return
        reply = self._link.append(self._last, batch, "sync", self._clock)
        if not self._first:
            self._link.announce()
        self._first, self._last = self._first or batch[0].seq, batch[-1].seq
        if reply.mark >= self._last:
            new = sum(parcel.counted for parcel in batch if parcel.seq > reply.before)
            self.outcome.sent += new
            self.outcome.already_there += sum(parcel.counted for parcel in batch) - new

    def settle(self, aggregate: Callable[[str, str], None]) -> None:
        if self._has_failed:
            return
        self._link.announce()
        give_up_at = time.monotonic() + _VERDICT_WAIT_S
        reply = self._ask()
        while self._is_undecided(reply) and self._link.will_be_served(reply):
            if time.monotonic() > give_up_at:
                break
            time.sleep(0.05)
            reply = self._ask()
        if self._is_undecided(reply):
            aggregate(self._label.prefix, self._label.run)
        self._link.wait_for_replica(1.0)
        reply = self._ask()
        record = reply.record()
        if reply.mark < self._last:
            self.outcome.kept_because = "Redis lost writes meanwhile; sync again"
        elif self._is_undecided(reply):
            self.outcome.kept_because = "no aggregator has accepted its snapshots"
        elif record and record.last_refused >= self._first > 0:
            self.outcome.kept_because = f"{record.refused} refused: {record.reason}"
        if not self.outcome.kept_because:
            for spool in self._spools:
                spool.path.unlink(missing_ok=True)

    def _ask(self) -> Reply:
        return self._link.append(self._last, [], "sync")

    def _is_undecided(self, reply: Reply) -> bool:
        record = reply.record()
        return reply.mark >= self._last > (record.seq if record else 0)
