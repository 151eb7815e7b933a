"""What one start has done, summed up from the evidence about its processes."""

from functools import cached_property

from runfold.aggregator.run.attempts.evidence import are_akin, lacks_many_of
from runfold.aggregator.run.attempts.starts import Group, flushed_at
from runfold.core.key_samples import union_of
from runfold.core.stored.records import Process

# A killed job is unheard until the next one begins, which may be days. What it does in that time
# goes to its spool, which revises the verdict when it is synced. So only this much is allowed for.
_LONGEST_UNHEARD_S = 30.0


class Work:
    """What one start has done."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.everyone = group.everyone

    @cached_property
    def keys(self) -> bytes:
        return union_of(process.keys for process in self.everyone)

    @cached_property
    def usual_keys(self) -> set[bytes]:
        """Those of each of its main loops. A world size says that there is one."""
        most = 0 if self.group.size else max(process.advances for process in self.everyone)
        samples = {p.usual_keys for p in self.everyone if 2 * p.advances > most} - {b""}
        samples = samples or {process.keys for process in self.everyone} - {b""}
        return {union_of(samples)} if samples and self.group.size else samples

    @cached_property
    def opening(self) -> tuple[int, int] | None:
        """Its first two iterations."""
        pairs = ((process.first, process.second) for process in self.everyone)
        return min(((a, b) for a, b in pairs if a is not None and b is not None), default=None)

    @cached_property
    def furthest(self) -> Process:
        return max(self.everyone, key=lambda process: (process.iteration, process.advances))

    @cached_property
    def lowest(self) -> int | None:
        return min((p.lowest for p in self.everyone if p.lowest is not None), default=None)

    @cached_property
    def clock(self) -> int:
        return max(process.clock for process in self.everyone)

    @cached_property
    def is_from_scratch(self) -> bool:
        return any(process.from_scratch for process in self.group.members)

    @cached_property
    def stated(self) -> set[int | None]:
        founder = self.group.founder  # A start of layout 1 may hold several launches.
        return {p.resume_from for p in self.group.members if p is founder or not p.settled}

    @cached_property
    def resumes_from(self) -> int | None:
        """Where its ranks disagree, each goes on from the last one before its first flush."""
        stated = sorted(each for each in self.stated if each is not None)
        if len(self.stated) == 1:
            return stated[0] if stated else None
        firsts = (process.first for process in self.group.members if process.first is not None)
        points = (max((n for n in stated if n < first), default=first - 1) for first in firsts)
        return min(points, default=stated[-1])

    def can_replace(self, earlier: "Work") -> bool:
        """A script that logs only what a training logs now and then is scoring it."""
        return not any(lacks_many_of(self.keys, usual) for usual in earlier.usual_keys)

    def is_same_script(self, other: "Work") -> bool:
        return self.can_replace(other) and other.can_replace(self)

    def retraces(self, earlier: "Work") -> bool:
        """Whether it is the same loop run again, though keys were added to it or taken out."""
        if self.opening != earlier.opening or not (self.keys and earlier.keys):
            return False
        own = union_of(self.usual_keys)
        is_akin = all(are_akin(own, usual) for usual in earlier.usual_keys)
        return is_akin and earlier.group.until <= self.group.first_flushed

    def reach(self, next_began: float | None) -> float:
        """It can have written only checkpoints below this, by its flushes.

        Given when the next start began, it allows too for what a killed job may have done unheard.
        """
        process = self.furthest
        if process.first is None:
            return process.iteration + 1
        if process.advances > 1:
            done = process.iteration - process.first
            interval, taken_s = (
                done / (process.advances - 1),
                process.flushed - process.first_flushed,
            )
        else:
            origin = process.first - 1 if process.resume_from is None else process.resume_from
            done = interval = max(process.first - origin, 1)
            taken_s = process.first_flushed - process.started
        if next_began is None or process.left is not None or taken_s <= 0:
            return process.iteration + interval
        unheard_s = min(max(next_began - flushed_at(process), 0.0), _LONGEST_UNHEARD_S)
        return process.iteration + max(interval, unheard_s * done / taken_s)
