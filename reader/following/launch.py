"""Which runs a launched command writes to, whatever names its script gives them."""

import math
import time
from contextlib import suppress

from runfold.core.names import is_launch_of, run_name
from runfold.reader.sources.interface import RunSource

_FIRST_SNAPSHOT_S = 2.0  # A worker lists its run, and sends its launch id within this time.
_LOOK_AGAIN_S = 1.0  # At a run that seemed to be somebody else's.


class LaunchRuns:
    """Finds the runs whose workers have this launch's id, among those that become active."""

    def __init__(self, source: RunSource, launch: str, known: str) -> None:
        self.names = [known]  # In the order in which they were found.
        self._source = source
        self._launch = launch
        self._began_at = self._looked_at = time.monotonic()
        self._others: dict[str, float] = {}  # Each with when it was last looked at.

    @property
    def others(self) -> list[str]:
        """The runs that were active meanwhile, under another launch id or none."""
        return list(self._others)

    def look(self, is_last: bool = False) -> None:
        """Adds to `names`. The last look goes over all the time since the launch once more."""
        now = time.monotonic()
        since = self._began_at if is_last else self._looked_at - _FIRST_SNAPSHOT_S
        for name in reversed(self._source.run_names(within_s=now - since)):
            is_due = is_last or now >= self._others.get(name, -math.inf) + _LOOK_AGAIN_S
            if is_due and name not in self.names:
                with suppress(ValueError):  # No worker of this release can have written it.
                    self._sort(run_name(name), now)
        self._looked_at = now

    def _sort(self, name: str, now: float) -> None:
        launches = self._source.run(name).launches()
        if any(is_launch_of(self._launch, each) for each in launches):
            self._others.pop(name, None)
            self.names.append(name)
        elif launches or name in self._others:
            self._others[name] = now
        else:  # Its first snapshot may be just about to arrive.
            self._others[name] = -math.inf
