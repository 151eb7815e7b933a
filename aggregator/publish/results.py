"""Layers turned into result hashes, lifetime totals, `latest` and notices."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from runfold.aggregator import changes as change
from runfold.aggregator.changes import Change
from runfold.aggregator.publish.bests import Bests
from runfold.aggregator.publish.drafts import Draft
from runfold.aggregator.publish.latest import Latest
from runfold.aggregator.publish.lifetime import Lifetime
from runfold.aggregator.store.results import ResultStore
from runfold.core.layers import Composed, Lineage, compose, deltas_of
from runfold.core.stored.records import Layer, LayerBody, PackedRemainder, Place, RunState, Stack
from runfold.core.stored.troubles import TROUBLES_FIELD, Troubles

NOTICE_VERSION = 1


class Written(NamedTuple):
    """What has become of a draft."""

    changes: list[Change]
    layers: list[Layer]
    result: Composed | None = None  # If the run as it stands has changed, and has one there.

    @property
    def overwriters(self) -> list[str]:
        return self.result.overwriters if self.result else []


class Results:
    """Owns the public results, which are always those of the last attempt."""

    def __init__(
        self, store: ResultStore, state: RunState, troubles: bytes | None, extremes: bytes | None
    ) -> None:
        self.highest = state.highest
        self.published = state.published
        self.notices = state.notices
        self.lifetime = Lifetime(store, state)
        self.bests = Bests(extremes, state.highest)
        self._latest = Latest(store)
        self._store = store
        self._troubles = Troubles.unpack(troubles) if troubles else Troubles(state.highest + 1)
        self._has_troubles_stored, self._has_new_troubles = bool(troubles), False

    def changes(self) -> list[Change]:
        """What is gathered, to be written once for each commit."""
        self.lifetime.committed()
        changes = self._latest.changes() + self.bests.changes()
        if self._has_new_troubles:
            self._has_troubles_stored, self._has_new_troubles = True, False
            changes.append(change.SetMeta({TROUBLES_FIELD: self._troubles.pack()}))
        return changes

    def mend(self) -> bool:
        """After a commit: whether `latest` has had to look back, and so needs another."""
        return self._latest.mend()

    def publish(self, draft: Draft, lineage: Lineage, now: float) -> Written:
        """Stores an iteration's new layers and, if the run shows them, its next result."""
        iteration, attempt = draft.iteration, lineage.tree.current
        shown = lineage.shown(draft.layers, iteration, attempt)
        before = lineage.shown(draft.stored, iteration, attempt)
        if shown == before and draft.bodies.keys().isdisjoint(each.number for each in shown):
            bodies = draft.bodies
            layers = [
                replace(e, place=Place.SHELF) if e.number in bodies else e for e in draft.layers
            ]
            return Written([save_stack(draft, layers, bodies)], layers)
        was_published = any(each.place != Place.NOWHERE for each in before)
        stored = self._store.bodies(bodies_needed(draft, lineage))
        written = self._write(draft, lineage, stored, was_published, now)
        if written.result:
            about = written.result.about
            status, revision = about[":status"], int(about[":revision"])
            written.changes.append(
                change.Count("revisions" if was_published else f"results_{status}")
            )
            more = {"revision": revision, "status": status}
            written.changes.append(self.notice("result", int(about[":attempt"]), iteration, **more))
        return written

    def rewind(self, kept: int) -> list[Change]:
        """Forgets all that follows from results past `kept`, which `rewrite` then goes through."""
        self.highest = next(self._store.iterations_down_from(kept), [-1])[0]
        self._latest.rewind(kept)
        self.bests.rewind(kept)
        return self.lifetime.rewind(kept)

    def rewrite(self, drafts: Sequence[Draft], lineage: Lineage, now: float) -> list[Written]:
        """Writes the next iterations after a `rewind` as the last attempt shows them."""
        needed = [each for draft in drafts for each in bodies_needed(draft, lineage)]
        stored = self._store.bodies(needed)
        there = set(self._store.iterations_between(drafts[0].iteration, drafts[-1].iteration))
        return [self._write(d, lineage, stored, d.iteration in there, now) for d in drafts]

    def remove(self, stack: Stack, shown: Sequence[Layer]) -> list[Change]:
        """Removes a result and the layers behind it, all but their shares of lifetime totals."""
        layers = [
            Layer(each.author, each.number, Place.NOWHERE, deltas=each.deltas) if gone else each
            for each in stack.layers
            if not (gone := each in shown) or each.deltas
        ]
        self.published -= 1
        self.bests.note(stack.iteration, {})
        draft = Draft(stack.iteration, stack.layers, layers)
        changes = [save_stack(draft, layers, {}), change.RemoveResult(stack.iteration)]
        if not deltas_of(shown):  # Its totals are then those of the iteration before.
            changes.append(change.DropTotals(stack.iteration, stack.iteration))
        return changes

    def correct_totals(self, count: int, attempt: int) -> list[Change]:
        changes: list[Change] = []
        corrected = []
        for iteration, own, values, replaced in self.lifetime.correct(count, self.highest):
            changes += own
            corrected.append(iteration)
            self._latest.update(iteration, {key: texts for key, texts in replaced.items() if texts})
            self._latest.retract(iteration, [key for key, texts in replaced.items() if not texts])
            for key, text in values.items():
                self._latest.correct(iteration, key, text)
            gone = [key for key, texts in replaced.items() if not texts]
            come = {key: texts[""] for key, texts in replaced.items() if texts}
            self.bests.patch(iteration, values | come, gone)
        if corrected:
            changes.append(self.notice("totals", attempt, corrected[0], through=corrected[-1]))
        return changes

    def notice(self, kind: str, attempt: int, iteration: int, **more: Any) -> Change:
        self.notices += 1
        return notice(self.notices, kind, attempt, iteration, **more)

    def _write(
        self,
        draft: Draft,
        lineage: Lineage,
        stored: Mapping[tuple[int, int], LayerBody | None],
        was_published: bool,
        now: float,
    ) -> Written:
        iteration = draft.iteration
        shown = lineage.shown(draft.layers, iteration, lineage.tree.current)
        bodies = {
            each.number: draft.bodies.get(each.number) or stored.get((iteration, each.number))
            for each in draft.layers
        }
        standing = [(each, body) for each in shown if (body := bodies[each.number])]
        alone = standing[0][0] if len(standing) == 1 else None
        layers = [_placed(each, bodies[each.number], each is alone) for each in draft.layers]
        shelved = {
            new.number: body
            for old, new in zip(draft.layers, layers, strict=True)
            if new.place == Place.SHELF
            and (body := bodies[new.number])
            and (old.place != Place.SHELF or new.number in draft.bodies)
        }
        changes = [save_stack(draft, layers, shelved)] if layers != draft.stored or shelved else []
        result = compose(iteration, standing, lineage) if standing else None
        if shown:
            changes += self.lifetime.add(iteration, deltas_of(shown), result, self.highest, now)
        self.published += bool(result) - was_published
        if result:
            changes.append(change.SaveResult(iteration, result.fields(), not was_published))
            self._show_in_latest(iteration, result)
            self.bests.note(iteration, result.metrics)
            is_news = self._troubles.note(iteration, result.metrics)
            self._has_new_troubles |= is_news or not self._has_troubles_stored
        elif was_published:
            changes.append(change.RemoveResult(iteration))
            self.bests.note(iteration, {})
        return Written(changes, layers, result)

    def _show_in_latest(self, iteration: int, result: Composed) -> None:
        latest, metrics = self._latest, result.metrics
        if iteration <= self.highest:
            latest.retract(iteration, latest.keys_from(iteration) - metrics.keys())
        self.highest = max(self.highest, iteration)
        if iteration < self.highest or not latest.replace(iteration, metrics):
            latest.update(iteration, metrics)
            if iteration == self.highest:
                latest.describe(result.about)


def notice(number: int, kind: str, attempt: int, iteration: int, **more: Any) -> Change:
    about = {"attempt": attempt, "iteration": iteration, "revision": None, "status": None}
    return change.Notice({"v": NOTICE_VERSION, "kind": kind, **about, **more, "n": number})


def bodies_needed(draft: Draft, lineage: Lineage) -> list[tuple[int, Layer]]:
    """Those that the result is made of, and the one that its hash may have to give up."""
    shown = lineage.shown(draft.layers, draft.iteration, lineage.tree.current)
    return [
        (draft.iteration, each)
        for each in draft.layers
        if each.number not in draft.bodies
        and (each.place == Place.RESULT or (each.place == Place.SHELF and each in shown))
    ]


def _placed(layer: Layer, body: LayerBody | None, is_alone: bool) -> Layer:
    if body:
        place = Place.RESULT if is_alone else Place.SHELF
    else:  # It was not needed, or someone has deleted the hash that held it.
        place = Place.SHELF if layer.place == Place.SHELF else Place.NOWHERE
    return layer if place == layer.place else replace(layer, place=place)


def save_stack(draft: Draft, layers: list[Layer], bodies: Mapping[int, LayerBody]) -> Change:
    staying = {number for each in layers for number in each.shelved()}
    leaving = [n for each in draft.stored for n in each.shelved() if n not in staying]
    remainders = {~number: PackedRemainder(data) for number, data in draft.remainders.items()}
    shelved = {**dict.fromkeys(leaving), **bodies, **remainders}
    return change.SaveStack(Stack(draft.iteration, layers), not draft.stored, shelved)
