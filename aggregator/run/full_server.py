"""Who may append to a full server. Pure.

A worker that is ahead can fill the server with iterations that wait for one that is behind. Nothing
could then be sealed without refusing the laggard's share, and the laggard could never send it. So
the workers furthest behind get a pass for one append, which takes them no further than the front.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from runfold.core.stored.records import Process


class Pass(NamedTuple):
    """Leave to append so many snapshots to a full server."""

    mark: int  # It holds only while this is the process's last sequence number in Redis.
    snapshots: int


def grant_passes(processes: Mapping[str, Process], heard: Collection[str]) -> dict[str, Pass]:
    """By process, among those that have been `heard` from lately."""
    granted = {name: Pass(0, 1) for name in heard if name not in processes}  # For their joins.
    starts: dict[int, dict[str, Process]] = {}
    for name, process in processes.items():
        if not process.guest:
            starts.setdefault(process.start, {})[name] = process
    for workers in starts.values():
        if live := {name: p for name, p in workers.items() if name in heard and p.left is None}:
            last = min(each.iteration for each in live.values())
            if lag := max(each.iteration for each in workers.values()) - last:
                granted |= {n: Pass(p.seq, lag) for n, p in live.items() if p.iteration == last}
    return granted
