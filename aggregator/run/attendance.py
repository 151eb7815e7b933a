"""Who is expected in an iteration, and who is still worth waiting for. Pure."""

import math
from collections.abc import Iterable, Set
from functools import cached_property, partial

from runfold.aggregator.run.attempts.starts import Group, flushed_at
from runfold.config.settings import Settings
from runfold.core.names import worker_order
from runfold.core.stored.records import Process

_REPLAY_WAIT_S = 3.0  # After an outage, workers need their longest back-off to show that they live.
_FLUSH_JITTER_S = 0.5  # Between ranks that log in step.


class Liveness:
    """What heartbeats say. They decide how long results wait, and never what they hold."""

    def __init__(self, settings: Settings, taken_over_at: float, has_processes: bool) -> None:
        self.settings = settings
        # Around a takeover, silence proves nothing: Redis may have been away.
        patience_s = min(_REPLAY_WAIT_S, settings.deadline_s, settings.silence_s) * has_processes
        self._patient_from = taken_over_at - patience_s
        self.patient_until = taken_over_at + patience_s

    def is_patient(self, now: float) -> bool:
        return self._patient_from <= now < self.patient_until

    def is_live(self, process: Process, now: float) -> bool:
        if process.left is not None:
            return False
        return now < process.seen + self.settings.silence_s or self.is_patient(now)


class Team:
    """The workers of one start."""

    def __init__(self, group: Group, is_superseded: bool, liveness: Liveness) -> None:
        self.founder = group.founder
        self.everyone = group.everyone
        self.workers = group.workers  # Each one's newest process.
        self.size = group.size
        self.began = group.began
        self.is_sparse = group.is_sparse  # Its workers owe no iteration.
        self.resumes = any(process.resume_from is not None for process in group.members)
        self.is_superseded = is_superseded  # A later attempt hides what it does from now on.
        self._liveness = liveness
        self._settings = liveness.settings

    @cached_property
    def _joined(self) -> tuple[float, float]:
        times = [process.joined for process in self.everyone]
        return min(times), max(times)

    @property
    def deadline_s(self) -> float:
        """How long an iteration waits for it. A sparse one's rank may well have nothing to say."""
        settings = self._settings
        return min(settings.deadline_s, settings.join_wait_s if self.is_sparse else math.inf)

    def worked_until(self) -> float:
        return max(max(p.started, p.worked_until) + p.clock_offset_s for p in self.everyone)

    def has_live_worker(self, now: float) -> bool:
        return any(self._liveness.is_live(process, now) for process in self.workers.values())

    def lives_on_from(self, time: float, now: float) -> bool:
        """Whether a worker is live that had not fallen silent by an earlier time."""
        heard = (p for p in self.workers.values() if time < p.seen + self._settings.silence_s)
        return any(self._liveness.is_live(process, now) for process in heard)

    def may_be_part_of(self, earlier: Iterable["Team"], now: float) -> bool:
        """Whether a live worker's next flush may show that these have come back to another start.

        That is one whom they lack, or one of them who has yet to say where it goes on from.
        """
        live = partial(self._liveness.is_live, now=now)
        unheard = {worker for worker, p in self.workers.items() if p.first is None and live(p)}
        if self.founder.lone or (len(self.workers) == self.size and not unheard):
            return False
        return any(
            flushed_at(p) > self.began if worker in unheard else live(p)
            for team in earlier
            if team.size == self.size or not (team.size and self.size)
            for worker, p in team.workers.items()
            if worker in unheard or worker not in self.workers
        )

    def expected(self, now: float) -> float:
        """How many workers make an iteration complete; infinite while more may be joining."""
        if self.size:
            return self.size
        has_settled = now >= self._joined[0] + self._settings.join_wait_s
        return len(self.workers) if has_settled else math.inf

    def is_awaited(self, iteration: int, now: float) -> bool:
        """Whether somebody worth waiting for still owes an iteration, and so all later ones."""
        if self.is_superseded:
            return False
        liveness = self._liveness
        if self.is_sparse:
            return any(
                p.iteration < iteration and liveness.is_live(p, now) for p in self._in_step()
            )
        if len(self.workers) < self.expected(now):
            # A rank that never joins has been silent since the others did.
            is_silent = now >= self._joined[1] + self._settings.silence_s
            if not (self.size and is_silent) or liveness.is_patient(now):
                return True
        workers = reversed(self.workers.values())  # Those that began last mostly flush last.
        return any(p.iteration < iteration and liveness.is_live(p, now) for p in workers)

    def _in_step(self) -> list[Process]:
        """Those that have flushed within two usual intervals of the one that did so last."""
        last = max(self.workers.values(), key=flushed_at)
        interval_s = (last.flushed - last.first_flushed) / max(last.advances - 1, 1)
        since = flushed_at(last) - 2 * interval_s - _FLUSH_JITTER_S
        return [process for process in self.workers.values() if flushed_at(process) > since]

    def missing(self, iteration: int, present: Set[str], first_flushed: float) -> list[str]:
        """Who owes an iteration. With no world size, those who joined only later don't."""
        if self.is_sparse:
            return []
        if size := self.size:
            if len(present) >= size:
                return []
            ids = self.workers.keys() | present
            are_ranks = all(name.isdecimal() and int(name) < size for name in ids)
            expected = ids | set(map(str, range(size))) if are_ranks else ids
        else:
            joined_by = max(first_flushed, self.began + self._settings.join_wait_s)
            expected = {
                process.worker
                for process in self.everyone
                if process.began <= joined_by and _owes(self.workers[process.worker], iteration)
            }
        return sorted(expected - present, key=worker_order)


def _owes(process: Process, iteration: int) -> bool:
    return process.left is None or process.iteration >= iteration
