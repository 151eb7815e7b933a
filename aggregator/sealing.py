"""The remainders that sealing leaves for laggards, and the dropping of those that have served."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from runfold.aggregator import changes as change
from runfold.aggregator.changes import Change
from runfold.aggregator.publish.drafts import Draft
from runfold.aggregator.publish.results import save_stack
from runfold.aggregator.publish.sealed import leave_remainder
from runfold.aggregator.run.laggards import Laggards
from runfold.aggregator.run.roster import Roster
from runfold.aggregator.run.windows import Windows
from runfold.aggregator.store.run_store import Store
from runfold.aggregator.store.snapshots import HeldSnapshots
from runfold.aggregator.tiers.results import TieredResults
from runfold.core.stored.records import UNNUMBERED, Kept, RunState, Stack


class Remainders:
    """Owns the knowledge of where there may be one that is kept only while it is awaited."""

    def __init__(
        self, store: Store, results: TieredResults, held: HeldSnapshots, state: RunState
    ) -> None:
        self.awaited_from = state.awaited_from
        self._store, self._results, self._held = store, results, held

    def note(self, each: Change) -> None:
        """Sees every change on its way into a commit."""
        if type(each) is change.SaveStack and each.shelved and _is_awaited(each.stack):
            iteration, known = each.stack.iteration, self.awaited_from
            self.awaited_from = iteration if known is None else min(known, iteration)

    def can_seal(self, iteration: int, laggards: Sequence[Laggards]) -> bool:
        """Not if it needs a remainder, has left Redis, and history is slow or away."""
        return not _is_wanted(iteration, laggards) or self._results.prepare([iteration])

    def leave(self, iteration: int, roster: Roster, laggards: Sequence[Laggards]) -> list[Change]:
        """For an iteration that is about to be sealed."""
        if not _is_wanted(iteration, laggards):
            return []
        [record] = self._store.window_records([iteration])
        layers = self._results.layers_at_hand(iteration)
        if not (record and layers):
            return []
        held, lineage = self._held.merged(iteration, record.merged), roster.lineage
        sealed = record.count_sealed(len(layers))
        frozen = {lineage.start_of(layer.author) for layer in layers[:sealed]}
        groups = lineage.by_start(held.snapshots, held.hosts, iteration, frozen)
        draft = Draft(iteration, layers, list(layers))
        for at, layer in enumerate(layers[sealed:], sealed):
            start = lineage.start_of(layer.author)
            # It has fewer if someone has trimmed the stream.
            if len(group := groups.get(start, {})) == layer.snapshots:
                leave_remainder(draft, at, list(group.values()), roster, laggards[start])
        return [save_stack(draft, draft.layers, {})] if draft.remainders else []

    def drop_passed(self, laggards: Sequence[Laggards], windows: Windows) -> Iterator[list[Change]]:
        """Each list must be committed before the next. It stops if history is slow or away."""
        results = self._results
        unmerged = min(windows.open.keys() - {UNNUMBERED}, default=math.inf)
        last = min([unmerged - 1, *(each.passed_through for each in laggards)])
        while self.awaited_from is not None and self.awaited_from <= last:
            if (page := results.stacks_at_hand_from(self.awaited_from, last)) is None:
                return
            # What comes back from history may be large, so it comes one at a time.
            awaited = list(filter(_is_awaited, page))
            for stack in (each for each in awaited if results.has_left(each.iteration)):
                if not results.prepare([stack.iteration]):
                    return
                self.awaited_from = stack.iteration + 1
                yield [_without_awaited(stack)]
            here = [each for each in awaited if not results.has_left(each.iteration)]
            through = page[-1].iteration if page else last
            self.awaited_from = None if through == math.inf else int(through) + 1
            yield list(map(_without_awaited, here))


def _is_awaited(stack: Stack) -> bool:
    return any(layer.remainder == Kept.WHILE_AWAITED for layer in stack.layers)


def _without_awaited(stack: Stack) -> Change:
    layers = [
        replace(each, remainder=Kept.NOT) if each.remainder == Kept.WHILE_AWAITED else each
        for each in stack.layers
    ]
    return save_stack(Draft(stack.iteration, stack.layers, layers), layers, {})


def _is_wanted(iteration: int, laggards: Sequence[Laggards]) -> bool:
    return any(each.may_add_to(iteration) for each in laggards)
