"""The records of layout 1, read as today's.

Its attempts form a line, each with one start. An aggregator migrates a run when it first takes it;
until then readers read it through these.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import msgpack

from runfold.core.stored.records import Clock, Process, RunState, WindowRecord
from runfold.core.stored.tree import Attempt, Start, Tree


class _Attempt(NamedTuple):
    """An attempt, as layout 1 listed it in the run's state."""

    launch: str | None
    resume_from: int | None
    started: float | None
    first_join: float | None
    last_join: float
    world_size: int | None
    config_from: str | None


def tree_of(state: RunState) -> Tree:
    tree, config = Tree([], []), None
    for number, values in enumerate(state.layout1_attempts):
        old = _Attempt(*values[: len(_Attempt._fields)])
        config = config if old.config_from is None else f"config:{number}"
        tree.attempts.append(Attempt(number - 1 if number else None, old.resume_from, None, config))
        tree.starts.append(Start(number, old.first_join or 0.0, old.world_size))
    return tree


def process_of(name: str, old: Process, tree: Tree) -> Process:
    """Four fields had other meanings: `flushed`, `removed_through`, `came_back`, `overwrote`."""
    # A job that attempt 0 took over from, before it was ever heard of, had the number -1.
    start = max(old.start, 0)
    attempt, may_be_a_rerun = tree.attempts[start], old.came_back
    return replace(
        old,
        start=start,
        flushed=old.worked_until if old.flushed else 0.0,
        removed_through=-1,
        came_back=False,
        overwrote=None,
        name=name,
        world_size=None if old.guest else tree.starts[start].world_size,
        clock=Clock.SERVER if old.seen else Clock.OWN,
        lowest=None if may_be_a_rerun and old.iteration < 0 else 0,
        last_time=max(old.started, old.worked_until, old.seen),
        config=None if old.guest else attempt.config,
        settled=None if old.guest or may_be_a_rerun else [start, attempt.kept],
    )


def authors_of(processes: Mapping[str, Process]) -> dict[int, str]:
    """By start, the process that stands for it."""
    return {process.start: name for name, process in processes.items() if process.settled}


def start_at(iteration: int, tree: Tree) -> int:
    """The one that all of an iteration's snapshots belong to, guests' included."""
    return min(start for start, last in tree.view(tree.current).items() if iteration <= last)


def window_of(data: bytes) -> WindowRecord:
    values: list[Any] = msgpack.unpackb(data)
    size, first, opened, _last, _revision, written, _missing, merged = values[:8]
    return WindowRecord(size, first, opened, written, merged, has_guests=True)


def stored_tree(state: RunState, tree: bytes | None) -> Tree:
    """A run's tree in either layout, from its state and the field `tree` of its `meta` hash."""
    if state.layout1_attempts:
        return tree_of(state)
    return Tree.unpack(tree) if tree else Tree()
