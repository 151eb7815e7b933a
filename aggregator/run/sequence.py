"""Counting each snapshot once: by its process's sequence numbers, or once those are forgotten."""

import hashlib
import struct
from collections.abc import Iterable
from dataclasses import dataclass

from runfold.core.stored.records import Packable, Process
from runfold.core.wire.snapshot import Header

_FILTER_BITS = 2**17


def note_arrival(process: Process, seq: int) -> int | None:
    """How many more of a process's snapshots are now missing; None if this one is a duplicate.

    The first is the join, which holds no values and so is not missed.
    """
    highest = process.seq
    if seq > highest:
        process.seq = seq
        if seq == highest + 1:
            return 0
        process.gaps.append([highest + 1, seq - 1])
        return seq - max(highest, 1) - 1
    for index, (first, last) in enumerate(process.gaps):
        if first <= seq <= last:
            halves = ([first, seq - 1], [seq + 1, last])
            process.gaps[index : index + 1] = [half for half in halves if half[0] <= half[1]]
            return -1 if seq > 1 else 0
    return None


def expect_again(process: Process, seqs: Iterable[int]) -> None:
    """These had arrived and are gone, so they are no duplicates when they come again."""
    gaps: list[list[int]] = []
    for first, last in sorted([*process.gaps, *([seq, seq] for seq in seqs)]):
        if gaps and gaps[-1][1] + 1 == first:
            gaps[-1][1] = last
        else:
            gaps.append([first, last])
    process.gaps = gaps


@dataclass(slots=True)
class Forgotten(Packable):
    """A Bloom filter of the guests whose records are gone, so that its size is fixed.

    One that was only paused finds its mark gone, and sends all its snapshots again.
    """

    last_time: float = 0.0  # Of the newest snapshot that any of them sent, by its own clock.
    bits: bytes = b""

    def with_(self, processes: Iterable[Process]) -> "Forgotten":
        bits, last_time = bytearray(self.bits or _FILTER_BITS // 8), self.last_time
        for process in processes:
            last_time = max(last_time, process.last_time)
            for place in _places(process.name):
                bits[place // 8] |= 1 << place % 8
        return Forgotten(last_time, bytes(bits))

    def may_have_counted(self, header: Header) -> bool:
        return header.time <= self.last_time and all(
            self.bits and self.bits[place // 8] >> place % 8 & 1
            for place in _places(header.process)
        )


def _places(name: str) -> list[int]:
    digest = hashlib.blake2b(name.encode(), digest_size=16).digest()
    return [each % _FILTER_BITS for each in struct.unpack("<4I", digest)]
