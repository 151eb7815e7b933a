"""An iteration's layers as they are to be, and the pieces that a layer is made of. Pure."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field

from runfold.aggregator.changes import Refusal
from runfold.aggregator.run.attendance import Team
from runfold.aggregator.run.roster import Roster
from runfold.core.layers import Lineage
from runfold.core.merge import Merged
from runfold.core.own_values import Piece
from runfold.core.stored.records import Layer, LayerBody, Texts
from runfold.core.stored.text import render, render_fields
from runfold.core.wire.snapshot import Header, Snapshot


@dataclass(slots=True)
class Draft:
    """An iteration's layers as they are to be."""

    iteration: int
    stored: Sequence[Layer]  # As they are.
    layers: list[Layer]
    bodies: dict[int, LayerBody] = field(default_factory=dict)  # Of those that are new or changed.
    remainders: dict[int, bytes] = field(default_factory=dict)  # The same.
    late: dict[bytes, list[str]] = field(default_factory=dict)  # Entry → its keys that are refused.
    replacers: list[str] = field(default_factory=list)  # Processes that replace a predecessor's.
    has_new_start: bool = False
    own: list[Piece] | None = None  # None where no history would keep them.

    def refusals(
        self,
        snapshots: Mapping[bytes, Snapshot],
        read_payloads: Callable[[list[bytes]], list[bytes | None]],
    ) -> Iterator[Refusal]:
        refused = [entry_id for entry_id, keys in self.late.items() if keys]
        for entry_id, data in zip(refused, read_payloads(refused) if refused else (), strict=True):
            keys = self.late[entry_id]
            names = ", ".join(map(repr, keys[:5])) + ("…" if len(keys) > 5 else "")
            reason = f"sealed: iteration {self.iteration} is sealed and already has {names}"
            yield Refusal(entry_id, snapshots[entry_id].header, reason, data or b"")


def server_times(headers: Sequence[Header], roster: Roster) -> list[float]:
    processes = roster.processes
    return [h.time + (p.clock_offset_s if (p := processes.get(h.process)) else 0) for h in headers]


def attendance(
    iteration: int, team: Team | None, present: Set[str], first_flushed: float
) -> dict[str, str]:
    missing = team.missing(iteration, present, first_flushed) if team else []
    expected = (team and not team.is_sparse and team.size) or len(present) + len(missing)
    return {
        ":status": "complete" if len(present) >= expected else "partial",
        ":workers": str(len(present)),
        ":expected": str(expected),
        ":missing": render(missing),
    }


def body_of(attendance: Mapping[str, str], time: float, merged: Merged) -> LayerBody:
    about = {**attendance, ":time": render(round(time, 6))}
    if merged.conflicts:
        about[":conflicts"] = render(sorted(merged.conflicts))
    return LayerBody(about, texts_of(merged))


def texts_of(merged: Merged) -> Texts:
    return {key: render_fields(fields) for key, fields in merged.metrics.items()}


def replacers_among(snapshots: Collection[Snapshot], lineage: Lineage) -> Iterator[str]:
    """The processes that replace what an earlier process of their worker sent."""
    if len({snapshot.header.worker for snapshot in snapshots}) == len(snapshots):
        return
    sent: dict[str, dict[tuple[float, str], list[Snapshot]]] = {}
    for snapshot in lineage.on_server_clock(snapshots):
        header = snapshot.header
        own = sent.setdefault(header.worker, {})
        own.setdefault((header.started, header.process), []).append(snapshot)
    for processes in sent.values():
        earlier: set[str] = set()
        for (_, process), flushes in sorted(processes.items()) if len(processes) > 1 else ():
            keys = set[str]().union(*(snapshot.keys() for snapshot in flushes))
            if keys & earlier:
                yield process
            earlier |= keys
