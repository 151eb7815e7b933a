"""The times in a folder of spools, put on one clock, so that `sync` can send them as they happened.

Workers' clocks may be wrong. So a spool notes how its own differs from the folder's, which all who
write there share. If even that one has been set back, the files that it names give the order.
"""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import islice
from pathlib import Path
from typing import NamedTuple

_TOLERANCE_S = 2.0  # File systems round their times, some to whole seconds.
_MOST_LOOKED_AT, _MOST_NAMED = 256, 64  # Thousands of ranks may be doing this at once.
_GAP_S = 0.001


@dataclass(frozen=True)
class Beginning:
    """What a process found in the folder when it made its first spool."""

    time: float  # By its own clock.
    folder_ahead_s: float  # Of that clock.
    found: dict[str, int]  # The newest spool files, and their sizes then.


class Extent(NamedTuple):
    """The records of one file, timed by their writer's clock."""

    process: str
    size: int
    first: float
    last: float


def beginning(folder: Path, suffix: str, made_just_now: int) -> Beginning:
    """`made_just_now` is the descriptor of a new file in the folder."""
    now, folder_time, files = time.time(), os.fstat(made_just_now).st_mtime, []
    with os.scandir(folder) as entries:
        for entry in islice((e for e in entries if e.name.endswith(suffix)), _MOST_LOOKED_AT):
            with suppress(OSError):  # Its process has just sent it.
                status = entry.stat()
                files.append((status.st_mtime, entry.name, status.st_size))
    found = {name: size for _, name, size in sorted(files)[-_MOST_NAMED:]}
    return Beginning(time=now, folder_ahead_s=significant(folder_time - now), found=found)


def significant(difference_s: float) -> float:
    return difference_s if abs(difference_s) > _TOLERANCE_S else 0.0


def offsets_s(beginnings: Mapping[str, Beginning], files: Mapping[str, Extent]) -> dict[str, float]:
    """For each process, what to add to its times for the clock that the folder has now."""
    offsets = {process: each.folder_ahead_s for process, each in beginnings.items()}
    firsts: dict[str, float] = {}
    for span in files.values():
        firsts[span.process] = min(span.first, firsts.get(span.process, span.first))
    named = {
        process: [(files[name], size) for name, size in each.found.items() if name in files]
        for process, each in beginnings.items()
        if process in firsts
    }
    graph = {process: {span.process for span, _ in own} for process, own in named.items()}
    with suppress(CycleError):  # Only files that have been tampered with name each other.
        for later in reversed(list(TopologicalSorter(graph).static_order())):
            for span, size in named.get(later, ()):
                written = span.last if size == span.size else span.first
                ahead_s = written + offsets.get(span.process, 0.0) - offsets[later]
                if ahead_s > beginnings[later].time + _TOLERANCE_S:
                    back_s = ahead_s - firsts[later] + _GAP_S
                    offsets[span.process] = offsets.get(span.process, 0.0) - back_s
    return offsets
