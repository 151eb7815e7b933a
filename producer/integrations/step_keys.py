"""Keeps a second evaluation at one step from being averaged with the first."""

from collections.abc import Callable, Iterable
from itertools import count


class StepKeys:
    """Which keys a run has at the steps where an evaluation may yet come."""

    def __init__(self) -> None:
        self._unflushed: set[str] = set()
        self._by_step: dict[int, set[str]] = {}
        self._evaluated: set[int] = set()
        self._last_step: int | None = None

    def note(self, key: str) -> None:
        self._unflushed.add(key)

    def flushed(self, step: int) -> None:
        """Only the last step and the evaluated ones are remembered, so memory stays small."""
        self._by_step.setdefault(step, set()).update(self._unflushed)
        self._unflushed.clear()
        last, self._last_step = self._last_step, step
        if last is not None and last != step and last not in self._evaluated:
            self._by_step.pop(last, None)

    def forget_after(self, step: int) -> None:
        self._by_step = {each: keys for each, keys in self._by_step.items() if each <= step}

    def renamer(
        self, step: int, stored: Callable[[int], Iterable[str]] | None = None
    ) -> Callable[[str], str]:
        """For one evaluation: a key itself, or the first of `KEY#2`, `KEY#3`… that `step` lacks.

        `stored` is asked for the keys of a step that this process does not know.
        """
        if step not in self._by_step:
            self._by_step[step] = set(stored(step) if stored else ())
        self._evaluated.add(step)
        taken = self._by_step[step] | self._unflushed

        def rename(key: str) -> str:
            names = (key if number == 1 else f"{key}#{number}" for number in count(1))
            return next(name for name in names if name not in taken)

        return rename
