"""Whether each start forks, from which attempt, and what it hides."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from runfold.aggregator.run.attempts import warnings
from runfold.aggregator.run.attempts.evidence import are_akin, is_mostly_within
from runfold.aggregator.run.attempts.starts import Group, flushed_at, starts_of
from runfold.aggregator.run.attempts.work import Work
from runfold.core.key_samples import union_of
from runfold.core.names import worker_order
from runfold.core.stored.records import Clock, Process
from runfold.core.stored.tree import Attempt, Start, Tree


@dataclass(frozen=True)
class Verdict:
    """A tree, and the processes of each of its starts."""

    tree: Tree
    groups: list[Group]


def decide(processes: Iterable[Process]) -> Verdict:
    groups = starts_of(process for process in processes if not process.guest)
    grower = _Grower([Work(group) for group in groups])
    verdict = Verdict(grower.grow(), groups)
    choose_configs(verdict)
    return verdict


def choose_configs(verdict: Verdict) -> None:
    """An attempt has the config of its own script's lowest worker, else the last attempt's."""
    own: dict[int, list[Work]] = {}
    for start, group in zip(verdict.tree.starts, verdict.groups, strict=True):
        own.setdefault(start.attempt, []).append(Work(group))
    config = None
    for number, (first, *others) in own.items():
        configured = (work for work in others if any(p.config for p in work.everyone))
        akin = [first, *(work for work in configured if are_akin(work.keys, first.keys))]
        if givers := [p for work in akin for p in work.everyone if p.config]:
            config = min(givers, key=lambda p: (worker_order(p.worker), -p.began)).config
        verdict.tree.attempts[number].config = config


class _Grower:
    """Grows the tree, a start at a time."""

    def __init__(self, works: list[Work]) -> None:
        self._works = works
        self._tree = Tree()
        self._views: list[dict[int, float]] = [{}]
        self._continues: dict[int, int] = {}  # A start → the one whose checkpoint it resumes from.

    @cached_property
    def _start_of(self) -> Mapping[str, int]:
        return {p.name: number for number, work in enumerate(self._works) for p in work.everyone}

    def grow(self) -> Tree:
        tree = self._tree
        for number, work in enumerate(self._works):
            said = warnings.about_members(work.group, work.stated, work.resumes_from)
            if not number:
                settled = work.group.founder.settled
                tree.attempts[0].kept = settled[1] if settled else work.resumes_from
            elif fork := self._fork(number, said):
                assert fork.parent is not None
                tree.attempts.append(fork)
                self._views.append(fork.inherited(self._views[fork.parent]))
            if number and _are_ordered_by_clocks(self._works[number - 1], work):
                said.append(warnings.BY_CLOCKS)
            self._views[-1][number] = math.inf
            tree.starts.append(Start(tree.current, work.group.began, work.group.size, said))
        self._note_superseded()
        return tree

    def _fork(self, number: int, said: list[str]) -> Attempt | None:
        work, current = self._works[number], self._tree.current
        if settled := work.group.founder.settled:
            self._continues[number] = number - 1
            return None if settled[1] is None else Attempt(current, settled[1])
        if (kept := work.resumes_from) is not None:
            return Attempt(self._parent(number, kept, said), kept)
        if work.group.is_sparse and not work.group.founder.reruns:
            return None  # A stand-in's rerun takes another name, so this one goes on.
        if work.lowest is None:  # It has only joined.
            return None
        if not (repeated := self._repeated(number)):
            if self._interleaves(number):
                said.append(warnings.INTERLEAVED)
            return None
        kept = min([*repeated.values(), *self._began_like(number, repeated)]) - 1
        said.append(warnings.rerun(kept, current))
        return Attempt(current, kept, self._with_their_like(repeated))

    # With `resume_from`

    def _parent(self, number: int, kept: int, said: list[str]) -> int:
        """The newest attempt that can have written the checkpoint, or else came nearest to it."""
        works, current = self._works, self._tree.current
        work = works[number]
        flushed = [n for n in range(number) if works[n].furthest.iteration >= 0]
        if kept < 0 or not flushed:
            return current
        able = [n for n in flushed if kept < works[n].reach(work.group.began)]
        # An evaluation script may have flushed that far, but writes no checkpoints.
        akin = [n for n in able if are_akin(work.keys, works[n].keys)]
        same = [n for n in akin if works[n].can_replace(work)]
        showing = (self._newest_showing(starts, kept) for starts in (same, akin, able))
        found = next(filter(None, showing), None)
        parent, writer = found or self._nearest(flushed, kept)
        if are_akin(work.keys, works[writer].keys):
            self._continues[number] = writer
        last = min(works[writer].furthest.iteration, self._views[parent][writer])
        if not found or kept >= works[writer].reach(None):
            said.append(warnings.gap(kept, int(last)))
        if parent != current:
            said.append(warnings.older_parent(kept, parent, current))
        return parent

    def _newest_showing(self, starts: list[int], iteration: int) -> tuple[int, int] | None:
        """An attempt that shows one of these starts up to the iteration, and that start."""
        for attempt, view in reversed(list(enumerate(self._views))):
            for start in reversed(starts):
                if iteration <= view.get(start, -1):
                    return attempt, start
        return None

    def _nearest(self, starts: list[int], iteration: int) -> tuple[int, int]:
        _, attempt, start = max(
            (min(self._works[start].furthest.iteration, view[start], iteration), attempt, start)
            for attempt, view in enumerate(self._views)
            for start in starts
            if start in view
        )
        return attempt, start

    # Without it

    def _repeated(self, number: int) -> dict[int, int]:
        """The starts whose keys it repeats where they are shown, and from which iteration."""
        work, view = self._works[number], self._views[-1]
        found = [
            (self._start_of.get(author, 0), iteration)
            for process in work.everyone
            for author, iteration in process.repeats.items()
        ]
        # Where keep_iterations has removed the layers, all of a start's keys stand in for them.
        if (lowest := work.lowest) is not None and work.keys:
            for start in view:
                earlier = self._works[start]
                is_removed = any(lowest <= p.removed_through for p in earlier.everyone)
                if is_removed and is_mostly_within(work.keys, earlier.keys or work.keys):
                    found.append((start, max(lowest, earlier.lowest or 0)))
        found = [each for each in found if work.can_replace(self._works[each[0]])]
        if opening := work.opening:
            found += [(start, opening[0]) for start in view if work.retraces(self._works[start])]
        # A training from step 0 repeats all of an earlier one, wherever either of them flushed.
        if work.is_from_scratch and work.keys:
            for start in view:
                earlier = self._works[start]
                is_training = earlier.is_from_scratch or are_akin(work.keys, earlier.keys)
                if is_training and earlier.keys and earlier.lowest is not None:
                    found.append((start, earlier.lowest))
        repeated: dict[int, int] = {}
        for start, iteration in found:
            if iteration <= view.get(start, -1):
                repeated[start] = min(iteration, repeated.get(start, iteration))
        return repeated

    def _began_like(self, number: int, starts: Iterable[int]) -> list[int]:
        """Its first flushes with those starts' keys, which may fall between two of theirs."""
        keys = union_of(self._works[start].keys for start in starts)
        return [
            process.first
            for process in self._works[number].group.members
            if process.first is not None
            and is_mostly_within(process.first_keys or process.keys, keys)
        ]

    def _interleaves(self, number: int) -> bool:
        """Whether it goes on logging an earlier start's keys in iterations that that one passed."""
        work = self._works[number]
        return work.furthest.advances > 1 and any(
            first < min(last, self._works[start].furthest.iteration)
            for start, last in self._views[-1].items()
            for first in self._began_like(number, [start])
        )

    def _with_their_like(self, repeated: Iterable[int]) -> list[int]:
        """Those starts, and the others that carry their keys on: a job's later legs.

        A start of one iteration, such as the scoring of a checkpoint, has none but its resumes.
        """
        hidden = set(repeated)
        models = [self._works[start] for start in hidden]
        is_loop = any(each.opening for each in models)
        keys = union_of(each.keys for each in models)
        for start in sorted(self._views[-1]):
            work = self._works[start]
            is_like = (
                (is_loop or work.resumes_from is not None)
                and is_mostly_within(work.keys, keys)
                and any(map(work.is_same_script, models))
            )
            if is_like or self._continues.get(start) in hidden:
                hidden.add(start)
        return sorted(hidden)

    # Once the tree stands

    def _note_superseded(self) -> None:
        """Tells the starts that have flushed since the newest attempt hid them."""
        starts, view = self._tree.starts, self._views[-1]
        began = next((each.began for each in starts if each.attempt == self._tree.current), 0.0)
        for number, work in enumerate(self._works):
            if (last := view.get(number, -1)) < math.inf and any(
                process.iteration > last and flushed_at(process) > began
                for process in work.everyone
            ):
                starts[number].warnings.append(warnings.superseded(last, starts[number].attempt))


def _are_ordered_by_clocks(earlier: Work, later: Work) -> bool:
    if earlier.lowest is None or later.lowest is None:
        return False
    is_named = later.clock == Clock.FOLDER_AFTER_OTHERS and earlier.clock > Clock.OWN
    return not is_named and min(earlier.clock, later.clock) < Clock.SERVER
