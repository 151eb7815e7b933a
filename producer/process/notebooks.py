"""Producers that nobody can use any more, but that Python has yet to collect.

When a notebook cell is run again, the last run's Producer may be one. Left open, it would be a live
worker, and the new numbers would be added to its own.
"""

import gc
import sys
import traceback
from collections.abc import Sequence
from types import FrameType, FunctionType, ModuleType
from typing import Protocol

_DEPTH = 5  # From a local variable: a trainer, its callbacks, one of them, a Producer, a pipeline.
_WIDEST = 1_000  # A container with more than this holds data, not a Producer.

STILL_OPEN = (
    "an earlier Producer of this run is still open in this process, so the two count as two "
    "workers and their values merge. To start again instead, close the earlier one first"
)


class Open(Protocol):
    def let_go(self) -> None: ...


def let_go_of_abandoned(pipelines: Sequence[Open]) -> None:
    """Lets go of those that only a reference cycle holds, or that code ended by an error used."""
    if pipelines:
        gc.collect()
        held = _held_by_last_error()
        for pipeline in pipelines:
            if id(pipeline) in held:
                pipeline.let_go()


def _held_by_last_error() -> set[int]:
    """An interactive interpreter keeps the frames of the last error, for the debugger."""
    frames = [frame for frame, _ in traceback.walk_tb(getattr(sys, "last_traceback", None))]
    # The variables of the top level are the notebook's own, and outlive the error.
    calls = [frame for frame in frames if frame.f_locals is not frame.f_globals]
    seen = {id(frame.f_globals) for frame in frames}
    level = [value for frame in calls for value in list(frame.f_locals.values())]
    for _ in range(2 * _DEPTH):  # An object may hold its attributes through a dict.
        fresh = {id(each): each for each in level if id(each) not in seen and _is_data(each)}
        seen.update(fresh)
        held = map(gc.get_referents, fresh.values())
        level = [each for group in held if len(group) <= _WIDEST for each in group]
    return seen


def _is_data(value: object) -> bool:
    """Through code, everything in the process can be reached."""
    return not issubclass(type(value), type | ModuleType | FunctionType | FrameType)
