"""A problem that comes and goes, turned into one message for each. Pure."""

from dataclasses import dataclass
from typing import Literal

from runfold.config.alerts import Rule, Threshold


@dataclass(frozen=True)
class Alert:
    state: Literal["firing", "cleared"]
    rule: str
    run: str | None  # None where it concerns all runs.
    detail: str

    def __str__(self) -> str:
        where = "" if self.run is None else f" in run {self.run}"
        return f"{self.state.upper()} {self.rule}{where}: {self.detail}"


def rule_name(rule: Rule) -> str:
    return rule.name or (f"threshold on {rule.field}" if isinstance(rule, Threshold) else rule.when)


class Alarm:
    """Clears only after `clear_after_s` without the problem, so that a flicker is one alert."""

    def __init__(self, rule: str, run: str | None, clear_after_s: float) -> None:
        self._rule, self._run, self._clear_after_s = rule, run, clear_after_s
        self._problem: str | None = None  # The one that fired it.
        self._well_since: float | None = None

    @property
    def is_firing(self) -> bool:
        return self._problem is not None

    def update(self, problem: str | None, now: float) -> list[Alert]:
        if problem is not None:
            self._well_since = None
            if self.is_firing:
                return []
            self._problem = problem
            return [Alert("firing", self._rule, self._run, problem)]
        if self._well_since is None:
            self._well_since = now
        is_over = now >= self._well_since + self._clear_after_s
        return self.clear(f"it is over (was: {self._problem})") if is_over else []

    def clear(self, why: str) -> list[Alert]:
        was_firing, self._problem = self.is_firing, None
        return [Alert("cleared", self._rule, self._run, why)] if was_firing else []
