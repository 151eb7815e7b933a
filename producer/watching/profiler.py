"""Where a worker's steps spend their time, from stack samples, in a fixed amount of memory. Pure.

A sample from a long step weighs less, so that each step counts about equally. An evaluation or a
checkpoint then weighs as one step, however long it took, and only what most steps do stands out.
"""

from collections import Counter, deque
from dataclasses import replace
from statistics import median

from runfold.core.stacks import CodePlace
from runfold.core.stored.reports import Profile, merged, pack_profiles

_BLOCK_SAMPLES, _BLOCK_STEPS = 50, 5  # A block of steps is full once it has both.
_RECENT_BLOCKS = 4
_PAST_PROFILES = 12
_PLACES_OF_RECENT, _PLACES_OF_PAST, _PLACES_COUNTED = 8, 4, 256


class Profiler:
    """A step ends with each flush of a higher iteration."""

    def __init__(self) -> None:
        self.past = b""
        self._past: list[Profile] = []
        self._blocks: deque[Profile] = deque(maxlen=_RECENT_BLOCKS)
        self._durations: deque[float] = deque(maxlen=33)
        self._step_s: deque[float] = deque(maxlen=33)  # The same, for each iteration.
        self._flushed: tuple[float, int] | None = None
        self._in_step: Counter[CodePlace] = Counter()
        self._begin_block()

    def _begin_block(self) -> None:
        self._weights: dict[CodePlace, float] = {}
        self._first: int | None = None
        self._steps = 0
        self._total = self._waiting = 0.0

    def note_sample(self, place: CodePlace) -> None:
        if place in self._in_step or len(self._in_step) < _PLACES_COUNTED:
            self._in_step[place] += 1

    def note_flush(self, at: float, iteration: int) -> None:
        before = self._flushed
        if before and iteration <= before[1]:
            return
        self._flushed = at, iteration
        if before and at > before[0]:  # The first step is a warm-up.
            self._first = iteration if self._first is None else self._first
            self._steps += 1
            self._durations.append(at - before[0])
            self._step_s.append((at - before[0]) / (iteration - before[1]))
            if self._in_step:
                self._weigh(min(1.0, median(self._durations) / self._durations[-1]))
        self._in_step.clear()

    def recent(self) -> Profile | None:
        blocks = [*self._blocks, self._block()] if self._steps else list(self._blocks)
        return _trimmed(merged(blocks), _PLACES_OF_RECENT) if blocks else None

    def _weigh(self, weight: float) -> None:
        for place, count in self._in_step.items():
            self._total += weight * count
            self._waiting += weight * count if place.waits_in else 0.0
            if place in self._weights or len(self._weights) < _PLACES_COUNTED:
                self._weights[place] = self._weights.get(place, 0.0) + weight * count
        if self._total >= _BLOCK_SAMPLES and self._steps >= _BLOCK_STEPS:
            self._blocks.append(block := _trimmed(self._block(), 2 * _PLACES_OF_RECENT))
            self._add_to_past(_trimmed(block, _PLACES_OF_PAST))
            self._begin_block()

    def _block(self) -> Profile:
        assert self._first is not None and self._flushed
        total = self._total or 1.0
        return Profile(
            first=self._first,
            last=self._flushed[1],
            steps=self._steps,
            samples=round(self._total),
            step_s=median(self._step_s),
            waiting=self._waiting / total,
            places={place.as_text(): weight / total for place, weight in self._weights.items()},
        )

    def _add_to_past(self, block: Profile) -> None:
        """The two neighbours with the fewest samples become one, so that all stay about equal."""
        past = self._past
        past.append(block)
        if len(past) > _PAST_PROFILES:
            at = min(range(len(past) - 1), key=lambda at: past[at].samples + past[at + 1].samples)
            past[at : at + 2] = [_trimmed(merged(past[at : at + 2]), _PLACES_OF_PAST)]
        self.past = pack_profiles(past)


def _trimmed(profile: Profile, most: int) -> Profile:
    return replace(profile, places=dict(Counter(profile.places).most_common(most)))
