"""Reads the runs on a server and puts them to the rules."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence

from runfold.config.alerts import Found, Nonfinite, Rule, Silent, Stalled, Straggler, Threshold
from runfold.reader.alerts.alarm import WHOLE, Alarm, Alert, rule_name
from runfold.reader.alerts.conditions import condition_of, is_finished
from runfold.reader.findings.lookout import Lookout
from runfold.reader.following.feed import ResultFeed
from runfold.reader.following.outages import Outages
from runfold.reader.patterns import Patterns
from runfold.reader.sources.health import RunHealth
from runfold.reader.sources.interface import RunSource, StoredRun

DEFAULT_RULES = (
    Found(when="failed"),
    Found(when="hung"),
    Silent(),
    Nonfinite(),
    Found(when="diverged"),
    Straggler(),
    Stalled(),
)

_ABANDONED_S = 3_600.0  # A run that died this long before the first check is old news.
_OUTAGE_S = 60.0

log = logging.getLogger("runfold")


class _WatchedRun:
    """One run, with a condition and an alarm for each rule that is about it."""

    def __init__(
        self,
        rules: Sequence[Rule],
        run: StoredRun,
        feed: ResultFeed,
        is_dormant: bool,
        clock: Callable[[], float],
    ) -> None:
        self.run = run
        self._feed = feed
        self._lookout = Lookout(run, clock)
        self.checks = [
            (condition_of(rule), Alarm(rule_name(rule), run.name, rule.clear_after_s))
            for rule in rules
        ]
        self.is_dormant = is_dormant  # It was over before the first check, and still is.
        self.failed_at = -math.inf  # When Redis last failed to answer for it.

    def read(self) -> None:
        for result in self._feed.poll():
            for condition, _ in self.checks:
                condition.observe(result)

    def alerts(self, health: RunHealth, now: float) -> Iterator[Alert]:
        self.is_dormant = self.is_dormant and _is_over(health)
        found = [] if self.is_dormant else self._lookout.findings(health)
        for condition, alarm in self.checks:
            condition.consider(found)
            problems = condition.problems(health, now)
            # Workers can be neither heard nor published while Redis is away.
            is_unproven = now < self.failed_at + condition.needs_s() and not alarm.is_firing
            if not (is_unproven or (self.is_dormant and condition.needs_s())):
                yield from alarm.update(problems, now)


def _is_over(health: RunHealth) -> bool:
    return is_finished(health) or (health.active_s or 0.0) >= _ABANDONED_S


class Monitor:
    """Runs that are there at the first check are judged from then on; later ones from the start."""

    def __init__(
        self,
        source: RunSource,
        rules: Sequence[Rule],
        runs: Patterns,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.rules = rules or DEFAULT_RULES
        self._source = source
        self._runs = runs
        self._clock = clock
        self._outages = Outages(source)
        self._outage_alarm = Alarm("outage", None, clear_after_s=0)
        self._failing_since: float | None = None
        self._old_runs: set[str] | None = None
        self._watches: dict[str, _WatchedRun | None] = {}  # None: no rule is about it.

    def check(self) -> list[Alert]:
        alerts: list[Alert] = []
        with self._outages.tolerated():
            runs = [r for r in self._source.run_names() if self._runs.matches(r)]
            if self._old_runs is None:
                self._old_runs = set(runs)
            for run in self._watches.keys() - runs:
                alerts += self._forget(run)
        fault, unchecked = self._outages.fault, dict(self._watches)
        for run in () if fault else runs:
            with self._outages.tolerated():  # In a Cluster, the other runs may still be there.
                alerts += self._check_run(run)
                unchecked.pop(run, None)
            fault = fault or self._outages.fault
        for watch in filter(None, unchecked.values()):
            watch.failed_at = self._clock()
        return alerts + self._note_fault(fault)

    def _check_run(self, run: str) -> list[Alert]:
        try:
            if run not in self._watches:
                self._watches[run] = self._start(run)
            if (watch := self._watches[run]) is None:
                return []
            watch.read()
            health = watch.run.health()
        except ValueError as error:  # A newer runfold stored it. The other runs still count.
            log.warning("runfold: run %r is not watched: %s", run, error)
            self._watches[run] = None
            return []
        return list(watch.alerts(health, self._clock()))

    def _start(self, run: str) -> _WatchedRun | None:
        rules = [rule for rule in self.rules if Patterns(rule.runs).matches(run)]
        if not rules:
            return None
        stored, back, is_dormant = self._source.run(run), None, False
        if self._old_runs and run in self._old_runs:
            is_dormant = _is_over(stored.health())
            lasting = [r.for_iterations for r in rules if isinstance(r, Straggler | Threshold)]
            back = 0 if is_dormant else max(lasting, default=1)
        return _WatchedRun(rules, stored, ResultFeed(stored, back), is_dormant, self._clock)

    def _forget(self, run: str) -> list[Alert]:
        if self._old_runs:
            self._old_runs.discard(run)
        if (watch := self._watches.pop(run)) is None:
            return []
        return [each for _, alarm in watch.checks for each in alarm.clear("the run was removed")]

    def _note_fault(self, fault: str | None) -> list[Alert]:
        now = self._clock()
        if fault is None:
            self._failing_since = None
            return self._outage_alarm.clear("Redis is back")
        if self._failing_since is None:
            self._failing_since = now
        if now < self._failing_since + _OUTAGE_S:
            return []
        return self._outage_alarm.update({WHOLE: f"{fault}, so rules can't be checked"}, now)
