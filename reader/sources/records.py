"""A run's state, tree and processes, read alike from either layout and either tier. Pure."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from runfold.core.layers import Lineage
from runfold.core.names import is_launch_of, worker_order
from runfold.core.stored import layout1
from runfold.core.stored.endings import COMMAND, End, stored_ends
from runfold.core.stored.records import Process, RunState, stored_state
from runfold.core.stored.tree import Tree
from runfold.reader.sources.health import RunHealth, WorkerHealth

META_FIELDS = "layout", "state", "tree"


class RunMeta(NamedTuple):
    """What the fields `META_FIELDS` of a run's `meta` hash hold."""

    state: RunState
    tree: Tree
    is_stored: bool  # Otherwise the two are those of a run that has not begun.

    def lineage(self, packed: Mapping[bytes, bytes | None]) -> Lineage:
        """With those of the run's processes that have been read."""
        processes = {name.decode(): Process.unpack(data) for name, data in packed.items() if data}
        if self.state.layout1_attempts:
            processes = {n: layout1.process_of(n, old, self.tree) for n, old in processes.items()}
        return Lineage(self.tree, processes)

    def fork_points(self) -> list[int | None]:
        return [attempt.kept for attempt in self.tree.attempts]


def run_meta(layout: bytes | None, state: bytes | None, tree: bytes | None) -> RunMeta:
    """Raises ValueError for a later layout."""
    stored = stored_state(layout, state)
    return RunMeta(stored, layout1.stored_tree(stored, tree), state is not None)


def recorded_health(
    run: str,
    meta: RunMeta,
    processes: Mapping[bytes, bytes],
    beats: Mapping[bytes, bytes],
    endings: Mapping[bytes, bytes],
    now: float,
    silence_s: float,
) -> RunHealth:
    """All of a run's health but what only a server knows: its aggregator, and what waits for it."""
    state, tree, lineage = meta.state, meta.tree, meta.lineage(processes)
    known = sorted(
        ((name.encode(), process) for name, process in lineage.processes.items()),
        key=lambda each: (worker_order(each[1].worker), each[1].began),
    )
    healths = [(p, _worker_health(p, beats.get(name), now, silence_s)) for name, p in known]
    # A second script may run beside the job, or have come and gone while the job goes on.
    view = lineage.view(tree.current)
    live = {p.start for p, health in healths if health.state == "live" and not p.guest}
    at_work = {start for start in live if view.get(start) == math.inf} or {len(tree.starts) - 1}
    workers = {p.worker: health for p, health in healths if p.guest or p.start in at_work}
    # A process that no aggregator has met yet has a heartbeat and no record.
    closed = {name for name, process in known if process.left is not None}
    heard = max((int(ms) / 1000 for name, ms in beats.items() if name not in closed), default=0)
    active = max([heard, *(max(p.seen, p.joined, p.left or 0) for _, p in known)])
    present = [lineage.processes[each.process] for each in workers.values()]
    members = [each for each in present if not each.guest]
    end, is_commands = _first_end(stored_ends(endings), members)
    return RunHealth(
        launches=frozenset(each.launch for each in present if each.launch),
        met=frozenset(lineage.processes),
        ended_as=end.how if end else None,
        failed_with=end.status if end and is_commands and end.how == "failed" else None,
        run=run,
        now=now,
        attempt=tree.current,
        resumed_from=meta.fork_points(),
        iteration=state.highest if state.highest >= 0 else None,
        iterations=state.published,
        world_size=tree.starts[min(at_work)].world_size if tree.starts else None,
        workers=list(workers.values()),
        aggregator=None,
        backlog=0,
        held_bytes=state.held_bytes,
        refused=state.refused,
        lost=state.lost,
        duplicates=state.duplicates,
        restart_warnings=[(each.attempt, text) for each in tree.starts for text in each.warnings],
        heard_s=max(0.0, now - heard) if heard else None,
        active_s=max(0.0, now - active) if active else None,
    )


def _first_end(ends: Mapping[str, End], members: Sequence[Process]) -> tuple[End | None, bool]:
    """And whether it is the command's. After a Ctrl-C, a rank's broken collective is no failure."""
    own = (end for each in members if (end := ends.get(each.worker)) and end.owner == each.name)
    if first := min(own, default=None):
        return first, False
    command = ends.get(COMMAND)
    # A launch id may be used again, by workers that then join after the command's end.
    is_theirs = command and any(
        is_launch_of(command.owner, each.launch) and each.joined <= command.at for each in members
    )
    return command if is_theirs else None, True


def _worker_health(
    process: Process, beat_ms: bytes | None, now: float, silence_s: float
) -> WorkerHealth:
    silent_s = max(0.0, now - max(process.seen, process.joined, int(beat_ms or 0) / 1000))
    has_died = beat_ms == b"0"
    is_closed = process.left is not None and not has_died
    return WorkerHealth(
        worker=process.worker,
        guest=process.guest,
        state="closed" if is_closed else "silent" if has_died or silent_s >= silence_s else "live",
        silent_s=silent_s,
        iteration=process.iteration if process.iteration >= 0 else None,
        refused=process.refused,
        reason=process.reason,
        process=process.name,
    )
