"""Which of a table's files a save writes anew. Pure.

A table's files never overlap, so that a plain query sees each row once. A change to an iteration
rewrites the file that has it. A file joins the next unless it is over twice as large, so a row is
rewritten a few times in all, and only a few files at a table's end are not of about full size.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from runfold.core.limits import MIB
from runfold.history.manifest import Part
from runfold.history.rows import Integers

# Of memory. The first bounds what a writer or a reader holds at once: about two million numbers.
FULL_BYTES = 48 * MIB
_SMALL_BYTES = MIB // 2  # Rewriting this much costs about what one more file does.


class Stretch(NamedTuple):
    """Iterations that will share a file, and the files that have them now."""

    first: int
    last: int
    memory_bytes: int
    parts: tuple[Part, ...]
    is_changed: bool


def plan(parts: Sequence[Part], changed: Integers, bytes_each: float) -> list[Stretch]:
    """`changed` is in rising order."""
    stretches: list[Stretch] = []
    done = 0

    def add_new(until: int) -> None:
        if until > done:
            size = int(bytes_each * (until - done))
            _add(stretches, Stretch(int(changed[done]), int(changed[until - 1]), size, (), True))

    for part in parts:
        before, through = np.searchsorted(changed, [part.first, part.last + 1]).tolist()
        add_new(before)
        stretch = Stretch(part.first, part.last, part.memory_bytes, (part,), through > before)
        _add(stretches, stretch)
        done = through
    add_new(len(changed))
    return stretches


def _add(stretches: list[Stretch], last: Stretch) -> None:
    while stretches:
        before = stretches[-1]
        size = before.memory_bytes + last.memory_bytes
        if size > FULL_BYTES or before.memory_bytes > max(_SMALL_BYTES, 2 * last.memory_bytes):
            break
        last = Stretch(stretches.pop().first, last.last, size, before.parts + last.parts, True)
    stretches.append(last)
