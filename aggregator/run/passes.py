"""Who may append to a full server. Pure.

A worker that is ahead can fill the server with iterations that wait for one that is behind. Nothing
could then be sealed without refusing the laggard's share, and the laggard could never send it. So
the workers furthest behind get a pass for one append, which takes them no further than the front.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from runfold.core.stored.records import Process


class Pass(NamedTuple):
    mark: int  # It holds only while this is the process's last sequence number in Redis.
    snapshots: int


def passes(processes: Mapping[str, Process], heard: Collection[str]) -> dict[str, Pass]:
    """By process, among those that have been `heard` from lately."""
    granted = {name: Pass(0, 1) for name in heard if name not in processes}  # For their joins.
    attempt = max((each.attempt for each in processes.values()), default=0)
    workers = {name: p for name, p in processes.items() if p.attempt == attempt and not p.guest}
    live = {name: p for name, p in workers.items() if name in heard and p.left is None}
    if live:
        last = min(each.iteration for each in live.values())
        if lag := max(each.iteration for each in workers.values()) - last:
            granted |= {name: Pass(p.seq, lag) for name, p in live.items() if p.iteration == last}
    return granted
