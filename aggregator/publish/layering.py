"""A window's snapshots merged into layers, one for each start. Pure."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from runfold.aggregator.changes import Refusal
from runfold.aggregator.run.repeats import scripts_of
from runfold.aggregator.run.roster import Roster
from runfold.aggregator.run.windows import Held
from runfold.core.fields import evaluation_of
from runfold.core.layers import Composed, Lineage, keys_digest
from runfold.core.merge import Merged, merge
from runfold.core.own_values import OwnValues, Piece
from runfold.core.stored.records import Layer, LayerBody, Texts
from runfold.core.stored.text import render, render_fields
from runfold.core.wire.snapshot import Snapshot


@dataclass(slots=True)
class Draft:
    """An iteration's layers as they are to be."""

    iteration: int
    stored: Sequence[Layer]  # As they are.
    layers: list[Layer]
    bodies: dict[int, LayerBody] = field(default_factory=dict)  # Of those that are new or changed.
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


def draft(
    iteration: int,
    stored: Sequence[Layer],
    sealed: int,
    held: Held,
    fresh: Mapping[bytes, Snapshot],
    roster: Roster,
    read_body: Callable[[Layer], LayerBody | None],
    keeps_own: bool,
) -> Draft:
    """Merges `held`, which is either all of an iteration's snapshots or just the `fresh` ones.

    The first `sealed` layers have no snapshots left, so they only take keys that they lack.
    """
    lineage = roster.lineage
    is_whole = len(held.snapshots) > len(fresh)
    result = Draft(iteration, stored, list(stored[:sealed] if is_whole else stored))
    result.own = [] if keeps_own else None
    frozen = {lineage.start_of(stored[at].author): at for at in reversed(range(sealed))}
    before = {lineage.start_of(layer.author): layer for layer in stored[sealed:]}
    number = max((layer.number for layer in stored), default=-1)
    for start, group in lineage.by_start(held.snapshots, held.hosts, iteration, frozen).items():
        if start in frozen:
            if late := {each: group.pop(each) for each in list(group) if each in fresh}:
                _supplement(result, frozen[start], late, read_body)
            if not group:
                continue
        old = before.get(start)
        if old and old.snapshots == len(group) and fresh and fresh.keys().isdisjoint(group):
            result.layers.append(old)
            continue
        number += 1
        merged = merge(lineage.on_server_clock(group.values()), _new_piece(result, number))
        layer, result.bodies[number] = _layer(iteration, number, start, group, merged, roster)
        if old:
            layer.revision = old.revision + (bool(fresh) or old.snapshots != layer.snapshots)
        result.has_new_start |= old is None
        result.layers.append(layer)
        result.replacers += _replacers(group.values(), lineage)
    return result


def _new_piece(result: Draft, number: int) -> OwnValues | None:
    if result.own is None:
        return None
    result.own.append(Piece(number, False, OwnValues()))
    return result.own[-1].values


def _layer(
    iteration: int,
    number: int,
    start: int,
    group: Mapping[bytes, Snapshot],
    merged: Merged,
    roster: Roster,
) -> tuple[Layer, LayerBody]:
    team, processes = roster.teams[start] if roster.teams else None, roster.processes
    own = [each.header for each in group.values() if not each.header.guest]
    headers = own or [each.header for each in group.values()]
    times = [h.time + (p.clock_offset_s if (p := processes.get(h.process)) else 0) for h in headers]
    present = {header.worker for header in own}
    missing = team.missing(iteration, present, min(times)) if team else []
    expected = (team and not team.is_sparse and team.size) or len(present) + len(missing)
    about = {
        ":status": "complete" if len(present) >= expected else "partial",
        ":workers": str(len(present)),
        ":expected": str(expected),
        ":missing": render(missing),
        ":time": render(round(max(header.time for header in headers), 6)),
    }
    if merged.conflicts:
        about[":conflicts"] = render(sorted(merged.conflicts))
    body = LayerBody(about, _texts(merged))
    host = team.founder.name if team else ""
    layer = Layer(own[0].process if own else host, number, time=max(times), snapshots=len(group))
    layer.deltas, layer.keys_digest = merged.deltas, keys_digest(body)
    layer.scripts = scripts_of(group.values(), bool(team and team.size))
    return layer, body


def _supplement(
    result: Draft,
    at: int,
    late: Mapping[bytes, Snapshot],
    read_body: Callable[[Layer], LayerBody | None],
) -> None:
    layer, own_values = result.layers[at], OwnValues()
    body, merged = read_body(layer), merge(late.values(), own_values)
    texts = _texts(merged)
    there = {key + suffix for key, own in body.metrics.items() for suffix in own} if body else set()
    refused = {k for k, own in texts.items() if not body or any(k + s in there for s in own)}
    refused |= {key for key in texts if evaluation_of(key, texts) in refused}  # It is one whole.
    for entry_id, snapshot in late.items():
        result.late[entry_id] = (
            sorted(refused & merge([snapshot]).metrics.keys()) if refused else []
        )
    if body and (taken := {key: own for key, own in texts.items() if key not in refused}):
        composed = Composed(dict(body.about), body.metrics | taken, [])
        composed.add_conflicts(merged.conflicts)
        result.bodies[layer.number] = body = LayerBody(composed.about, composed.metrics)
        deltas = layer.deltas | {key: d for key, d in merged.deltas.items() if key in taken}
        revision = layer.revision + 1
        result.layers[at] = replace(
            layer, revision=revision, deltas=deltas, keys_digest=keys_digest(body)
        )
        if result.own is not None:
            added = {key: each for key, each in own_values.by_key().items() if key in taken}
            result.own.append(Piece(layer.number, True, OwnValues.of_texts(added)))


def _texts(merged: Merged) -> Texts:
    return {key: render_fields(fields) for key, fields in merged.metrics.items()}


def _replacers(snapshots: Collection[Snapshot], lineage: Lineage) -> Iterator[str]:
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
