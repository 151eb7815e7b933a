"""Which of a start's sealed iterations a worker may still add to. Pure."""

import math

from runfold.aggregator.run.attempts.starts import flushed_at
from runfold.aggregator.run.attendance import Liveness, Team
from runfold.core.limits import KIB
from runfold.core.stored.records import Kept, Process

# A remainder within these costs about as much as its result, and is kept as long.
_SMALL_BYTES, _SMALL_BYTES_A_KEY = KIB, 100


class Laggards:
    """How far behind one start's workers are, at one moment."""

    def __init__(
        self, team: Team | None, liveness: Liveness, now: float, guests_at: int, may_grow: bool
    ) -> None:
        """With no team while no worker has joined.

        Args:
            guests_at: The highest iteration that a guest may have flushed for this start.
            may_grow: Workers that now pass for a later start may turn out to be its own.
        """
        self._liveness, self._now, self._guests_at = liveness, now, guests_at
        self._workers = team.workers if team else {}
        self._is_sparse = bool(team and team.is_sparse)
        workers = self._workers.values()
        # A worker that has just restarted has flushed nothing, but its predecessor has.
        self._furthest = max(process.iteration for process in team.everyone) if team else -1
        self._hindmost_live = min(
            (process.iteration for process in workers if self._is_live(process)), default=math.inf
        )
        # Of those that may have spooled, or may come back. Until one joins, that is all of them.
        self._hindmost = math.inf if team else -1
        if team is None or team.is_sparse:
            return
        owing = (process for process in workers if team.size or process.left is None)
        self._hindmost = min((process.iteration for process in owing), default=math.inf)
        if len(workers) < (team.size or 0):
            self._hindmost = -1
        if may_grow or team.is_awaited(-1, now):  # A rank has yet to join.
            self._hindmost_live = -1

    @property
    def passed_through(self) -> float:
        """No live worker lags at this iteration, or at any before it."""
        return self._hindmost_live - 1

    def may_add_to(self, iteration: int) -> bool:
        is_lacking = self._hindmost < iteration <= max(self._furthest, self._guests_at)
        return is_lacking or self._has_live_one_at(iteration)

    def may_flush_again(self, worker: str, iteration: int) -> bool:
        process = self._workers.get(worker)
        is_there = process is not None and process.iteration == iteration < self._furthest
        return is_there and self._is_live(self._workers[worker])

    def keeping(self, iteration: int, size_bytes: int, keys: int) -> Kept:
        """For how long an iteration keeps a remainder of this size."""
        if self._hindmost < iteration and size_bytes <= _SMALL_BYTES + _SMALL_BYTES_A_KEY * keys:
            return Kept.UNTIL_COMPLETE
        return Kept.WHILE_AWAITED if self._has_live_one_at(iteration) else Kept.NOT

    def _has_live_one_at(self, iteration: int) -> bool:
        """Or before it. Whoever is at the furthest iteration does not lag."""
        hindmost = self._hindmost_live
        if iteration > self._furthest:  # Only a guest can have been there.
            return hindmost < iteration <= self._guests_at
        return hindmost <= iteration and hindmost < self._furthest

    def _is_live(self, process: Process) -> bool:
        """In a sparse start, a rank that has long logged nothing is not going to."""
        since = self._now - self._liveness.settings.seal_after_s
        is_idle = self._is_sparse and max(flushed_at(process), process.began) < since
        return self._liveness.is_live(process, self._now) and not is_idle
