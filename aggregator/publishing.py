"""One iteration at a time, from its snapshots to the changes that publish it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from runfold.aggregator import changes as change
from runfold.aggregator.changes import Change
from runfold.aggregator.commentary import Commentary
from runfold.aggregator.publish.drafts import Draft
from runfold.aggregator.publish.layering import draft
from runfold.aggregator.publish.results import Results
from runfold.aggregator.run.repeats import repeats_in
from runfold.aggregator.run.retention import Retention
from runfold.aggregator.run.roster import Revision, Roster
from runfold.aggregator.run.windows import Held, Windows
from runfold.aggregator.store.run_store import Store
from runfold.aggregator.store.snapshots import HeldSnapshots
from runfold.core.stored.records import Layer, Stack
from runfold.core.wire.snapshot import Snapshot


@dataclass(frozen=True)
class Publisher:
    """Has no state of its own. It takes each part's word in turn."""

    store: Store
    held: HeldSnapshots
    roster: Roster
    windows: Windows
    results: Results
    retention: Retention
    commentary: Commentary
    keeps_own: bool  # Whether there is a history, for the workers' own values.

    def publish(self, iteration: int, now: float) -> list[Change]:
        """Merges an open window, and closes it."""
        roster, window = self.roster, self.windows.open[iteration]
        sealed, held = window.record.sealed, Held(window.hosts, window.fresh)
        changes: list[Change] = []
        dropped: list[bytes] = []
        if not window.stands_alone(roster.lineage):
            earlier = self.held.merged(iteration, window.record.merged)
            if len(earlier.snapshots) == len(earlier.hosts):
                held = Held(earlier.hosts | held.hosts, earlier.snapshots | held.snapshots)
            else:  # Someone has trimmed the stream. A result from what is left would be wrong.
                sealed, dropped = len(window.layers), list(earlier.hosts)
        if window.fresh:
            new = self._draft(iteration, window.layers, sealed, held, window.fresh, now)
            written = self.results.publish(new, roster.lineage, now)
            changes += *_own_values(new), *written.changes
            changes += new.refusals(window.fresh, self.store.payloads)
            roster.note_overwrites([*new.replacers, *written.overwriters], iteration)
            if new.has_new_start:
                changes.append(change.StartSealTimer(iteration, self.retention.stamp(now)))
            if written.result:
                self.commentary.published(written.result.about)
            dropped += new.late
        return changes + self.windows.close(iteration, sealed, held, dropped, now)

    def rewrite(
        self, stacks: Sequence[Stack], regroups: bool, now: float
    ) -> tuple[list[Change], list[Revision | None]]:
        """Writes a page anew, for a new verdict. That may show a need for further revisions."""
        roster, windows = self.roster, self.windows
        drafts = [Draft(stack.iteration, stack.layers, stack.layers) for stack in stacks]
        records = self.store.window_records([each.iteration for each in stacks] * regroups)
        changes: list[Change] = []
        for at, record in enumerate(records):
            iteration, layers = stacks[at].iteration, stacks[at].layers
            if record and record.merged:
                held = self.held.merged(iteration, record.merged)
                if len(held.snapshots) == record.merged:
                    drafts[at] = self._draft(iteration, layers, record.sealed, held, {}, now)
                    if dropped := list(drafts[at].late):
                        changes += windows.drop_merged(iteration, held, dropped, now)
        changes += (own for each in drafts for own in _own_values(each))
        found = []
        rewritten = self.results.rewrite(drafts, roster.lineage, now)
        for each, written in zip(drafts, rewritten, strict=True):
            changes += written.changes
            windows.restack(each.iteration, written.layers)
            roster.note_overwrites([*each.replacers, *written.overwriters], each.iteration)
            if regroups:
                found.append(self.note_repeats(each.iteration, written.layers))
        return changes, found

    def note_repeats(self, iteration: int, layers: Sequence[Layer]) -> Revision | None:
        """Tells the roster where a start repeats another's keys, in layers or fresh snapshots."""
        window = self.windows.open.get(iteration)
        found = repeats_in(iteration, layers, window.fresh.values() if window else (), self.roster)
        return self.roster.note_repeats(found, iteration)

    def _draft(
        self,
        iteration: int,
        layers: Sequence[Layer],
        sealed: int,
        held: Held,
        fresh: Mapping[bytes, Snapshot],
        now: float,
    ) -> Draft:
        # A rewrite leaves an open window's list of snapshots to its publication.
        may_drop = bool(fresh) or iteration not in self.windows.open
        context = self.roster, self.store.results, self.keeps_own
        return draft(iteration, layers, sealed, held, fresh, *context, now, may_drop)


def _own_values(new: Draft) -> list[Change]:
    return [change.AddOwnValues(new.iteration, new.own)] if new.own else []
