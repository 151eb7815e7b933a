"""What every format has in common."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from runfold.core.result import ABOUT, Result
from runfold.core.stored.text import strict_json
from runfold.reader.export.points import points_of
from runfold.reader.following.turns import Turns
from runfold.reader.sources.values import Block

Row = dict[str, Any]  # The fields about the iteration, such as `:status`, and then the metrics.
RUN = ":run"  # The first column of a table that has several runs.


class ExportError(Exception):
    """The destination can't be written. Says why."""


class Sink:
    """A destination. After `close` it is valid, however few rows it was given."""

    # What the destination's library raises when it is the destination that is at fault.
    faults: tuple[type[Exception], ...] = ()

    def __init__(self) -> None:
        self.renamed: dict[str, str] = {}
        self.remarks: dict[str, Counter[str]] = defaultdict(Counter)  # What befell which keys.

    def describe(self, config: Mapping[str, Any], time: float) -> None:
        """Takes the run's config and the time of the first row, before that row."""

    def write(self, row: Row) -> None:
        raise NotImplementedError

    def write_block(self, block: Block) -> None:
        """Far faster than its rows one by one, where the format has it."""
        raise NotImplementedError

    def flush(self) -> None:
        """Lets others see what was written, where the format allows."""

    def close(self) -> None:
        raise NotImplementedError


def as_row(result: Result, selects: Callable[[str], bool]) -> Row:
    row = {name: getattr(result, name[1:]) for name in ABOUT}
    row.update((field, value) for field, value in result.items() if selects(field))
    return row


def as_text(value: object) -> str:
    """Text that UTF-8 can hold: as it is, or for any other value its strict JSON."""
    text = value if isinstance(value, str) else strict_json(value)
    return text.encode(errors="backslashreplace").decode()


class Names:
    """The names that a tool knows keys by. Different keys never share one.

    A key that must change gains a digest of itself, so it has the same name in every export.
    """

    def __init__(
        self, clean: Callable[[str], str], renamed: dict[str, str], reserved: Iterable[str] = ()
    ) -> None:
        self._clean = clean
        self._renamed = renamed
        self._names: dict[str, str] = {}
        self._taken = set(reserved)

    def __getitem__(self, key: str) -> str:
        if key not in self._names:
            name = stem = self._clean(key)
            seed = key
            while name in self._taken or (name == stem != key):
                seed = hashlib.sha256(seed.encode(errors="backslashreplace")).hexdigest()
                name = f"{stem}-{seed[:6]}"
            if name != key:
                self._renamed[key] = name
            self._names[key] = name
            self._taken.add(name)
        return self._names[key]


class Curves(Sink):
    """A tool that keeps a curve for each key, to which points can be added but not changed."""

    splits_matrices = False  # Into a curve for each cell, where it has no other way to keep them.

    def __init__(self) -> None:
        super().__init__()
        self._turns = Turns()
        self._ends: dict[str, int] = {}  # The last iteration on each curve.

    def write(self, row: Row) -> None:
        iteration = row[":iteration"]
        is_turn = self._turns.is_turn(iteration, row[":attempt"])
        if is_turn and any(end >= iteration for end in self._ends.values()):
            self._ends = {key: min(end, iteration - 1) for key, end in self._ends.items()}
            self.rewind(iteration, row[":time"])
        if points := dict(self._new_points(row)):
            self.add(iteration, row[":time"], points)

    def _new_points(self, row: Row) -> Iterator[tuple[str, Any]]:
        iteration = row[":iteration"]
        for key, value in points_of(row, self.splits_matrices).items():
            if key[0] == ":" and key not in (":workers", ":expected"):
                continue
            if value is None:
                self.remarks["skipped None"][key] += 1
            elif iteration > self._ends.get(key, -1):
                self._ends[key] = iteration
                yield key, value
            elif key[0] != ":":
                self.remarks["skipped, since the curve had reached that iteration"][key] += 1

    def add(self, iteration: int, time: float, points: Mapping[str, Any]) -> None:
        raise NotImplementedError

    def rewind(self, iteration: int, time: float) -> None:
        """The run has resumed, and gives the iterations from this one on again."""
