"""Telling a mistyped run or key from one that has nothing to show."""

import logging
from collections.abc import Iterable

from runfold.core.fields import base_key
from runfold.reader.sources.interface import StoredRun
from runfold.reader.wording import did_you_mean

log = logging.getLogger("runfold")


class TypoWarner:
    """For reads that came back empty. It warns once of each name, as a program may be polling."""

    def __init__(self, run: StoredRun) -> None:
        self._run = run
        self._is_run_checked = False
        self._checked_keys: set[str] = set()
        self._warnings: set[str] = set()

    def warn_once(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            log.warning("runfold: %s", text)

    def absence(self) -> str:
        """That there is no such run, with those that may have been meant; empty if there is."""
        source, name = self._run.source, self._run.name
        if source.has_run(name):
            return ""
        return _with_hint(f"there is no run {name!r} on {source.place}", name, source.run_names())

    def check_run(self) -> None:
        if not self._is_run_checked:
            if absence := self.absence():
                self._run.source.check()  # A history that is not mounted is no empty one.
                log.warning("runfold: %s", absence)
            self._is_run_checked = True

    def check_keys(self, keys: Iterable[str]) -> None:
        """`latest` has every key that the run has. Some derived fields come and go."""
        unchecked = set(keys) - self._checked_keys
        if not unchecked:
            return
        if (latest := self._run.latest()) is None:
            self.check_run()
            return
        self._checked_keys |= unchecked
        names = [field for field in latest if base_key(field) == field]
        for key in sorted(unchecked):
            if key not in latest and base_key(key) not in latest:
                problem = f"run {self._run.name!r} has no key {key!r} so far"
                log.warning("runfold: %s", _with_hint(problem, key, names))


def _with_hint(problem: str, typed: str, names: list[str]) -> str:
    return f"{problem}; {hint}" if (hint := did_you_mean(typed, names)) else problem
