"""One process's spool files on their way to Redis, and many processes' side by side."""

import heapq
import os
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryFile

from redis.exceptions import ResponseError

from runfold.config.redis.client import Server
from runfold.config.settings import Settings
from runfold.core.stored.keys import RunKeys, runs_key
from runfold.producer.delivery.link import BATCH_BYTES, BATCH_PARCELS, Link, Reply
from runfold.producer.delivery.spool import SUFFIX, Label, Parcel, Spool
from runfold.producer.delivery.spool_clocks import offsets_s, significant

_LOST_WRITES = "Redis lost writes meanwhile; sync again"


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
    is_ongoing: bool = False  # A file stays, as its process may add to it or its verdict is due.


@dataclass
class Progress:
    """How far one file has been read."""

    cursor: int
    first: int = 0  # Sequence numbers.
    last: int = 0
    has_close: bool = False
    is_finished: bool = False  # No more can come to it, and all that it has has been read.


@contextmanager
def opened(folder: Path) -> Iterator[tuple[dict[str, list[Spool]], list[Synced]]]:
    """A folder's spools by process, oldest first; and what became of those that did not open."""
    by_process: dict[str, list[Spool]] = defaultdict(list)
    unopened = []
    with ExitStack() as files:
        for path in sorted(folder.glob(f"*{SUFFIX}")):
            try:
                spool = Spool.adopt(path)
            except BlockingIOError:
                unopened.append(Synced([path], in_use=True))
            except FileNotFoundError:
                continue  # Its process has just sent it.
            except (OSError, ValueError) as error:
                reason = str(error).partition("\n")[0]
                unopened.append(Synced([path], kept_because=f"unreadable: {reason}"))
            else:
                files.callback(spool.close)
                by_process[spool.label.process].append(spool)
        yield by_process, unopened


def folder_time(folder: Path) -> float:
    """By the clock that stamps its files, which on a shared folder is not this host's."""
    with suppress(OSError), TemporaryFile(dir=folder) as probe:
        return os.fstat(probe.fileno()).st_mtime
    return time.time()


def clock_offsets_s(
    server: Server, settings: Settings, spools: Sequence[Spool]
) -> dict[str, float]:
    """What to add to each process's times for the server's clock, where its spool can tell."""
    beginnings = {s.label.process: s.label.beginning for s in spools if s.label.beginning}
    if not beginnings:
        return {}
    spans = {spool.path.name: span for spool in spools if (span := spool.span())}
    ahead_s = significant(server.time(runs_key(settings.prefix)) - folder_time(settings.spool_dir))
    return {name: s + ahead_s for name, s in offsets_s(beginnings, spans).items()}


class Upload:
    """One process's files. It can be given them again and again, and goes on where it was."""

    def __init__(
        self,
        settings: Settings,
        server: Server,
        label: Label,
        offset_s: float | None,
        is_following: bool = False,
    ) -> None:
        """If it `is_following`, getting a file's lock is no proof that the writer is gone."""
        self._is_following = is_following
        self.label = label
        self.link = Link(settings, RunKeys(label.prefix, label.run), label.process, server)
        self.offset_s = offset_s or 0.0
        self.has_failed = False
        self.outcome = Synced([], label.run)
        if label.server != str(settings.address) and not label.offline:
            self.outcome.meant_for = label.server
        self._server = server
        named = len(label.beginning.found) if label.beginning else 0
        self._clock = "" if offset_s is None else f"{offset_s!r} {named}"
        self._files: dict[Path, Progress] = {}
        self._kept: set[Path] = set()
        self._last = 0  # The last sequence number sent.
        self._known = 0  # Redis is known to have had those up to this one already.

    @property
    def has_closed(self) -> bool:
        return any(each.has_close for each in self._files.values())

    @property
    def has_file_to_remove(self) -> bool:
        return any(p.is_finished and path not in self._kept for path, p in self._files.items())

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except (ResponseError, ValueError) as error:  # The latter: a run stored by a later runfold.
            is_refusal = isinstance(error, ResponseError)
            self.fail(self._server.explain(error) if is_refusal else str(error))

    def fail(self, why: str) -> None:
        """Nothing more is sent, and no file is removed."""
        self.has_failed, self.outcome.kept_because = True, why

    def take(self, spools: Sequence[Spool]) -> None:
        """Moves each file's cursor past what has been read of it."""
        self._files = {s.path: self._files.get(s.path) or Progress(s.cursor) for s in spools}
        self.outcome.files, self.outcome.is_ongoing = list(self._files), True
        for spool in spools:
            spool.cursor = self._files[spool.path].cursor

    def has_news(self, spools: Sequence[Spool]) -> bool:
        """Whether a whole snapshot waits that Redis may lack."""
        return any((each := s.peek()) and each.seq > self._known for s in spools)

    def skip_what_is_there(self) -> None:
        self._known = self.ask().mark

    def parcels(self, spools: Sequence[Spool], now: float) -> Iterator[tuple["Upload", Parcel]]:
        """Those that are new. `now` is the folder's time from before the files were opened."""
        for spool in spools:
            progress = self._files[spool.path]
            while parcel := spool.read():
                progress.cursor, progress.last = spool.cursor, parcel.seq
                progress.first = progress.first or parcel.seq
                progress.has_close = parcel.seq > 1 and not parcel.counted
                yield self, parcel
            is_left = spool.is_left_behind(now) or not (spool.label.offline or self._is_following)
            if spool.unread_bytes and not is_left:
                return  # A write that is under way, or that this host can't see whole yet.
            if not progress.is_finished and (is_left or progress.has_close or spool != spools[-1]):
                progress.is_finished = True
                self._check_end(spool)

    def send(self, batch: list[Parcel]) -> None:
        if self.has_failed:  # Going on would move the mark past what is unsent, for good.
            return
        before = self._known
        if batch[-1].seq > self._known:
            reply = self.link.append(self._last, batch, "sync", self._clock)
            if reply.mark < self._last:
                self.fail(_LOST_WRITES)
                return
            if not self._last:
                self.link.announce()
            before = reply.before
        self._last = max(self._last, batch[-1].seq)
        self.outcome.sent += sum(each.counted for each in batch if each.seq > before)
        self.outcome.already_there += sum(each.counted for each in batch if each.seq <= before)

    def ask(self, is_alive: bool = False) -> Reply:
        """What Redis and the aggregator have. It may be a heartbeat too."""
        reply = self.link.append(self._last, [], "live" if is_alive else "sync")
        if reply.mark < self._last:
            self.fail(_LOST_WRITES)
        return reply

    def is_undecided(self, reply: Reply) -> bool:
        record = reply.record()
        return reply.mark >= self._last > (record.seq if record else 0)

    def remove_accepted(self) -> None:
        """Removes the finished files whose snapshots an aggregator has taken, all of them."""
        self.link.wait_for_replica(1.0)
        record = self.ask().record()
        for path, progress in self._files.items():
            if self.has_failed or progress.last > (record.seq if record else 0):
                break
            if record and record.last_refused >= progress.first > 0:
                self._keep(path, f"{record.refused} refused: {record.reason}")
            if progress.is_finished and path not in self._kept:
                path.unlink(missing_ok=True)
        self.outcome.is_ongoing = any(path.exists() for path in self._files.keys() - self._kept)

    def _check_end(self, spool: Spool) -> None:
        if spool.unread_bytes and spool.ends_torn():
            self.outcome.torn_bytes += spool.unread_bytes
        elif spool.unread_bytes:
            self._keep(spool.path, f"damaged: {spool.unread_bytes} bytes are unreadable")

    def _keep(self, path: Path, why: str) -> None:
        self._kept.add(path)
        self.outcome.kept_because = why


def oldest_first(
    each_ones: Sequence[Iterator[tuple[Upload, Parcel]]],
) -> Iterator[tuple[Upload, list[Parcel]]]:
    """Batches in the order of their flushes, across all processes.

    So they arrive as they would have live. If one worker got ahead, its iterations could be sealed
    or removed before the others' arrive.
    """
    merged = heapq.merge(*each_ones, key=lambda each: each[1].time + each[0].offset_s)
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
