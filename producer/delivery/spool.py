"""A file of snapshots that Redis has not taken yet. docs/format.md has the bytes.

Its writer holds an exclusive lock on it, which is how `runfold sync` knows to leave it alone.
An offline Producer's files are read while they grow, and need no lock: see `rolling.py`.
"""

import errno
import fcntl
import json
import os
import struct
import zlib
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple, Self

from runfold.core.limits import MAX_SNAPSHOT_BYTES
from runfold.core.wire.unpacking import is_cut_short
from runfold.producer.delivery.spool_clocks import Beginning, Extent, beginning
from runfold.producer.process.identity import has_died

SUFFIX = ".spool"
ABANDONED_S = 600.0

_MAGIC = b"runfold spool 1\n"
_FRAME = struct.Struct("<IQd?")  # Length, sequence number, time, counted. A CRC-32 comes first.
_CRC = struct.Struct("<I")
_LONGEST_LABEL = 32_768


class Parcel(NamedTuple):
    """An encoded snapshot on its way."""

    seq: int
    time: float
    counted: bool  # A flush, as opposed to a join or a close.
    data: bytes


@dataclass(frozen=True)
class Label:
    """Whose snapshots a file holds: its second line."""

    prefix: str
    run: str
    process: str
    server: str  # Where they were meant to go, without credentials.
    beginning: Beginning | None = None  # In the file that has a process's join.
    offline: bool | None = None  # True if its process will never send it.

    def as_json(self) -> bytes:
        said = {name: value for name, value in asdict(self).items() if value is not None}
        return json.dumps(said, ensure_ascii=False, separators=(",", ":")).encode()


@cache
def _label_reader() -> Callable[[bytes], Label]:
    from pydantic import TypeAdapter  # A worker only writes labels, and is spared the import.

    return TypeAdapter(Label).validate_json


class Spool:
    """Appends at the end and reads from the front."""

    def __init__(self, path: Path, descriptor: int, label: Label, start: int) -> None:
        self.path = path
        self.label = label
        self._descriptor = descriptor
        self.cursor = start
        self._has_died = has_died(label.process)  # First, so that the size is then its last.
        status = os.fstat(descriptor)
        self._end = status.st_size
        self.touched = status.st_mtime  # As of its opening, by the folder's clock.

    @classmethod
    def create(cls, folder: Path, label: Label, parcels: Sequence[Parcel]) -> Self:
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / f"{label.process}.{parcels[0].seq:016d}{SUFFIX}"
        # Locked under another name first, so that `sync` never meets it unlocked.
        draft = path.with_suffix(".new")
        descriptor = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)
        try:
            # Many cluster file systems have no locks. An older `sync` still heeds one.
            with suppress(OSError) if label.offline else nullcontext():
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if parcels[0].seq == 1:
                label = replace(label, beginning=beginning(folder, SUFFIX, descriptor))
            head = _MAGIC + label.as_json() + b"\n"
            _write(descriptor, head, 0)
            spool = cls(path, descriptor, label, len(head))
            spool.append(parcels)
            draft.rename(path)
        except OSError:
            os.close(descriptor)
            draft.unlink(missing_ok=True)
            raise
        return spool

    @classmethod
    def adopt(cls, path: Path) -> Self:
        """Opens a file to send it. Raises BlockingIOError if its writer is alive, and will."""
        descriptor = os.open(path, os.O_RDWR)
        try:
            head = os.pread(descriptor, _LONGEST_LABEL, 0)
            if not head.startswith(_MAGIC):
                raise ValueError("not a spool file of a version that this runfold knows")
            line = head[len(_MAGIC) :].partition(b"\n")[0]
            if not (label := _label_reader()(line)).offline:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return cls(path, descriptor, label, len(_MAGIC + line) + 1)
        except (OSError, ValueError):
            os.close(descriptor)
            raise

    @property
    def size(self) -> int:
        return self._end

    @property
    def unread_bytes(self) -> int:
        return self._end - self.cursor

    def append(self, parcels: Sequence[Parcel]) -> None:
        """Writes all the parcels or, raising OSError, none."""
        pieces = []
        for seq, time, counted, data in parcels:
            frame = _FRAME.pack(len(data), seq, time, counted)
            pieces += [_CRC.pack(zlib.crc32(data, zlib.crc32(frame))), frame, data]
        block = b"".join(pieces)
        try:
            _write(self._descriptor, block, self._end)
            os.fsync(self._descriptor)
        except OSError:
            os.ftruncate(self._descriptor, self._end)
            raise
        self._end += len(block)

    def read(self) -> Parcel | None:
        """The next parcel; None at the end, or at a record that is torn or damaged."""
        if self.unread_bytes < _CRC.size + _FRAME.size:
            return None
        head = os.pread(self._descriptor, _CRC.size + _FRAME.size, self.cursor)
        if len(head) < _CRC.size + _FRAME.size:
            return None
        length, seq, time, counted = _FRAME.unpack_from(head, _CRC.size)
        if len(head) + length > self.unread_bytes:
            return None
        data = os.pread(self._descriptor, length, self.cursor + len(head))
        if _CRC.unpack_from(head) != (zlib.crc32(data, zlib.crc32(head[_CRC.size :])),):
            return None
        self.cursor += len(head) + length
        return Parcel(seq, time, counted, data)

    def peek(self) -> Parcel | None:
        start = self.cursor
        parcel, self.cursor = self.read(), start
        return parcel

    def touch(self) -> None:
        os.utime(self._descriptor)

    def is_left_behind(self, now: float) -> bool:
        """Whether its writer was gone when it was opened, whatever its lock says.

        `now` is the folder's time.
        """
        return self._has_died or now > self.touched + ABANDONED_S

    def ends_torn(self) -> bool:
        """Whether all that is unread is the start of one record, as a kill mid-write leaves."""
        head = os.pread(self._descriptor, _CRC.size + _FRAME.size, self.cursor)
        if len(head) < _CRC.size + _FRAME.size:
            return bool(head)
        length, *_ = _FRAME.unpack_from(head, _CRC.size)
        if not self.unread_bytes - len(head) < length <= MAX_SNAPSHOT_BYTES:
            return False
        # A damaged length can reach past the end, too. The snapshot after it is whole, though.
        return is_cut_short(os.pread(self._descriptor, length, self.cursor + len(head)))

    def span(self) -> Extent | None:
        """When its unread parcels were flushed; None if there are none."""
        start = self.cursor
        times = [parcel.time for parcel in iter(self.read, None)]
        self.cursor = start
        return Extent(self.label.process, self.size, times[0], times[-1]) if times else None

    def close(self) -> None:
        os.close(self._descriptor)

    def remove(self) -> None:
        try:
            self.path.unlink(missing_ok=True)
        finally:
            self.close()


def _write(descriptor: int, data: bytes, offset: int) -> None:
    if os.pwrite(descriptor, data, offset) < len(data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
