"""The rules of docs/time.md for restarts, applied by brute force to what truly happened.

It is told which processes make a start, and their true times. runfold has to work those out.
"""

from dataclasses import dataclass, field
from statistics import fmean

LONGEST_UNHEARD_S = 30


@dataclass
class Life:
    """One process."""

    worker: str
    began: float
    resume_from: int | None
    came_back: bool = False
    closed: bool = False
    flushes: list = field(default_factory=list)  # Each an iteration, a time and the values.


@dataclass(eq=False)
class TrueStart:
    script: str
    size: int | None
    lives: list = field(default_factory=list)
    guests: list = field(default_factory=list)  # Each an iteration and the values.

    def cells(self):
        """Iteration → key → each worker's value, of which a later process's stands."""
        found = {}
        for life in self.lives:
            for iteration, _, values in life.flushes:
                for key, value in values.items():
                    found.setdefault(iteration, {}).setdefault(key, {})[life.worker] = value
        for number, (iteration, values) in enumerate(self.guests):
            for key, value in values.items():
                found[iteration].setdefault(key, {})[number] = value
        return found

    def fork_point(self):
        """Rule 1."""
        ranks = [life for life in self.lives if not life.came_back]
        stated = [life.resume_from for life in ranks if life.resume_from is not None]
        if len({life.resume_from for life in ranks}) == 1:
            return ranks[0].resume_from
        firsts = [life.flushes[0][0] for life in ranks if life.flushes]
        points = [max([n for n in stated if n < first], default=first - 1) for first in firsts]
        return min(points, default=max(stated))

    def can_have_written(self, checkpoint, next_began):
        """Rule 3."""
        lives = [life for life in self.lives if life.flushes]
        life = max(lives, key=lambda each: (each.flushes[-1][0], len(each.flushes)))
        (first, first_at, _), (last, last_at, _) = life.flushes[0], life.flushes[-1]
        if last > first:
            interval, pace = (
                (last - first) / (len(life.flushes) - 1),
                (last - first) / (last_at - first_at),
            )
        else:
            interval = 1 if life.resume_from is None else max(first - life.resume_from, 1)
            pace = interval / (first_at - life.began)
        unheard_s = 0 if life.closed else min(next_began - last_at, LONGEST_UNHEARD_S)
        return checkpoint < last + max(interval, pace * unheard_s)


@dataclass
class TrueAttempt:
    shown: dict  # Start → the last iteration of it that counts, in order of time.
    said: set = field(default_factory=set)


def attempts_of(starts):
    attempts = [TrueAttempt({})]
    for start in starts:
        newest, kept = attempts[-1].shown, start.fork_point()
        repeats = [
            (iteration, other)
            for other, last in newest.items()
            for iteration in start.cells().keys() & other.cells().keys()
            if other.script == start.script and iteration <= last
        ]
        if start is starts[0]:
            pass
        elif kept is not None:
            parent = _parent(attempts, start, kept)
            attempts.append(TrueAttempt({s: min(n, kept) for s, n in parent.shown.items()}))
            if parent is not attempts[-2]:
                attempts[-1].said.add("goes on from attempt")
        elif repeats:  # Rule 2.
            kept, hidden = min(start.cells()) - 1, {other for _, other in repeats}
            is_loop = any(len(life.flushes) > 1 for other in hidden for life in other.lives)
            legs = [s for s in newest if is_loop or s.fork_point() is not None]
            hidden |= {s for s in legs if s.script == start.script}
            shown = {s: min(n, kept) if s in hidden else n for s, n in newest.items()}
            attempts.append(TrueAttempt(shown, {"begins a new attempt"}))
        if len({life.resume_from for life in start.lives if not life.came_back}) > 1:
            attempts[-1].said.add("disagree on resume_from")
        attempts[-1].shown[start] = float("inf")
    return attempts


def _parent(attempts, start, kept):
    writers = [(a, s, last) for a in attempts for s, last in a.shown.items() if s.cells()]
    if kept < 0 or not writers:
        return attempts[-1]
    began = start.lives[0].began
    able = [(a, s) for a, s, last in writers if kept <= last and s.can_have_written(kept, began)]
    alike = [(a, s) for a, s in able if s.script == start.script or not start.cells()]
    if able:
        return (alike or able)[-1][0]
    return max(reversed(writers), key=lambda each: min(max(each[1].cells()), each[2], kept))[0]


def hidden_iterations(attempts, number):
    """Those in which an attempt's own starts have values that the last attempt does not show."""
    earlier = {start for attempt in attempts[:number] for start in attempt.shown}
    own, shown = attempts[number].shown.keys() - earlier, attempts[-1].shown
    return {n for start in own for n in start.cells() if n > shown.get(start, -1)}


def cells_of(attempt):
    cells = {}
    for start, last in attempt.shown.items():
        for iteration, keys in start.cells().items():
            if iteration <= last:
                cells.setdefault(iteration, {}).update(keys)  # Rule 4.
    return cells


def results_of(attempt):
    """Iteration → key → value. `v` is a mean, `steps` a lifetime sum, and the others are sums."""
    results, total = {}, None
    for iteration, keys in sorted(cells_of(attempt).items()):
        result = {k: (fmean if k == "v" else sum)(own.values()) for k, own in keys.items()}
        if "steps" in result:
            total = (total or 0) + result["steps"]
        results[iteration] = result if total is None else result | {"steps": total}
    return results
