"""Who takes longer than the others, and where: by timers, and by stack samples. Pure."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import median

import numpy as np

from runfold.core.stacks import CodePlace, may_name_a_wait, names_a_chore, names_a_wait
from runfold.core.stored.reports import Profile
from runfold.reader.findings.situation import Situation, Timings

_SLOW_RATIO = 1.5
FEWEST_ITERATIONS = 5
# A worker that doubles a timer of microseconds, or a sliver of the step, holds nobody up.
_LEAST_EXCESS_S, _LEAST_SHARE_OF_LONGEST = 0.001, 0.05
_CHANCE = 0.002  # That uneven steps alone make anybody look slow.

_LEAST_SHARE_OF_STEP = 0.25  # That the others wait for it.
_FEWEST_SAMPLES = 15
_SIGMAS = 4.0
_PACE_RATIO = 2.0

place_in = lru_cache(4096)(CodePlace.from_text)


@dataclass(frozen=True)
class Lag:
    """How much longer one worker takes than the others do."""

    worker: str
    own_s: float
    others_s: float
    key: str = ""  # The timer; if there is none, the times are of a step's work.
    step_share: float = 0.0  # For samples: how much of a step its delay is.

    @property
    def excess_s(self) -> float:
        return self.own_s - self.others_s

    @property
    def ratio(self) -> float:
        return self.own_s / self.others_s if self.others_s > 0 else math.inf


def lags(situation: Situation, profiles: Mapping[str, Profile]) -> list[Lag]:
    """At most one for each worker. A timer's is the more exact."""
    by_samples = _waited_for(profiles) or _off_the_pace(profiles)
    found = {each.worker: each for each in by_samples}
    least_waiting = min((profiles[worker].waiting for worker in found), default=math.inf)
    for lag in _by_timers(situation.timings, profiles):
        profile = profiles.get(lag.worker)
        waits_more = profile and profile.waiting > least_waiting + _LEAST_SHARE_OF_STEP
        if lag.worker in found or not waits_more:
            found[lag.worker] = lag
    return list(found.values())


# Timers


def _by_timers(timings: Timings, profiles: Mapping[str, Profile]) -> list[Lag]:
    usual = {key: _usual_seconds(timings, key) for key in timings.seconds}
    longest_s = max((min(each.values()) for each in usual.values() if each), default=0.0)
    least_s = max(_LEAST_EXCESS_S, _LEAST_SHARE_OF_LONGEST * longest_s)
    found = [lag for key in usual for lag in _outliers(timings, key, usual[key])]
    found = [
        lag
        for lag in (*found, *_always_slowest(timings))
        if lag.excess_s >= least_s
        and not (names_a_chore(lag.key) or _is_a_wait(lag.key, profiles.get(lag.worker)))
    ]
    if len({lag.worker for lag in found}) == len({w for each in usual.values() for w in each}):
        return []  # If each is slow at something, some only wait, and nothing shows who.
    # Of timers that lie inside each other, the innermost has the highest ratio.
    most_s = {lag.worker: lag.excess_s for lag in sorted(found, key=lambda lag: lag.excess_s)}
    large = [lag for lag in found if lag.excess_s >= most_s[lag.worker] / 2]
    return list({lag.worker: lag for lag in sorted(large, key=lambda lag: lag.ratio)}.values())


def _usual_seconds(timings: Timings, key: str) -> dict[str, float]:
    """Medians, so that one pause makes no straggler, of those who have the key most of the time."""
    fewest = max(FEWEST_ITERATIONS, len(timings.iterations) // 2)
    own = {w: [s for s in each if s is not None] for w, each in timings.seconds[key].items()}
    return {worker: median(values) for worker, values in own.items() if len(values) >= fewest}


def _outliers(timings: Timings, key: str, usual: Mapping[str, float]) -> Iterator[Lag]:
    """Up to half of the workers, each against the others and never against itself."""
    if len(usual) < 2:
        return
    faster_s = median(sorted(usual.values())[: (len(usual) + 1) // 2])
    slow = {worker for worker, seconds in usual.items() if seconds > _SLOW_RATIO * faster_s}
    # In a backward pass or the like, the many who are slow may be waiting for the few.
    if not slow or 2 * len(slow) + may_name_a_wait(key) > len(usual):
        return
    rows = {worker: np.array(timings.seconds[key][worker], float) for worker in usual}
    others = np.array([row for worker, row in rows.items() if worker not in slow])
    others_s = median(seconds for worker, seconds in usual.items() if worker not in slow)
    known = (column[~np.isnan(column)] for column in others.T)
    typical = np.array([np.median(each) if len(each) else np.nan for each in known])
    for worker in sorted(slow):
        both = ~np.isnan(rows[worker] + typical)
        own, theirs = rows[worker][both], typical[both]
        if len(own) < FEWEST_ITERATIONS or usual[worker] < _SLOW_RATIO * others_s:
            continue
        chance = _chance_of(int((own > 1.2 * theirs).sum()), len(own))
        is_far_apart = own.min() > _SLOW_RATIO * theirs.max()
        if is_far_apart or chance * len(usual) * len(timings.seconds) < _CHANCE:
            yield Lag(worker, usual[worker], others_s, key)


def _chance_of(heads: int, tosses: int) -> float:
    return sum(math.comb(tosses, count) for count in range(heads, tosses + 1)) / (1 << tosses)


def _always_slowest(timings: Timings) -> Iterator[Lag]:
    """Of too many workers to read each one's values, a result still names the slowest."""
    for key, rows in timings.slowest.items():
        if key not in timings.seconds and len(rows) >= FEWEST_ITERATIONS:
            [(worker, count)] = Counter(row.worker for row in rows).most_common(1)
            skew, usual_s = median(r.skew for r in rows), median(r.mean_s for r in rows)
            if count >= 0.8 * len(rows) and skew >= _SLOW_RATIO:
                yield Lag(worker, skew * usual_s, usual_s, key)


def _is_a_wait(key: str, profile: Profile | None) -> bool:
    if names_a_wait(key) or profile is None:
        return names_a_wait(key)
    inside = [
        (p, share) for text, share in profile.places.items() if (p := place_in(text)).timer == key
    ]
    return sum(share if place.waits_in else -share for place, share in inside) > 0


def waiting_timer(timings: Timings, lag: Lag) -> str | None:
    """The timer in which the others spend what this worker loses."""
    gaps = {}
    for key in timings.seconds:
        usual = _usual_seconds(timings, key)
        if (own_s := usual.pop(lag.worker, None)) is not None and usual:
            gaps[key] = max(usual.values()) - own_s
    wide = [key for key, gap_s in gaps.items() if gap_s >= lag.excess_s / 2]
    return max(wide, key=gaps.__getitem__, default=None)


# Samples


def _waited_for(profiles: Mapping[str, Profile]) -> list[Lag]:
    """In step with each other, all take equally long, and the slow are those who seldom wait."""
    known = {w: each for w, each in profiles.items() if _evidence(each) >= _FEWEST_SAMPLES}
    if len(known) < 2:
        return []
    began = median(each.first for each in known.values())
    known = {worker: each for worker, each in known.items() if each.last >= began}
    # One who is surely among the waiting, even if most are slow.
    other = sorted(known.values(), key=lambda each: -each.waiting)[(len(known) - 1) // 4]
    others_busy, sigmas = 1 - other.waiting, _SIGMAS + math.log10(len(known)) / 2
    least_busy = max(others_busy + _LEAST_SHARE_OF_STEP, _SLOW_RATIO * others_busy)
    found = []
    for worker, own in known.items():
        if (busy := 1 - own.waiting) < least_busy:
            continue
        busy -= sum(_chores_of_its_own(own, other).values())
        noise = math.sqrt(_variance(own) + _variance(other))
        if busy >= max(least_busy, others_busy + sigmas * noise):
            share = busy - others_busy
            found.append(Lag(worker, busy * own.step_s, others_busy * own.step_s, "", share))
    return found


def _off_the_pace(profiles: Mapping[str, Profile]) -> list[Lag]:
    """Of workers that don't wait for each other, those whose steps take longer in the same code."""
    known = {w: each for w, each in profiles.items() if each.steps >= 8 and each.samples >= 5}
    if len(known) < 2:
        return []
    other = sorted(known.values(), key=lambda each: each.step_s)[(len(known) - 1) // 2]
    found = []
    for worker, own in known.items():
        if own.step_s < _PACE_RATIO * other.step_s or own.samples < _FEWEST_SAMPLES:
            continue
        least_ratio = math.exp(_SIGMAS * 0.9 / math.sqrt(min(own.steps, other.steps)))
        if (
            own.step_s >= least_ratio * other.step_s
            and own.waiting < 0.5
            and _functions(own) & _functions(other)
            and not _chores_of_its_own(own, other)
        ):
            found.append(Lag(worker, own.step_s, other.step_s, "", 1 - other.step_s / own.step_s))
    return found


def _evidence(profile: Profile) -> int:
    """Samples from one step are much alike, so many count for little more than two."""
    return min(profile.samples, 2 * profile.steps)


def _variance(profile: Profile) -> float:
    return max(0.08, profile.waiting * (1 - profile.waiting)) / _evidence(profile)


def _functions(profile: Profile) -> set[tuple[str, str]]:
    return {(place.file, place.function) for place in map(place_in, profile.places)}


def _chores_of_its_own(own: Profile, other: Profile) -> dict[CodePlace, float]:
    shared = {"", *(place_in(text).chore for text in other.places)}
    places = ((place_in(text), share) for text, share in own.places.items())
    return {
        place: share for place, share in places if not (place.chore in shared or place.waits_in)
    }


def busiest_place(own: Profile, others: Sequence[Profile], timer: str = "") -> CodePlace | None:
    """Where it works most beyond what the others do; if a timer is given, inside that."""
    extra = {
        place: share - sum(each.places.get(text, 0.0) for each in others) / max(1, len(others))
        for text, share in own.places.items()
        if not (place := place_in(text)).waits_in and timer in ("", place.timer)
    }
    return max(extra, key=extra.__getitem__, default=None)


def waiting_place(profile: Profile) -> CodePlace | None:
    """Where it waits, if it does so for a good part of each step."""
    if profile.waiting < _LEAST_SHARE_OF_STEP:
        return None
    waits = {place: s for text, s in profile.places.items() if (place := place_in(text)).waits_in}
    return max(waits, key=waits.__getitem__, default=None)
