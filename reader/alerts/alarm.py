"""A problem that comes and goes, turned into one message for each. Pure."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from runfold.config.alerts import Rule, Threshold
from runfold.reader.wording import some_of

WHOLE = ""  # The subject of a problem that is no one key's or worker's.


@dataclass(frozen=True)
class Alert:
    """One message: that a rule has started firing, or has cleared."""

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
    """Of one rule in one run. Each subject, such as a key, fires and clears by itself.

    One clears only after `clear_after_s` without its problem, so that a flicker is one alert.
    Those that change in the same update share a message.
    """

    def __init__(self, rule: str, run: str | None, clear_after_s: float) -> None:
        self._rule, self._run, self._clear_after_s = rule, run, clear_after_s
        self._firing: dict[str, str] = {}  # Each subject, with the problem that fired it.
        self._well_since: dict[str, float] = {}

    @property
    def is_firing(self) -> bool:
        return bool(self._firing)

    def update(self, problems: Mapping[str, str], now: float) -> list[Alert]:
        self._well_since = {
            subject: self._well_since.get(subject, now)
            for subject in self._firing
            if subject not in problems
        }
        over = [
            self._firing.pop(subject)
            for subject, since in self._well_since.items()
            if now >= since + self._clear_after_s
        ]
        new = {subject: text for subject, text in problems.items() if subject not in self._firing}
        self._firing |= new
        alerts = [self._alert("firing", _joined(new.values()))] if new else []
        if over:
            rest = f"; {len(self._firing):,} more still firing" if self._firing else ""
            alerts.append(self._alert("cleared", f"it is over (was: {_joined(over)}){rest}"))
        self._well_since = {s: since for s, since in self._well_since.items() if s in self._firing}
        return alerts

    def clear(self, why: str) -> list[Alert]:
        was_firing, self._firing, self._well_since = self.is_firing, {}, {}
        return [self._alert("cleared", why)] if was_firing else []

    def _alert(self, state: Literal["firing", "cleared"], detail: str) -> Alert:
        return Alert(state, self._rule, self._run, detail)


def _joined(problems: Iterable[str]) -> str:
    return some_of(list(dict.fromkeys(problems)), most=3, joint="; ")
