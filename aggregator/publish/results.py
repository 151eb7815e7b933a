"""Merged snapshots turned into result hashes, `latest` and notices."""

import logging
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

from runfold.aggregator.publish.latest import Latest, Texts
from runfold.aggregator.publish.lifetime import Lifetime
from runfold.aggregator.run.roster import Roster
from runfold.aggregator.run.windows import Window
from runfold.aggregator.store.commit import Commit
from runfold.aggregator.store.run_store import Store
from runfold.core.merge import Merged, merge
from runfold.core.result import ABOUT
from runfold.core.stored.records import RunState
from runfold.core.stored.text import parse, render
from runfold.core.wire.snapshot import Snapshot

log = logging.getLogger("runfold.aggregator")


class Results:
    def __init__(self, store: Store, state: RunState, roster: Roster) -> None:
        self.lifetime = Lifetime(store, state)
        self.latest = Latest(store)
        self._store = store
        self._state = state
        self._roster = roster
        self._published_at = 0.0
        self._last_missing: list[str] = []

    def publish(self, iteration: int, window: Window, now: float, commit: Commit) -> None:
        """Writes an iteration's result, or its next revision, from all its snapshots."""
        merged = merge(window.snapshots.values())
        self.lifetime.add_to(merged, iteration, now, commit)
        record, attempt = window.record, self._roster.attempt_of(iteration)
        expected = self._take_attendance(iteration, window, attempt)
        record.revision += 1
        record.written, record.merged = now, len(window.snapshots) + window.gone
        about = {
            ":iteration": str(iteration),
            ":status": "complete" if len(window.workers) >= expected else "partial",
            ":workers": str(len(window.workers)),
            ":expected": str(expected),
            ":missing": render(record.missing),
            ":revision": str(record.revision),
            ":attempt": str(attempt),
            ":time": render(round(window.time(), 6)),
        }
        if merged.conflicts:
            about[":conflicts"] = render(sorted(merged.conflicts))
        texts = _texts(merged)
        fields = about | _fields(texts)
        if record.revision:
            commit.replace_result(iteration, fields)
            self.latest.retract(iteration, self.latest.keys_from(iteration) - texts.keys())
        else:
            # Strictly rising, so that those of one step are sealed in order, too.
            self._published_at = max(now, self._published_at + 1e-6)
            commit.add_result(iteration, fields, self._published_at)
            self._state.published += 1
            self._state.highest = max(self._state.highest, iteration)
            self._log_missing(iteration, record.missing)
        if iteration < self._state.highest or not self.latest.replace(iteration, texts):
            self._patch_latest(iteration, texts, about)
        self._announce(iteration, about, commit)

    def supplement(
        self, iteration: int, late: Sequence[Snapshot], now: float, commit: Commit
    ) -> Set[str]:
        """Adds to a sealed iteration the keys that it lacks. Returns those that it refuses."""
        result = self._store.result(iteration)
        old = self.lifetime.stored(iteration)
        merged = merge(late)
        # A total that was only carried along still lacks this iteration's share.
        carried = old.totals.keys() - old.deltas.keys() - set(old.hidden)
        refused = {
            key
            for key, fields in merged.metrics.items()
            if not (key in carried and key in merged.deltas)
            and (not result or any(key + suffix in result for suffix in fields))
        }
        taken = {key: fields for key, fields in merged.metrics.items() if key not in refused}
        if not taken:
            return refused
        if deltas := {key: delta for key, delta in merged.deltas.items() if key in taken}:
            for key, total in self.lifetime.add_shares(iteration, deltas, now, commit).items():
                taken[key][""] = total
        about = {name: result[name] for name in ABOUT if name in result}
        about[":revision"] = str(int(about[":revision"]) + 1)
        if conflicts := merged.conflicts | set(parse(about.get(":conflicts", "[]"))):
            about[":conflicts"] = render(sorted(conflicts))
        texts = _texts(Merged(taken))
        commit.patch_result(iteration, about | _fields(texts))
        self._patch_latest(iteration, texts, about)
        self._announce(iteration, about, commit)
        return refused

    def correct_totals(self, count: int, commit: Commit) -> None:
        if changed := self.lifetime.correct(count, commit, self.latest):
            self._notify(commit, "totals", self._roster.attempt, changed[0], through=changed[-1])

    def archive(self, kept: int, later: Sequence[int], commit: Commit) -> None:
        """Ends the attempt before the current one. All its results must be committed."""
        state = self._state
        commit.archive(self._roster.attempt - 1, kept, later)
        state.published -= len(later)
        state.highest = next(self._store.iterations_down_from(kept), [-1])[0]
        state.head, state.floor = min(state.head, state.highest), min(state.floor, kept)
        self.lifetime.reload(kept)
        self.latest.rewind(kept)
        self._notify(commit, "attempt", self._roster.attempt, kept)

    def finish(self, commit: Commit) -> None:
        self.latest.write(commit)
        self.lifetime.committed()

    def _take_attendance(self, iteration: int, window: Window, attempt: int) -> int:
        """Sets who is missing, and returns how many workers are expected."""
        record, present = window.record, window.workers
        size = window.world_size() or self._state.attempts[attempt].world_size
        if size and len(present) >= size:
            record.missing = []
        elif window.is_published and not size:  # Whoever has joined since does not owe it.
            record.missing = [name for name in record.missing if name not in present]
        else:
            record.missing = self._roster.missing(iteration, present, size, record.last)
        return size or len(present) + len(record.missing)

    def _patch_latest(self, iteration: int, texts: Texts, about: Mapping[str, str]) -> None:
        self.latest.update(iteration, texts)
        if iteration == self._state.highest:
            self.latest.describe(about)

    def _announce(self, iteration: int, about: Mapping[str, str], commit: Commit) -> None:
        revision, status = int(about[":revision"]), about[":status"]
        commit.counts["revisions" if revision else f"results_{status}"] += 1
        attempt = int(about[":attempt"])
        self._notify(commit, "result", attempt, iteration, revision=revision, status=status)

    def _notify(self, commit: Commit, kind: str, attempt: int, iteration: int, **more: Any) -> None:
        self._state.notices += 1
        commit.notify(self._state.notices, kind, attempt, iteration, **more)

    def _log_missing(self, iteration: int, missing: list[str]) -> None:
        if missing and missing != self._last_missing:
            run, names = self._store.keys.run, _some(missing)
            log.warning("run %r: iteration %d is partial, without %s", run, iteration, names)
        self._last_missing = missing


def _texts(merged: Merged) -> Texts:
    return {
        key: {suffix: render(value) for suffix, value in fields.items()}
        for key, fields in merged.metrics.items()
    }


def _fields(texts: Texts) -> dict[str, str]:
    return {key + suffix: text for key in sorted(texts) for suffix, text in texts[key].items()}


def _some(names: Iterable[str]) -> str:
    listed = list(names)
    return ", ".join(listed[:10]) + (f" and {len(listed) - 10} more" if len(listed) > 10 else "")
