"""Where in a run to look for NaNs and for workers that differ, so that no reader scans it all.

It only says where they *may* be, and a reader checks the results there. So nothing ever has to be
taken out: it stays true through revisions, resumes and removals, and for every attempt.
"""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field

from runfold.core.stored.records import Packable, Texts

TROUBLES_FIELD = "troubles"  # Of the run's `meta` hash.
NONFINITE, DIFFERS = ":nonfinite_workers", ":differs"
NONFINITE_TEXTS = frozenset({"nan", "inf", "-inf"})
MOST_KEYS = 1_000  # Of each kind.

_MOST_STRETCHES = 8
_STRIDE = 64  # A stretch ends on a multiple, so a lasting trouble seldom changes the record.

Stretches = list[list[int]]  # Each a start and a stop. They are in order, and apart.


@dataclass(slots=True)
class Troubles(Packable):
    """By key, the stretches of iterations that hold all of its troubles."""

    known_from: int  # Earlier results were published by a release that kept no such record.
    nonfinite: dict[str, Stretches] = field(default_factory=dict)
    differing: dict[str, Stretches] = field(default_factory=dict)

    def note(self, iteration: int, metrics: Texts) -> bool:
        """Whether this result has changed the record."""
        has_changed = False
        for by_key, key in self._troubled(metrics):
            if key in by_key or len(by_key) < MOST_KEYS:
                has_changed |= _cover(by_key.setdefault(key, []), iteration)
        return has_changed

    def _troubled(self, metrics: Texts) -> Iterator[tuple[dict[str, Stretches], str]]:
        for key, texts in metrics.items():
            # An item is kept as it is, and a total may overflow: those have no senders.
            if NONFINITE in texts or texts.get("") in NONFINITE_TEXTS:
                yield self.nonfinite, key
            if DIFFERS in texts:
                yield self.differing, key


def _cover(stretches: Stretches, iteration: int) -> bool:
    at = bisect_right(stretches, iteration, key=lambda stretch: stretch[0])
    if at and iteration < stretches[at - 1][1]:
        return False
    stretches.insert(at, [iteration, iteration - iteration % _STRIDE + _STRIDE])
    while len(stretches) > 1:
        gap, at = min((stretches[n][0] - stretches[n - 1][1], n) for n in range(1, len(stretches)))
        if gap > 0 and len(stretches) <= _MOST_STRETCHES:
            break
        stop = stretches.pop(at)[1]
        stretches[at - 1][1] = max(stretches[at - 1][1], stop)
    return True
