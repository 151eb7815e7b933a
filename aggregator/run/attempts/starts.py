"""Which processes make one start of the job.

Each process begins as a group of its own. Groups that can be parts of one start are then joined,
on the strongest evidence first, so that a weak reason never takes a rank from its true peers.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice

from runfold.aggregator.run.attempts.evidence import are_akin
from runfold.core.stored.records import Process

_RESTART_COUNTS = re.compile(r"/\d+/\d+$")  # Each of a job's agents counts restarts for itself.
_OWN_PART = 6  # The last characters of a process id. The rest names its interpreter.
_LOOK_BACK = 64  # Groups. It bounds the work when every process has a launch id of its own.


class Group:
    """Processes that belong to one start. Its times are the server's."""

    __slots__ = ("began", "founder", "members", "returned", "size", "until", "workers")

    def __init__(self, founder: Process) -> None:
        self.founder = founder
        self.members = [founder]
        self.returned: list[Process] = []  # Those that came back while the others went on.
        self.workers = {founder.worker: founder}  # Each one's newest process.
        self.size = founder.world_size
        self.began = founder.began
        self.until = _until(founder)

    def absorb(self, later: "Group", came_back: bool = False) -> None:
        (self.returned if came_back else self.members).extend(later.members)
        self.workers.update(later.workers)
        self.size = self.size or later.size
        self.until = max(self.until, later.until)

    @property
    def everyone(self) -> list[Process]:
        return self.members + self.returned

    @property
    def is_sparse(self) -> bool:
        return all(process.sparse for process in self.members)

    @property
    def first_flushed(self) -> float:
        flushed = (p.first_flushed + p.clock_offset_s for p in self.members if p.first is not None)
        return min(flushed, default=math.inf)

    @property
    def goes_on_from(self) -> int | None:
        """By what its founder says, or else does."""
        founder = self.founder
        if founder.resume_from is None and founder.first is not None:
            return founder.first - 1
        return founder.resume_from


def flushed_at(process: Process) -> float:
    return process.flushed + process.clock_offset_s if process.flushed else -math.inf


def starts_of(workers: Iterable[Process]) -> list[Group]:
    """In order of time."""
    ordered = sorted(workers, key=lambda p: (p.started + p.clock_offset_s, p.name))
    rules = _Rules(ordered)
    groups = _first_groups(ordered)
    groups = rules.join_concurrent(groups, _say_the_same)
    groups = rules.join_concurrent(groups, _may_disagree)
    groups = rules.join_latecomers(groups, _is_lacked, within_job=True)
    groups = rules.join_latecomers(groups, lambda earlier, later: bool(earlier.size), False)
    return rules.join_comebacks(groups)


def _first_groups(ordered: list[Process]) -> list[Group]:
    """One for each process, except that what an earlier release had settled stays as it was."""
    groups: list[Group] = []
    settled: dict[int, Group] = {}
    for process in ordered:
        group = Group(process)
        if process.settled is None:
            groups.append(group)
        elif (home := settled.setdefault(process.settled[0], group)) is not group:
            home.absorb(group)
    if not settled:
        return groups
    kept = [settled[attempt] for attempt in sorted(settled)]
    for group, began in zip(kept, sorted(each.began for each in kept), strict=True):
        group.began = began
    return sorted(kept + groups, key=lambda group: group.began)


_Test = Callable[[Group, Group], bool]


class _Rules:
    """The ways in which a group joins an earlier one. Each takes and returns groups in order."""

    def __init__(self, ordered: list[Process]) -> None:
        self._has_lone = any(process.lone for process in ordered)
        self._predecessors: dict[str, Process] = {}  # By process: the last to flush in its place.
        last: dict[tuple[str, int | None], Process] = {}
        for process in ordered:
            place = process.worker, process.world_size
            if place in last:
                self._predecessors[process.name] = last[place]
            if process.flushed:
                last[place] = process

    def join_concurrent(self, groups: list[Group], belongs: _Test) -> list[Group]:
        """Joins groups to those that were still at work when they began."""
        kept: list[Group] = []
        at_work: list[Group] = []
        # These spare a look at each of `at_work` while many scripts with no id have only joined.
        are_all_open, until, interpreters = True, -math.inf, set[str]()
        for group in groups:
            del at_work[:-_LOOK_BACK]
            began, founder = group.began, group.founder
            if not are_all_open:
                at_work = [each for each in at_work if each.until > began or _is_open(each)]
                are_all_open = all(map(_is_open, at_work))
            has_peers = until > began or _interpreter(founder) in interpreters
            for home in reversed(at_work) if has_peers else ():
                is_beside = home.until > began or _is_open_in(home, founder)
                if is_beside and belongs(home, group) and self._fits(home, group):
                    home.absorb(group)
                    break
            else:
                kept.append(home := group)
                at_work.append(group)
            are_all_open = are_all_open and _is_open(home)
            until = max(until, home.until)
            if self._has_lone:
                interpreters.update(map(_interpreter, group.members))
        return kept

    def join_latecomers(self, groups: list[Group], belongs: _Test, within_job: bool) -> list[Group]:
        """Joins groups to one that lacks them, if their ids have had no process since.

        Scripts with no id can't be lacked, and only its own job's ranks join a start that a resume
        has since replaced.
        """
        kept: list[Group] = []
        for group in groups:
            if group.founder.lone:
                kept.append(group)
                continue
            home = None
            candidates = islice(reversed(kept), _LOOK_BACK) if within_job else _not_replaced(kept)
            for earlier in candidates:
                if earlier.founder.lone or (within_job and not _are_one_job(earlier, group)):
                    continue
                if belongs(earlier, group) and self._fits(earlier, group):
                    home = earlier
                if home or (earlier.size == group.size and _share_an_id(earlier, group)):
                    break
            if home:
                home.absorb(group)
            else:
                kept.append(group)
        return kept

    def join_comebacks(self, groups: list[Group]) -> list[Group]:
        """Joins what is only part of a job to a start whose other workers go on."""
        kept: list[Group] = []
        for group in groups:
            if group.founder.lone or len(group.workers) >= (group.size or math.inf):
                kept.append(group)
                continue
            homes = chain(
                (e for e in islice(reversed(kept), _LOOK_BACK) if _goes_on_beside(e, group)),
                (e for e in _not_replaced(kept) if _fills_in(e, group)),
            )
            if home := next(homes, None):
                home.absorb(group, came_back=True)
            else:
                kept.append(group)
        return kept

    def _fits(self, earlier: Group, later: Group) -> bool:
        """Whether a group lacks the other's workers, and has room for them."""
        if len(earlier.workers) + len(later.workers) > (earlier.size or later.size or math.inf):
            return False
        if not _are_alike(earlier, later) or _share_an_id(earlier, later):
            return False
        if later.founder.lone and _has_had_its_like(earlier, later.founder):
            return False
        return not (self._predecessors and self._came_back_in_turn(earlier, later))

    def _came_back_in_turn(self, earlier: Group, later: Group) -> bool:
        """Whether these are workers that restarted one after another, while the job went on.

        In a restart of the whole job, too, an old process may flush after the first new one began.
        But then the new ones work side by side, and go back to one place.
        """
        before = self._predecessors.get(later.founder.name)
        if before is None or flushed_at(before) <= earlier.began:
            return False
        first, second = earlier.goes_on_from, later.goes_on_from
        if first == second:  # That may be chance, if neither has gone back at all.
            has_worked_beside = flushed_at(before) > earlier.first_flushed
            is_in_turn = has_worked_beside and self._continues(earlier) and self._continues(later)
        else:  # With none of these, they are one job's ranks that disagree on its checkpoint.
            is_further = first is not None and second is not None and second > first
            is_in_turn = is_further or earlier.first_flushed < later.began or self._continues(later)
        is_new_launch = earlier.founder.launch == later.founder.launch != before.launch
        has_ended = earlier.first_flushed < math.inf and earlier.until <= later.began
        is_apart = has_ended or before.began > earlier.began
        return is_in_turn or (is_apart and not is_new_launch)

    def _continues(self, group: Group) -> bool:
        """Whether its founder does nothing again that the one before it did."""
        before, place = self._predecessors.get(group.founder.name), group.goes_on_from
        return before is not None and place is not None and place >= before.iteration


def _not_replaced(groups: list[Group]) -> Iterator[Group]:
    """Newest first, back to the last one that resumed."""
    for group in islice(reversed(groups), _LOOK_BACK):
        yield group
        if group.founder.resume_from is not None:
            return


def _others(earlier: Group, part: Group) -> list[Process]:
    """The workers of a start that a part leaves in place, if it could be a part of that one."""
    others = [p for worker, p in earlier.workers.items() if worker not in part.workers]
    has_place = earlier.size or len(others) < len(earlier.workers)
    return others if has_place and _are_alike(earlier, part) else []


def _goes_on_beside(earlier: Group, part: Group) -> bool:
    others, first_flushed = _others(earlier, part), part.first_flushed
    if any(_until(other) > first_flushed for other in others):
        return True
    # A last flush by an old rank is too little to outweigh several new ones.
    return len(part.workers) == 1 and any(flushed_at(other) > part.began for other in others)


def _fills_in(earlier: Group, part: Group) -> bool:
    """Whether one worker sends what the others, who may have finished, did without it."""
    process, before = part.founder, earlier.workers.get(part.founder.worker)
    if len(part.workers) > 1 or process.resume_from is not None:
        return False
    if process.first is None or before is None:
        return False
    return any(before.iteration < process.first <= p.iteration for p in _others(earlier, part))


def _until(process: Process) -> float:
    """When it last showed that it was at work. A Producer that is merely let go of does not."""
    return max(process.started, process.worked_until) + process.clock_offset_s


def _is_open(group: Group) -> bool:
    """Whether it is of scripts with no id, and may be at work though it has not shown that."""
    return group.founder.lone and group.members[-1].left is None


def _interpreter(process: Process) -> str:
    return process.name[:-_OWN_PART]


def _is_open_in(group: Group, process: Process) -> bool:
    """Whether a Producer in the same interpreter is still open. A kill would have ended both."""
    interpreter = _interpreter(process)
    return process.lone and any(
        each.left is None and _interpreter(each) == interpreter for each in group.members
    )


def _are_alike(earlier: Group, later: Group) -> bool:
    """Whether nothing that they say rules out that they are one start."""
    first, second = earlier.founder, later.founder
    if second.settled is not None:
        return False
    if first.lone or second.lone:
        return earlier.size == later.size and first.resume_from == second.resume_from
    return earlier.size == later.size or not (earlier.size and later.size)


def _has_had_its_like(group: Group, process: Process) -> bool:
    """Keys stand in for the id that a script lacks: whether all with its keys had left by then."""
    has_had = False
    for each in reversed(group.members) if process.keys else ():
        if each.keys and are_akin(each.keys, process.keys):
            if each.left is None or each.left > process.began:
                return False
            has_had = True
    return has_had


def _share_an_id(earlier: Group, later: Group) -> bool:
    return not earlier.workers.keys().isdisjoint(later.workers.keys())


def _say_the_same(earlier: Group, later: Group) -> bool:
    return earlier.founder.resume_from == later.founder.resume_from and _are_one_job(earlier, later)


def _may_disagree(earlier: Group, later: Group) -> bool:
    """With no world size to vouch for them, on their job or their checkpoint but not on both."""
    is_same_checkpoint = earlier.founder.resume_from == later.founder.resume_from
    return bool(earlier.size or later.size) or is_same_checkpoint or _are_one_job(earlier, later)


def _is_lacked(earlier: Group, later: Group) -> bool:
    """With no world size or checkpoint to go by, a start lacks only scripts like its own."""
    founder = later.founder
    if not _say_the_same(earlier, later):
        return False
    if earlier.size or later.size or founder.resume_from is not None:
        return True
    return any(are_akin(founder.keys, each.keys) for each in earlier.members)


def _are_one_job(earlier: Group, later: Group) -> bool:
    first, second = earlier.founder.launch or "", later.founder.launch or ""
    return first == second or _RESTART_COUNTS.sub("", first) == _RESTART_COUNTS.sub("", second)
