"""A Redis server, and the histories of its runs, as one source."""

import logging
from dataclasses import replace

from runfold.config.history import HistoryAddress
from runfold.config.settings import Settings
from runfold.history.errors import HistoryError
from runfold.reader.sources.files.source import FileSource
from runfold.reader.sources.health import ServiceHealth
from runfold.reader.sources.joined.run import JoinedRun
from runfold.reader.sources.joined.tiers import Tiers
from runfold.reader.sources.redis.source import RedisSource

log = logging.getLogger("runfold")


class JoinedSource:
    """A `RunSource`. It knows of runs that Redis has lost only through the setting `history`."""

    faults = RedisSource.faults  # A HistoryError is an OSError, and so among them.

    def __init__(self, settings: Settings) -> None:
        self.place = settings.place
        self._settings = settings
        self._live = RedisSource(settings)
        self._own = settings.history_address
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
        return self._live.has_run(name) or bool(self._own and self._at(self._own).has_run(name))

    def run(self, name: str, attempt: int | None = None) -> JoinedRun:
        live = self._live.run(name)
        tiers = Tiers(live, lambda address: self._at(address).run(name), self._own)
        return JoinedRun(self, live, tiers, attempt)

    def service_health(self) -> ServiceHealth:
        self._saved_names()
        return replace(self._live.service_health(), history_fault=self._listing_fault)

    def close(self) -> None:
        self._live.close()

    def _saved_names(self) -> list[str]:
        try:
            names = self._at(self._own).run_names() if self._own else []
        except HistoryError as error:
            if str(error) != self._listing_fault:
                log.warning("runfold: %s; runs that Redis lacks are not listed", error)
            self._listing_fault = str(error)
            return []
        self._listing_fault = ""
        return names

    def _at(self, address: HistoryAddress) -> FileSource:
        if address not in self._histories:
            self._histories[address] = FileSource(address, self._settings)
        return self._histories[address]
