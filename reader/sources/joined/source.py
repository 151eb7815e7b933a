"""A Redis server, and the histories of its runs, as one source."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from runfold.config.history import HistoryAddress
from runfold.config.settings import Settings
from runfold.history.errors import HistoryError
from runfold.reader.sources.files.source import FileSource
from runfold.reader.sources.health import ServiceHealth
from runfold.reader.sources.joined.run import JoinedRun, with_live_part
from runfold.reader.sources.joined.tiers import Tiers
from runfold.reader.sources.overview import Overview
from runfold.reader.sources.redis.source import RedisSource

_ASK_EVERY_S = 1.0

log = logging.getLogger("runfold")


class JoinedSource:
    """A `RunSource`. Runs that Redis has lost are in the reader's `history`, or an aggregator's."""

    faults = RedisSource.faults  # A HistoryError is an OSError, and so among them.

    def __init__(self, settings: Settings) -> None:
        self.place = settings.place
        self._settings = settings
        self._live = RedisSource(settings)
        self._own = self._home = settings.history_address
        self._ask_at = -math.inf
        self._histories: dict[HistoryAddress, FileSource] = {}
        self._listing_fault = ""

    def explain(self, fault: BaseException) -> str:
        return str(fault) if isinstance(fault, HistoryError) else self._live.explain(fault)

    def may_pass(self, fault: BaseException) -> bool:
        return fault.may_pass if isinstance(fault, HistoryError) else self._live.may_pass(fault)

    def check(self) -> None:
        self._live.check()

    def run_names(self, within_s: float | None = None) -> list[str]:
        """A history that is away must not hide the runs that are live, so that only warns."""
        names = self._live.run_names(within_s)
        return names if within_s is not None else list(dict.fromkeys(names + self._saved_names()))

    def has_run(self, name: str) -> bool:
        if self._live.has_run(name):
            return True
        return bool((home := self._find_home()) and self._at(home).has_run(name))

    def run(self, name: str, attempt: int | None = None) -> JoinedRun:
        live = self._live.run(name)
        tiers = Tiers(live, lambda address: self._at(address).run(name), self._own, self._find_home)
        return JoinedRun(self, live, tiers, attempt)

    def overviews(self, names: Sequence[str]) -> Iterator[tuple[str, Overview | ValueError]]:
        found = dict(self._live.overviews(names))
        lacking = {n: o for n, o in found.items() if isinstance(o, Overview) and not o.is_stored}
        if lacking and (home := self._find_home()):
            for name, saved in self._at(home).overviews(list(lacking)):
                if isinstance(saved, ValueError):
                    found[name] = saved
                elif saved.is_stored:
                    health = with_live_part(saved.health, lacking[name].health)
                    found[name] = saved._replace(health=health)
        return iter(found.items())

    def service_health(self) -> ServiceHealth:
        self._saved_names()
        return replace(self._live.service_health(), history_fault=self._listing_fault)

    def close(self) -> None:
        self._live.close()

    def _saved_names(self) -> list[str]:
        try:
            names = self._at(home).run_names() if (home := self._find_home()) else []
        except HistoryError as error:
            if str(error) != self._listing_fault:
                log.warning("runfold: %s; runs that Redis lacks are not listed", error)
            self._listing_fault = str(error)
            return []
        self._listing_fault = ""
        return names

    def _find_home(self) -> HistoryAddress | None:
        """Where to look for a run that Redis lacks."""
        if self._home is None and time.monotonic() >= self._ask_at:
            self._home = self._live.announced_history()
            self._ask_at = time.monotonic() + _ASK_EVERY_S
        return self._home

    def _at(self, address: HistoryAddress) -> FileSource:
        if address not in self._histories:
            self._histories[address] = FileSource(address, self._settings)
        return self._histories[address]
