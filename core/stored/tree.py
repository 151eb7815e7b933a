"""A run's tree of attempts, as it is stored. `aggregator/run/attempts` decides it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from runfold.core.stored.records import Packable

# What an attempt shows: a start's number → the last iteration at which its layers count.
View = Mapping[int, float]


@dataclass(slots=True)
class Start(Packable):
    """The processes that were launched together, or have joined them since."""

    attempt: int
    began: float
    world_size: int | None = None
    warnings: list[str] = field(default_factory=list)  # What was guessed or overruled.


@dataclass(slots=True)
class Attempt(Packable):
    """A start that forked, and the later ones that only went on from it."""

    parent: int | None = None
    kept: int | None = None  # The fork point: the last iteration that it inherits in full.
    hides: list[int] | None = None  # The starts that it hides past there. None: all of them.
    config: str | None = None  # The field of `meta` that holds its config.

    def inherited(self, parents: View) -> dict[int, float]:
        """What it shows of its parent's view."""
        assert self.kept is not None
        return {
            start: min(last, self.kept) if self.hides is None or start in self.hides else last
            for start, last in parents.items()
        }


@dataclass(slots=True)
class Tree(Packable):
    """Both lists are in order of time. The run as it stands is the last attempt."""

    attempts: list[Attempt] = field(default_factory=lambda: [Attempt()])
    starts: list[Start] = field(default_factory=list)

    @classmethod
    def from_list(cls, values: list[Any]) -> Self:
        return cls(list(map(Attempt.from_list, values[0])), list(map(Start.from_list, values[1])))

    @property
    def current(self) -> int:
        return len(self.attempts) - 1

    def attempt_of(self, start: int) -> int:
        """Until a worker joins, guests' values count as start 0's."""
        return self.starts[start].attempt if self.starts else 0

    def view(self, attempt: int) -> View:
        own: dict[int, list[int]] = {0: [0]}
        for number, start in enumerate(self.starts):
            own.setdefault(start.attempt, []).append(number)
        line = [attempt]
        while (parent := self.attempts[line[-1]].parent) is not None:
            line.append(parent)
        view: dict[int, float] = {}
        for number in reversed(line):
            view = self.attempts[number].inherited(view) if view else {}
            view.update(dict.fromkeys(own.get(number, ()), math.inf))
        return view
