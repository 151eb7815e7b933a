"""Which iterations to seal. Pure."""

import math
from collections.abc import Callable, Iterator, Sequence

from runfold.aggregator.run.windows import Unsealed
from runfold.config.settings import Settings
from runfold.core.limits import MIB

_SLACK = 0.95  # Sealing goes a little under the limit, so that it is not needed at every step.
_GRACE_BYTES = 64 * MIB


class Retention:
    """Knows when the oldest unsealed iteration was published."""

    def __init__(self, settings: Settings, oldest: float | None) -> None:
        self._settings = settings
        self._oldest = oldest
        self._newest = 0.0

    @property
    def next_seal(self) -> float:
        return math.inf if self._oldest is None else self._oldest + self._settings.seal_after_s

    def stamp(self, now: float) -> float:
        """The time of a publication. They rise strictly, so that one step's are sealed in order."""
        self._newest = max(now, self._newest + 1e-6)
        if self._oldest is None:
            self._oldest = now
        return self._newest

    def is_over_size(self, held_bytes: int) -> bool:
        return self._oldest is not None and held_bytes > self._settings.seal_bytes

    def can_wait(self, held_bytes: int) -> bool:
        """Whether there is room to put off sealing that is due."""
        return held_bytes <= self._settings.seal_bytes + _GRACE_BYTES

    def batches(
        self,
        read_page: Callable[[int], Sequence[Unsealed]],
        held_bytes: int,
        now: float,
        may_seal: Callable[[int], bool],
        is_urgent: bool,
    ) -> Iterator[list[Unsealed]]:
        """What is old, then the oldest while the run is too large, or if it `is_urgent`, half.

        `read_page` gives the oldest after so many. Each batch must be committed before the next.
        """
        target = _SLACK * self._settings.seal_bytes if self.is_over_size(held_bytes) else math.inf
        if is_urgent:
            target = min(target, held_bytes / 2)
        aged = now - self._settings.seal_after_s
        spared: list[float] = []
        is_done = False
        while not is_done and (page := read_page(len(spared))):
            batch = []
            for each in page:
                is_done = each.published > aged and held_bytes <= target
                if is_done or not may_seal(each.iteration):
                    spared.append(each.published)
                    if is_done:
                        break
                else:
                    batch.append(each)
                    held_bytes -= each.size
            self._oldest = spared[0] if spared else self._oldest
            yield batch
        if not spared:
            self._oldest = None
