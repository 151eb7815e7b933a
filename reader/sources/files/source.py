"""A history as a source of runs."""

import math
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from runfold.config.history import HistoryAddress
from runfold.config.settings import Settings
from runfold.history.errors import HistoryError
from runfold.history.folder import History
from runfold.reader.sources.files.run import FileRun
from runfold.reader.sources.health import ServiceHealth
from runfold.reader.sources.overview import Overview

_REQUESTS_AT_ONCE = 32
_LIST_STORE_EVERY_S = 10.0  # Listing costs a request for each run, and pages ask every second.


class FileSource:
    """A `RunSource`."""

    faults = (HistoryError,)

    def __init__(self, address: HistoryAddress, settings: Settings) -> None:
        self.place = str(address)
        self._history = History(address, settings.prefix)
        self._silence_s = settings.silence_s
        self._listing: list[str] | HistoryError = []
        self._list_again_at = -math.inf

    def explain(self, fault: BaseException) -> str:
        return str(fault)

    def may_pass(self, fault: BaseException) -> bool:
        return isinstance(fault, HistoryError) and fault.may_pass

    def check(self) -> None:
        self._history.check()

    def run_names(self, within_s: float | None = None) -> list[str]:
        if within_s is not None:  # No worker comes here.
            return []
        if time.monotonic() >= self._list_again_at:
            try:
                self._listing = self._history.run_names()
            except HistoryError as error:
                self._listing = error
            if self._history.address.scheme != "file":
                self._list_again_at = time.monotonic() + _LIST_STORE_EVERY_S
        if isinstance(self._listing, HistoryError):
            raise self._listing.with_traceback(None)
        return list(self._listing)

    def has_run(self, name: str) -> bool:
        return self._history.has_run(name)

    def run(self, name: str, attempt: int | None = None) -> FileRun:
        return FileRun(self, self._history, name, attempt, self._silence_s)

    def overviews(self, names: Sequence[str]) -> Iterator[tuple[str, Overview | ValueError]]:
        if self._history.address.scheme == "file":
            yield from zip(names, map(self._overview, names), strict=True)
            return
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            yield from zip(names, pool.map(self._overview, names), strict=True)

    def service_health(self) -> ServiceHealth:
        return ServiceHealth(aggregators={}, memory=[], hazards=[], is_live=False)

    def close(self) -> None:
        """It holds nothing open."""

    def _overview(self, name: str) -> Overview | ValueError:
        try:
            return self.run(name).overview()
        except ValueError as error:
            return error
