"""The records of one event file, as far as their checksums vouch for them.

A record is its length in 8 bytes, their checksum in 4, the data, and its checksum in 4.
"""

import mmap
import re
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

from runfold.config.extras import import_extra

_HEAD, _TAIL = struct.Struct("<QI"), struct.Struct("<I")
_LIKE_A_HEAD = re.compile(rb"(?s)(?!\0{4})(?=.{4}\0{4})")  # A length above 0 and under 4 GiB.


class Fingerprint(NamedTuple):
    """The start of a file, by which it is known again after it has grown or moved."""

    name: str
    size: int
    checksum: int


class EventFile:
    """One file, as long as it was when it was opened."""

    def __init__(self, path: Path) -> None:
        self._crc32c = import_extra("google_crc32c", extra="tensorboard").value
        self.path = path
        self.name = self.name_of(path)
        self.good_until = 0  # The end of the last good record that has been read.
        self.skipped_bytes = 0  # Before that.
        with path.open("rb") as file:
            self.size = file.seek(0, 2)
            self._data: mmap.mmap | bytes = (
                mmap.mmap(file.fileno(), self.size, access=mmap.ACCESS_READ) if self.size else b""
            )

    @staticmethod
    def name_of(path: Path) -> str:
        return path.name.encode(errors="backslashreplace").decode()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if isinstance(self._data, mmap.mmap):
            self._data.close()

    def fingerprint(self, size: int) -> Fingerprint:
        with memoryview(self._data) as whole, whole[:size] as start:
            return Fingerprint(self.name, len(start), zlib.crc32(start))

    def records(self) -> Iterator[bytes]:
        """After damage, it goes on from the next place at which both checksums hold."""
        data, checksum, at = self._data, self._checksum, 0
        lengths: dict[bytes, int] = {}  # By head. Few differ, so each is checked once.
        while at + _HEAD.size <= self.size:
            start = at + _HEAD.size
            head = data[at:start]
            length = lengths.get(head)
            if length is None:
                stated, expected = _HEAD.unpack(head)
                if checksum(head[:8]) == expected:
                    length = lengths[head] = stated
            if length is not None and (stop := start + length) + _TAIL.size <= self.size:
                record = data[start:stop]
                if checksum(record) == _TAIL.unpack_from(data, stop)[0]:
                    self.skipped_bytes += at - self.good_until
                    at = self.good_until = stop + _TAIL.size
                    yield record
                    continue
            found = _LIKE_A_HEAD.search(data, at + 1)
            at = found.start() if found else self.size

    def _checksum(self, data: bytes) -> int:
        """CRC-32C, rotated and offset as the format has it."""
        crc: int = self._crc32c(data)
        return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
