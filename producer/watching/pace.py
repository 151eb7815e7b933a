"""A worker's progress: its rhythm, the pauses that it has made, and where it is now. Pure."""

from collections import Counter, deque

from runfold.core.stored.reports import ANYWHERE
from runfold.producer.watching.frames import NO_STACK, CallStack

_GAPS = 64
_FLUSHES_FOR_A_RHYTHM, _GAPS_FOR_A_RHYTHM = 3, 20
_SHORTEST_PAUSE_S = 1.0
_PAUSES = 12
_SPOTS_OF_A_PAUSE = 64
_RECENT_SAMPLES = 50
_STILL_SHARE = 0.9  # A stack that waits in a loop of sleeps is now and then seen between two.


class Pace:
    """Progress is anything logged or flushed. Times are monotonic."""

    def __init__(self, began: float) -> None:
        self.progressed_at = began
        self.pauses: dict[str, float] = {}
        self._gaps: deque[float] = deque(maxlen=_GAPS)
        self._has_begun = False
        self._flushes = 0
        self._recent: deque[CallStack] = deque(maxlen=_RECENT_SAMPLES)  # Since the last progress.
        self._spots: Counter[str] = Counter()  # Of all the samples since then.
        self._last = NO_STACK

    def note_progress(self, at: float, is_flush: bool = False) -> None:
        gap_s = max(0.0, at - self.progressed_at)
        if gap_s >= _SHORTEST_PAUSE_S:
            # Starting up says less about what is usual than a pause in mid-run does.
            self._note_pause(gap_s if self._flushes else gap_s / 2)
        if self._has_begun:
            self._gaps.append(gap_s)
        self.progressed_at += gap_s
        self._has_begun = True
        self._flushes += is_flush
        self._recent.clear()
        self._spots.clear()

    def note_sample(self, stack: CallStack) -> None:
        self._last = stack
        self._recent.append(stack)
        spot = stack.place.spot if stack.place else ANYWHERE
        if spot in self._spots or len(self._spots) < _SPOTS_OF_A_PAUSE:
            self._spots[spot] += 1

    def rhythm_s(self) -> float | None:
        if self._flushes < _FLUSHES_FOR_A_RHYTHM and len(self._gaps) < _GAPS_FOR_A_RHYTHM:
            return None
        return sorted(self._gaps)[int(0.9 * (len(self._gaps) - 1))]

    def whereabouts(self) -> tuple[str, bool]:
        """Its commonest stack of late, and whether it has had many others."""
        if not self._recent:
            return self._last.text, False
        [(text, count)] = Counter(each.text for each in self._recent).most_common(1)
        return text, count < _STILL_SHARE * len(self._recent)

    def _note_pause(self, seconds: float) -> None:
        total = self._spots.total()
        for spot in (ANYWHERE, *(spot for spot, n in self._spots.items() if n >= total / 10)):
            self.pauses[spot] = max(round(seconds, 1), self.pauses.get(spot, 0.0))
        self.pauses = dict(Counter(self.pauses).most_common(_PAUSES))
