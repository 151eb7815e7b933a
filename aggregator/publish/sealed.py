"""Late snapshots added to a layer whose own have left the stream. Pure."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from runfold.aggregator.publish.drafts import (
    Draft,
    attendance,
    body_of,
    replacers_among,
    server_times,
    texts_of,
)
from runfold.aggregator.run.laggards import Laggards
from runfold.aggregator.run.repeats import scripts_of
from runfold.aggregator.run.roster import Roster
from runfold.core.fields import evaluation_of
from runfold.core.key_samples import union_of
from runfold.core.layers import Composed, keys_digest
from runfold.core.merge import merge, merge_onto
from runfold.core.own_values import OwnValues, Piece
from runfold.core.remainder import Remainder
from runfold.core.stored.records import Kept, LayerBody
from runfold.core.stored.text import parse
from runfold.core.wire.snapshot import Snapshot


def leave_remainder(
    result: Draft, at: int, snapshots: Sequence[Snapshot], roster: Roster, laggards: Laggards
) -> None:
    """Gives a layer one, made of all its snapshots, if a worker may yet add to it."""
    remainder = Remainder()
    _note_workers(remainder, snapshots, roster)
    _keep(result, at, remainder, roster.lineage.on_server_clock(snapshots), laggards)


def absorb(
    result: Draft,
    at: int,
    late: Mapping[bytes, Snapshot],
    body: LayerBody,
    remainder: Remainder,
    roster: Roster,
    now: float,
) -> None:
    """Only a sender whose earlier values can no longer be told apart has keys refused."""
    layer, lineage, there, taken = result.layers[at], roster.lineage, remainder.keys(), []
    for entry_id, snapshot in late.items():
        is_known = snapshot.header.worker in remainder.gathered_from
        result.late[entry_id] = sorted(snapshot.keys() & there) if is_known else []
        if not is_known or snapshot.keys() - there:
            taken.append(snapshot.without(there) if is_known else snapshot)
    if not taken:
        return
    start, whole = lineage.start_of(layer.author), [*remainder.whole, *taken]
    result.replacers += replacers_among(whole, lineage)
    team, whole = roster.team(start), lineage.on_server_clock(whole)
    has_size = bool(team and team.size)
    own = [each.header for each in taken if not each.header.guest]
    earlier = [parse(body.about[":time"])] if remainder.workers or not own else []
    _note_workers(remainder, taken, roster)
    about = attendance(result.iteration, team, remainder.workers, remainder.first_flushed)
    merged = merge_onto(remainder.gathered, whole)
    body = body_of(about, max([*earlier, *(header.time for header in own)]), merged)
    scripts = {*layer.scripts, *scripts_of(taken, has_size)}
    result.bodies[layer.number] = body
    result.layers[at] = replace(
        layer,
        revision=layer.revision + 1,
        time=max([layer.time, *server_times(own, roster)]),
        deltas=merged.deltas,
        scripts=[union_of(scripts)] if has_size and scripts else sorted(scripts),
        keys_digest=keys_digest(body),
    )
    if result.own is not None:
        senders, own_values = {each.header.worker for each in taken}, OwnValues()
        merge((each for each in whole if each.header.worker in senders), own_values)
        result.own.append(Piece(layer.number, True, own_values))
    _keep(result, at, remainder, whole, roster.laggards(start, now))


def supplement(
    result: Draft,
    at: int,
    late: Mapping[bytes, Snapshot],
    body: LayerBody | None,
) -> None:
    """With no remainder, a layer takes only the keys that it lacks."""
    layer, own_values = result.layers[at], OwnValues()
    merged = merge(late.values(), own_values)
    texts = texts_of(merged)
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


def _note_workers(remainder: Remainder, snapshots: Iterable[Snapshot], roster: Roster) -> None:
    own = [each.header for each in snapshots if not each.header.guest]
    remainder.workers |= {header.worker for header in own}
    remainder.first_flushed = min([remainder.first_flushed, *server_times(own, roster)])


def _keep(
    result: Draft, at: int, remainder: Remainder, whole: Sequence[Snapshot], laggards: Laggards
) -> None:
    layer, iteration, kept = result.layers[at], result.iteration, Kept.NOT
    if laggards.may_add_to(iteration):
        remainder.condense(whole, lambda worker: laggards.may_flush_again(worker, iteration))
        packed = remainder.pack()
        if kept := laggards.keeping(iteration, len(packed), len(remainder.keys())):
            result.remainders[layer.number] = packed
    result.layers[at] = replace(layer, remainder=kept)
