"""Lifetime totals: each iteration's is the one before it plus its own share.

Late data makes every later total stale. Correcting them at once would cost a lagging worker the
square of its lag, so they are corrected in passes, whose work is paid for by arriving snapshots
until the late data stops.
"""

from runfold.aggregator.publish.latest import Latest
from runfold.aggregator.store.commit import Commit
from runfold.aggregator.store.run_store import Store
from runfold.core.limits import MAX_WHOLE
from runfold.core.merge import Merged, drop_shadowed
from runfold.core.stored.records import RunState, Totals
from runfold.core.stored.text import render

_QUIET_S = 1.0
_CREDIT_PER_SNAPSHOT = 2
_SMALLEST_BATCH = 100
LARGEST_BATCH = 1_000
_NONFINITE = (":nan", ":inf", ":nonfinite_workers")


def _advance(before: dict[str, float], deltas: dict[str, float]) -> dict[str, float]:
    return before | {key: before.get(key, 0.0) + delta for key, delta in deltas.items()}


class Lifetime:
    def __init__(self, store: Store, state: RunState) -> None:
        self._store = store
        self._state = state
        self._credit = 0
        self._late_at = 0.0
        self._uncommitted: Totals | None = None  # The highest that the open commit holds.
        self.reload()

    def reload(self, last: int = MAX_WHOLE) -> None:
        # Totals outlast the results that keep_iterations removes, so may lie above all that's left.
        stored = self._store.totals_down_from(last, 1)
        self._in_use = bool(stored)
        self._at_highest = stored[0].totals if stored else {}

    def committed(self) -> None:
        self._uncommitted = None

    @property
    def first_stale(self) -> int | None:
        starts = (self._state.stale_from, self._state.correcting_from)
        return min((start for start in starts if start is not None), default=None)

    def stored(self, iteration: int) -> Totals:
        return self._look_up(iteration)[1] or Totals(iteration, {}, {}, [])

    def add_to(self, merged: Merged, iteration: int, now: float, commit: Commit) -> None:
        """Turns an iteration's shares into totals. Within a commit, iterations must ascend."""
        before, old = self._look_up(iteration)
        totals = _advance(before, merged.deltas)
        if not totals and not old:
            return
        own = merged.metrics.keys() - merged.deltas.keys() - merged.valueless
        for key in totals.keys() - own:
            fields = merged.metrics.setdefault(key, {})
            fields[""] = totals[key]
            fields.setdefault(":delta", 0)
        drop_shadowed(merged)
        hidden = sorted(key for key in totals if key in own or key not in merged.metrics)
        self._save(Totals(iteration, merged.deltas, totals, hidden), old is not None, commit)
        if iteration < self._state.highest and merged.deltas != (old.deltas if old else {}):
            self._note_stale(iteration + 1, now)

    def add_shares(
        self, iteration: int, deltas: dict[str, float], now: float, commit: Commit
    ) -> dict[str, float]:
        """Adds more keys' shares to a published iteration. Returns their totals."""
        before, old = self._look_up(iteration)
        added = {key: before.get(key, 0.0) + delta for key, delta in deltas.items()}
        own = old or Totals(iteration, {}, {}, [])
        totals = Totals(iteration, own.deltas | deltas, own.totals | added, own.hidden)
        self._save(totals, old is not None, commit)
        if iteration < self._state.highest:
            self._note_stale(iteration + 1, now)
        return added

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

    def correct(self, count: int, commit: Commit, latest: Latest) -> list[int]:
        """Goes on with the pass, which sees only what is committed. Returns what it changed."""
        state = self._state
        if state.correcting_from is None:
            state.correcting_from, state.stale_from = state.stale_from, None
        assert state.correcting_from is not None
        iterations = self._store.iterations_from(state.correcting_from, count)
        more = len(iterations) == count and iterations[-1] < state.highest
        state.correcting_from = iterations[-1] + 1 if more else None
        if not iterations:
            return []
        earlier = self._store.totals_down_from(iterations[0] - 1, 1)
        totals = earlier[0].totals if earlier else {}
        stored = self._store.totals_between(iterations[0], iterations[-1])
        changed = []
        for iteration in iterations:
            old = stored.get(iteration) or Totals(iteration, {}, {}, [])
            totals = _advance(totals, old.deltas)
            if totals != old.totals:
                self._rewrite(old, totals, commit, latest)
                changed.append(iteration)
        return changed

    def _rewrite(
        self, old: Totals, totals: dict[str, float], commit: Commit, latest: Latest
    ) -> None:
        iteration, hidden = old.iteration, set(old.hidden)
        fields = {}
        # A late worker can bring a new total, or win a conflict and so take one away.
        come_or_gone = (totals.keys() ^ old.totals.keys()) - hidden
        result = self._store.result(iteration) if come_or_gone else {}
        for key in come_or_gone:
            texts = {s: result[key + s] for s in _NONFINITE if key + s in result}
            if key not in totals:
                commit.remove_from_result(iteration, [key, f"{key}:delta"])
                texts = texts and {"": "nan", **texts}
            elif key in result and not (texts and result[key] == "nan"):
                hidden.add(key)  # Only a key with nothing finite gives way to the total.
                continue
            else:
                texts = {"": render(totals[key]), ":delta": "0", **texts}
            fields.update({key + suffix: text for suffix, text in texts.items()})
            if texts:
                latest.update(iteration, {key: texts})
            else:
                latest.retract(iteration, [key])
        for key in totals.keys() - come_or_gone - hidden:
            fields[key] = render(totals[key])
            latest.correct(iteration, key, fields[key])
        commit.patch_result(iteration, fields)
        self._save(
            Totals(iteration, old.deltas, totals, sorted(hidden & totals.keys())), True, commit
        )

    def _look_up(self, iteration: int) -> tuple[dict[str, float], Totals | None]:
        """The totals before an iteration, and its own record."""
        if iteration > self._state.highest:
            return self._at_highest, None
        if not self._in_use:
            return {}, None
        stored = self._store.totals_down_from(iteration, 2)
        own = stored.pop(0) if stored and stored[0].iteration == iteration else None
        earlier = [self._uncommitted, *stored] if self._uncommitted else stored
        return max(earlier, key=lambda each: each.iteration).totals if earlier else {}, own

    def _save(self, totals: Totals, replacing: bool, commit: Commit) -> None:
        commit.save_totals(totals, replacing)
        self._in_use, self._uncommitted = True, totals
        if totals.iteration >= self._state.highest:
            self._at_highest = totals.totals

    def _note_stale(self, first: int, now: float) -> None:
        state = self._state
        self._late_at = now
        # A pass is never sent back, or it might never reach the newest iterations.
        if state.correcting_from is None or first < state.correcting_from:
            state.stale_from = first if state.stale_from is None else min(state.stale_from, first)
