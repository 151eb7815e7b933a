"""A run's findings, for those who ask again and again."""

import math
import time
from collections.abc import Callable

from runfold.reader.findings.finding import Finding
from runfold.reader.findings.gathering import findings_of
from runfold.reader.sources.health import RunHealth
from runfold.reader.sources.interface import StoredRun

_EVERY_S = 1.0
_REST_PER_WORK = 9  # So a run of thousands of workers takes a tenth of the time, at most.
_SETTLED_S = 60.0  # Once nobody has been heard from for this long, time alone changes no verdict.
_SETTLED_EVERY_S = 60.0


class Lookout:
    """Judges a run about once a second, less often if that is slow, and seldom once it is over."""

    def __init__(self, run: StoredRun, clock: Callable[[], float] = time.monotonic) -> None:
        self._run = run
        self._clock = clock
        self._found: list[Finding] = []
        self._judged_at = self._rested_at = -math.inf
        self._seen: object = None

    def findings(self, health: RunHealth) -> list[Finding]:
        """`health` is the run's, just read."""
        states = [each.state for each in health.workers]
        seen, now = (
            (health.attempt, health.iterations, health.backlog, health.ended_as, states),
            self._clock(),
        )
        is_settled = "live" not in states and (health.active_s or math.inf) > _SETTLED_S
        pause_s = 0.0 if seen != self._seen else _SETTLED_EVERY_S if is_settled else _EVERY_S
        if now >= max(self._rested_at, self._judged_at + pause_s):
            self._found, self._seen = findings_of(self._run, health=health), seen
            self._judged_at = self._clock()
            self._rested_at = self._judged_at + _REST_PER_WORK * (self._judged_at - now)
        return self._found


def identity(finding: Finding) -> tuple[object, ...]:
    """What stays the same while a finding lasts, as its words and its line do not."""
    since = None if finding.kind == "slow" else finding.since  # That one is an estimate.
    return finding.kind, since, *finding.workers
