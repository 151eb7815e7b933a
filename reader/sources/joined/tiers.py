"""One run's way to its history."""

import logging
from collections.abc import Callable

from runfold.config.history import HistoryAddress
from runfold.history.errors import Cause, HistoryError
from runfold.history.reading import RunHistory
from runfold.reader.sources.files.run import FileRun
from runfold.reader.sources.redis.run import RedisRun
from runfold.reader.sources.redis.tiers import Split
from runfold.reader.sources.values import Span

log = logging.getLogger("runfold")


class Tiers:
    """Knows where the history is, and makes sure that it has all that Redis says it has."""

    def __init__(
        self,
        live: RedisRun,
        open_run: Callable[[HistoryAddress], FileRun],
        own: HistoryAddress | None,
        find_home: Callable[[], HistoryAddress | None],
    ) -> None:
        """`own` is the reader's setting `history`. `find_home` is for a run that names none."""
        self._live = live
        self._open_run = open_run
        self._own = self._address = own
        self._find_home = find_home
        self._opened: tuple[HistoryAddress, FileRun] | None = None
        self._warned = ""

    @property
    def is_history_known(self) -> bool:
        return bool(self._address or self._find_home())

    def split(self, span: Span, with_unsaved: bool = False) -> Split:
        """Read it after Redis's results, and before the history's."""
        split = self._live.split(span, with_unsaved)
        if split.mark and not self._own:  # It is remembered, in case Redis is wiped in mid-read.
            self._address = HistoryAddress.parse(split.mark.url)
        return split

    def whole(self) -> FileRun | None:
        """A run that Redis lacks, if a history that is known has it."""
        address = self._address or self._find_home()
        run = self._at(address) if address else None
        return run if run and run.refresh().serial else None

    def files(self, split: Split) -> RunHistory | None:
        """None if the run has no history. Raises if it has one that can't be read."""
        if not split.has_state:
            return run.files if (run := self.whole()) else None
        if not (split.mark and split.mark.serial and self._address):
            return None
        run = self._at(self._address)
        try:
            run.refresh()
            run.files.require(split.mark)
        except HistoryError as error:
            if error.cause is not Cause.MISSING or error.detail:
                raise
            remedy = "set `history` to where the run's history is from here"
            raise HistoryError(error.where, error.cause, remedy) from None
        return run.files

    def note_detour(self, error: HistoryError) -> None:
        if str(error) != self._warned:
            self._warned = str(error)
            log.warning("runfold: %s; reading from Redis, which is slower", error)

    def _at(self, address: HistoryAddress) -> FileRun:
        if self._opened is None or self._opened[0] != address:
            self._opened = address, self._open_run(address)
        return self._opened[1]
