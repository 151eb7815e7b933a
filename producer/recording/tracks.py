"""A key's logged values, as they wait for a flush. No other module changes a `Track`."""

import operator
import sysconfig
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

from runfold.core.options import Options
from runfold.core.reducers import DEFAULT_REDUCER, reducer_of
from runfold.core.reducers.base import Spec
from runfold.producer.batches import Chunk, promises_in

FOLD_AT = 8192  # Entries. Enough to hide NumPy's cost per call, and few enough to stay in cache.

_HAS_GIL = not sysconfig.get_config_var("Py_GIL_DISABLED")
_FIRST = operator.itemgetter(0)


class Track:
    """One key: its options, and its entries since they were last taken.

    The list `entries` is emptied but never replaced. So any thread may append a value of the type
    `fast` to it directly, with no lock, as the hottest calls do. All else goes through `add`.
    """

    __slots__ = (
        "_restored",
        "accepted",
        "entries",
        "fast",
        "has_promises",
        "is_chosen",
        "key",
        "mixed",
        "reduce",
        "spec",
        "takes_items",
        "takes_samples",
    )

    def __init__(self, key: str, spec: Spec, restored: bool = False) -> None:
        self.key = key
        self.spec = spec
        self.reduce = spec.reduce
        self.takes_items = reducer_of(spec).takes_items
        self.takes_samples = reducer_of(spec).takes_samples
        self.entries: list[Any] = []
        self.fast: type | None = None  # None until the first `add`, and again after `shut`.
        self.accepted: tuple[Any, ...] = ()  # The last call's options, which need no second check.
        self.is_chosen = spec.reduce != DEFAULT_REDUCER  # Or a call has named the default.
        # These two are set before the entry is appended, and stay set.
        self.mixed = False  # An entry may be something other than a float.
        self.has_promises = False
        self._restored = restored  # Its spec came from a checkpoint, and gives way to a call's.

    @classmethod
    def draft(cls, key: str, given: tuple[Any, ...]) -> Self:
        """As a first call with these options would make it, for checking values against."""
        track = cls(key, Options(*given).resolve())
        track.accept(given, timed=False)
        return track

    def accept(self, given: tuple[Any, ...], timed: bool) -> None:
        """Checks a call's options, in the order of `Options`, against the first call's."""
        options, spec = Options(*given), self.spec
        if self._restored and options.reduce in (None, spec.reduce):
            window, coeff = options.window or spec.window, options.ema_coeff or spec.ema_coeff
            spec = options._replace(reduce=spec.reduce, window=window, ema_coeff=coeff).resolve()
        self.spec = options.resolve(spec)._replace(timed=timed or spec.timed)
        self._restored = False
        self.is_chosen = self.is_chosen or options.reduce is not None
        # A list is copied, since the caller may change it before the next call. So may an array.
        copies = tuple(list(each) if type(each) is list else each for each in given)
        self.accepted = () if any(hasattr(each, "ndim") for each in given) else copies

    def add(self, entry: Any) -> None:
        if type(entry) is not float:
            self.mixed = True
            if type(entry) is Chunk and promises_in([entry]):
                self.has_promises = True
        self.entries.append(entry)
        if not (self.takes_items or self.takes_samples):
            self.fast = float

    def shut(self) -> None:
        """Sends every later value through `add`."""
        self.fast = None

    def empty(self) -> None:
        self.shut()
        self.entries.clear()


def calls_to_move(
    lists: Sequence[list[Any]], copies: list[list[Any]]
) -> list[Callable[[], object]]:
    """For `uninterrupted`: they move the contents of tracks' `entries` into the empty `copies`.

    A map does nothing until it is read, which here is within those calls.
    """
    if _HAS_GIL:  # No other thread can append between a list's copy and its clearing.
        moves = zip(map(list.copy, lists), map(list.clear, lists), strict=True)
        return [partial(copies.extend, map(_FIRST, moves))]
    # Slower, but deletes only as many as were copied.
    deletions = map(operator.delitem, lists, map(slice, map(len, copies)))
    return [partial(copies.extend, map(list.copy, lists)), partial(list, deletions)]
