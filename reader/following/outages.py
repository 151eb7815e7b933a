"""Letting a loop that reads outlast the faults of its source."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from runfold.reader.sources.interface import RunSource

_WARN_EVERY_S = 60.0

log = logging.getLogger("runfold")


class Outages:
    """Whether a source is failing, as its last read showed."""

    def __init__(self, source: RunSource, *, warns: bool = True) -> None:
        self.fault: str | None = None  # In words.
        self._source = source
        self._quiet_until = 0.0 if warns else math.inf

    @contextmanager
    def tolerated(self) -> Iterator[None]:
        """Ends the block at a fault. The block must write no output: that raises OSError too."""
        try:
            yield
        except self._source.faults as error:
            if not self._source.may_pass(error):
                raise
            self.fault = self._source.explain(error)
            if time.monotonic() >= self._quiet_until:
                self._quiet_until = time.monotonic() + _WARN_EVERY_S
                log.warning("runfold: %s; trying again", self.fault)
            self._source.close()  # So that the next read finds the server anew, after a failover.
        else:
            self.fault = None
