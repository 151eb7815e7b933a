"""Lifetime totals: each iteration's is the one before it plus its own share.

Late data makes every later total stale. Correcting them at once would cost a lagging worker the
square of its lag, so they are corrected in passes, whose work is paid for by arriving snapshots
until the late data stops.
"""

from collections.abc import Iterator
from typing import NamedTuple

from runfold.aggregator.changes import Change, DropTotals, PatchResult, SaveTotals
from runfold.aggregator.store.results import ResultStore
from runfold.core.layers import NONFINITE, Composed, advance
from runfold.core.limits import MAX_WHOLE
from runfold.core.stored.records import RunState, Texts, Totals
from runfold.core.stored.text import render

_QUIET_S = 1.0
_CREDIT_PER_SNAPSHOT = 2
_SMALLEST_BATCH = 100
LARGEST_BATCH = 1_000


class Correction(NamedTuple):
    """What correcting its totals does to one result."""

    iteration: int
    changes: list[Change]
    values: dict[str, str]  # Keys whose own value changes.
    replaced: Texts  # Keys that have come or gone, with the fields that they now have.


class Lifetime:
    """Owns the totals. Calls take `highest`, the highest iteration that has a result."""

    def __init__(self, store: ResultStore, state: RunState) -> None:
        self.stale_from = state.stale_from
        self.correcting_from = state.correcting_from
        self._store = store
        self._credit = 0
        self._late_at = 0.0
        self._uncommitted: Totals | None = None  # The highest that the open commit holds.
        self._load(MAX_WHOLE)

    def _load(self, last: int) -> None:
        # Totals outlast the results that keep_iterations removes, so may lie above all that's left.
        stored = self._store.totals_down_from(last, 1)
        self._in_use = bool(stored)
        self._at_highest = stored[0].totals if stored else {}

    def rewind(self, kept: int) -> list[Change]:
        """Goes back to the totals at `kept`, which must be committed."""
        self._load(kept)
        return [DropTotals(kept + 1)]

    def committed(self) -> None:
        self._uncommitted = None

    @property
    def first_stale(self) -> int | None:
        starts = (self.stale_from, self.correcting_from)
        return min((start for start in starts if start is not None), default=None)

    @property
    def next_to_correct(self) -> int | None:
        return self.stale_from if self.correcting_from is None else self.correcting_from

    def add(
        self,
        iteration: int,
        deltas: dict[str, float],
        result: Composed | None,
        highest: int,
        now: float,
    ) -> list[Change]:
        """Turns an iteration's shares into totals. Within a commit, iterations must ascend."""
        before, old = self._look_up(iteration, highest)
        totals = advance(before, deltas)
        if not totals and not old:
            return []
        if iteration < highest and deltas != (old.deltas if old else {}):
            self._note_stale(iteration + 1, now)
        hidden = result.add_totals(totals) if result else []
        return [self._save(Totals(iteration, deltas, totals, hidden), old is None, highest)]

    def allowance(self, snapshots: int, now: float) -> int:
        """How many iterations to correct now, after a step that took so many snapshots."""
        if self.first_stale is None:
            self._credit = 0
            return 0
        if now >= self._late_at + _QUIET_S:
            return LARGEST_BATCH
        self._credit += _CREDIT_PER_SNAPSHOT * snapshots
        allowed = min(self._credit, LARGEST_BATCH) if self._credit >= _SMALLEST_BATCH else 0
        self._credit -= allowed
        return allowed

    def correct(self, count: int, highest: int) -> Iterator[Correction]:
        """Goes on with the pass, which sees only what is committed."""
        if self.correcting_from is None:
            self.correcting_from, self.stale_from = self.stale_from, None
        assert self.correcting_from is not None
        iterations = self._store.iterations_from(self.correcting_from, count)
        more = len(iterations) == count and iterations[-1] < highest
        self.correcting_from = iterations[-1] + 1 if more else None
        if not iterations:
            return
        earlier = self._store.totals_down_from(iterations[0] - 1, 1)
        totals = earlier[0].totals if earlier else {}
        stored = self._store.totals_between(iterations[0], iterations[-1])
        for iteration in iterations:
            old = stored.get(iteration) or Totals(iteration, {}, {}, [])
            totals = advance(totals, old.deltas)
            if totals != old.totals:
                yield self._correction(old, totals, highest)

    def _correction(self, old: Totals, totals: dict[str, float], highest: int) -> Correction:
        iteration, hidden = old.iteration, set(old.hidden)
        # A late worker can bring a new total, or win a conflict and so take one away.
        come_or_gone = (totals.keys() ^ old.totals.keys()) - hidden
        result = self._store.result(iteration) if come_or_gone else {}
        replaced: Texts = {}
        removed: list[str] = []
        for key in come_or_gone:
            texts = {s: result[key + s] for s in NONFINITE if key + s in result}
            if key not in totals:
                removed += key, f"{key}:delta"
                replaced[key] = texts and {"": "nan", **texts}
            elif key in result and not (texts and result[key] == "nan"):
                hidden.add(key)  # Only a key with nothing finite gives way to the total.
            else:
                replaced[key] = {"": render(totals[key]), ":delta": "0", **texts}
        values = {key: render(totals[key]) for key in totals.keys() - come_or_gone - hidden}
        fields = values | {k + s: text for k, own in replaced.items() for s, text in own.items()}
        new = Totals(iteration, old.deltas, totals, sorted(hidden & totals.keys()))
        changes = [PatchResult(iteration, fields, removed), self._save(new, False, highest)]
        return Correction(iteration, changes, values, replaced)

    def _look_up(self, iteration: int, highest: int) -> tuple[dict[str, float], Totals | None]:
        """The totals before an iteration, and its own record."""
        if iteration > highest:
            return self._at_highest, None
        if not self._in_use:
            return {}, None
        stored = self._store.totals_down_from(iteration, 2)
        own = stored.pop(0) if stored and stored[0].iteration == iteration else None
        earlier = [self._uncommitted, *stored] if self._uncommitted else stored
        return max(earlier, key=lambda each: each.iteration).totals if earlier else {}, own

    def _save(self, totals: Totals, is_new: bool, highest: int) -> Change:
        self._in_use, self._uncommitted = True, totals
        if totals.iteration >= highest:
            self._at_highest = totals.totals
        return SaveTotals(totals, is_new)

    def _note_stale(self, first: int, now: float) -> None:
        self._late_at = now
        # A pass is never sent back, or it might never reach the newest iterations.
        if self.correcting_from is None or first < self.correcting_from:
            self.stale_from = first if self.stale_from is None else min(self.stale_from, first)
