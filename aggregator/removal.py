"""The removal of the oldest results, past `keep_iterations`."""

import math
from collections.abc import Iterator

from runfold.aggregator.changes import Change
from runfold.aggregator.publish.results import Results
from runfold.aggregator.run.roster import Roster
from runfold.aggregator.run.windows import Windows
from runfold.aggregator.store.run_store import Store
from runfold.aggregator.tiers.results import TieredResults
from runfold.core.stored.records import UNNUMBERED, Stack

_PAGE = 200


class Removal:
    """Knows how far it has come, which saves looking through what history has yet to drop."""

    def __init__(self, store: Store, stored: TieredResults, keep_iterations: int | None) -> None:
        self._store, self._stored, self._kept = store, stored, keep_iterations or math.inf
        self._through = -1

    def rewind(self) -> None:
        """A rewrite may bring earlier results back."""
        self._through = -1

    def pages(self, results: Results, roster: Roster, windows: Windows) -> Iterator[list[Change]]:
        """It stops at an iteration that is about to change. Commit each before the next."""
        while (excess := results.published - self._kept) > 0:
            busy = [*windows.open.keys() - {UNNUMBERED}, results.lifetime.first_stale]
            before = min((n for n in busy if n is not None), default=math.inf)
            page = self._stored.prepare_page(self._through + 1, int(min(excess, _PAGE)))
            if not (oldest := [iteration for iteration in page or () if iteration < before]):
                return
            changes = windows.seal(self._store.unsealed_among(oldest))
            between = self._store.results.stacks_between(oldest[0], oldest[-1])
            stacks = {stack.iteration: stack for stack in between}
            for iteration in oldest:
                stack = stacks.get(iteration) or Stack(iteration, [])
                shown = roster.lineage.shown(stack.layers, iteration, roster.attempt)
                roster.note_removal([layer.author for layer in shown], iteration)
                changes += results.remove(stack, shown)
            self._through = oldest[-1]
            yield changes
