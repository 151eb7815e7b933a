"""A window's snapshots merged into layers, one for each start. Pure."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from runfold.aggregator.publish.drafts import (
    Draft,
    attendance,
    body_of,
    replacers_among,
    server_times,
)
from runfold.aggregator.publish.sealed import absorb, supplement
from runfold.aggregator.run.repeats import scripts_of
from runfold.aggregator.run.roster import Roster
from runfold.aggregator.run.windows import Held
from runfold.core.layers import keys_digest
from runfold.core.merge import Merged, merge
from runfold.core.own_values import OwnValues, Piece
from runfold.core.remainder import Remainder
from runfold.core.stored.records import Layer, LayerBody
from runfold.core.wire.snapshot import Snapshot


class Sealed(Protocol):
    """Reads what is stored of sealed layers. What has been removed is None."""

    def bodies(
        self, layers: Sequence[tuple[int, Layer]]
    ) -> dict[tuple[int, int], LayerBody | None]: ...

    def remainder(self, iteration: int, layer: Layer) -> bytes | None: ...


def draft(
    iteration: int,
    stored: Sequence[Layer],
    sealed: int,
    held: Held,
    fresh: Mapping[bytes, Snapshot],
    roster: Roster,
    store: Sealed,
    keeps_own: bool,
    now: float,
    may_drop: bool,
) -> Draft:
    """Merges `held`, which is either all of an iteration's snapshots or just the `fresh` ones.

    The first `sealed` layers have no snapshots left. They take the fresh ones of their starts and,
    if the caller `may_drop` them, those that an earlier verdict had put in another start's layer.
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
            late = {each: group.pop(each) for each in list(group) if each in fresh}
            if late or may_drop:
                layer = result.layers[at := frozen[start]]
                [body] = store.bodies([(iteration, layer)]).values()
                if body and (packed := store.remainder(iteration, layer)):
                    remainder = Remainder.unpack(packed)
                    late |= _take_lacked(group, remainder)
                    absorb(result, at, late, body, remainder, roster, now)
                elif late:
                    supplement(result, at, late, body)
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
        result.replacers += replacers_among(group.values(), lineage)
    return result


def _take_lacked(group: dict[bytes, Snapshot], remainder: Remainder) -> dict[bytes, Snapshot]:
    """The others would be refused. They stay in a layer of their own, for the next verdict."""
    known = remainder.gathered_from
    return {key: group.pop(key) for key in list(group) if group[key].header.worker not in known}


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
    team = roster.team(start)
    own = [each.header for each in group.values() if not each.header.guest]
    headers = own or [each.header for each in group.values()]
    times = server_times(headers, roster)
    about = attendance(iteration, team, {header.worker for header in own}, min(times))
    body = body_of(about, max(header.time for header in headers), merged)
    host = team.founder.name if team else ""
    layer = Layer(own[0].process if own else host, number, time=max(times), snapshots=len(group))
    layer.deltas, layer.keys_digest = merged.deltas, keys_digest(body)
    layer.scripts = scripts_of(group.values(), bool(team and team.size))
    return layer, body
