"""What a reducer is.

On a worker, `push` folds values into a state, and at a flush `finish` and `dump` make it data. The
aggregator calls `load` on each, `combine` on one worker's flushes, and `compute` across workers.

A state stands for at least one finite value: where there is none, callers use None. Only a reducer
of samples counts NaNs itself. Only `push` may change a state in place; a reducer whose `push` does
so gives a copy from `finish`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from runfold.core.limits import MAX_WHOLE

Floats = NDArray[np.float64]
Indexes = NDArray[np.intp]
Flags = NDArray[np.bool_]
Fields = dict[str, Any]  # Suffix → value: "" is the key itself, ":count" a derived field.
State = TypeVar("State")

WIRE_FLOAT = np.dtype("<f8")
_ONE_GROUP = np.zeros(1, dtype=np.intp)


class Spec(NamedTuple):
    """How one key is reduced. Only `reduce`, `percentiles` and `timed` travel in snapshots."""

    reduce: str
    percentiles: tuple[float, ...] | None = None
    timed: bool = False
    window: int | None = None
    ema_coeff: float | None = None
    with_throughput: bool = False
    bins: int | tuple[float, ...] | None = None  # At most so many, or their edges.
    by_id: bool = False  # Its values come with ids.
    form: tuple[Any, ...] = ()  # What the first call fixes, where a reducer has a call of its own.


class Reducer(ABC, Generic[State]):
    """How a key's values become a result. All that other code knows of one is declared here."""

    name: ClassVar[str]  # As in `reduce=`, and in snapshots.

    # Its inputs. With none of these, it takes plain numbers.
    takes_items: ClassVar[bool] = False  # `push` gets any JSON-like values, each as text.
    takes_weights: ClassVar[bool] = False  # A call may give `weight=`.
    takes_samples: ClassVar[bool] = False  # `push` gets `Samples`, finite or not.
    logged_by: ClassVar[str | None] = None  # Its own call, if `reduce=` can't name it.

    # Its options.
    options: ClassVar[dict[str, Any]] = {}  # The fields of `Spec` that a call may set: defaults.
    implied_by: ClassVar[str | None] = None  # The argument that chooses it if `reduce=` does not.

    # Its fields. Each is a regular expression for a suffix that `compute` may give, besides "".
    suffixes: ClassVar[tuple[str, ...]] = ()
    worker_suffixes: ClassVar[tuple[str, ...]] = ()  # Those that `name_workers` may give.
    subkeys: ClassVar[tuple[str, ...]] = ()  # For the NAME of each "/NAME": a key in its own right.

    # `combine` may also join different workers' parts, and `dump` takes what that gives.
    adds_up: ClassVar[bool] = False

    # What it remembers.
    carries_over: ClassVar[bool] = False  # The state outlasts a flush; `dump` must give floats.
    # The aggregator adds all earlier iterations to the key, so `:delta` must repeat its value.
    accumulates: ClassVar[bool] = False

    @property
    def takes_ids(self) -> bool:
        """Whether the aggregator could reduce an iteration's values, with nothing else to go on."""
        return not (self.takes_items or self.carries_over or self.accumulates)

    @abstractmethod
    def push(self, state: State | None, values: Any, weights: Floats | None, spec: Spec) -> State:
        """The state after one or more finite `values`."""

    def finish(self, state: State, spec: Spec, time: float, elapsed_s: float) -> State:
        """The state as it is flushed at wall-clock `time`, `elapsed_s` after it last was."""
        return state

    def problem(self, state: State) -> str | None:
        """What was wrong with the input, if only a device knew that at the call."""
        return None

    def disagreement(self, first: State, other: State) -> str | None:
        """What `other` has that keeps it from merging with `first`, such as "other bins"."""
        return None

    def combine(self, flushes: Sequence[State]) -> State:
        """One worker's part of an iteration, from its flushes in order."""
        return flushes[-1]

    def condense(self, parts: Mapping[str, State]) -> Mapping[str, State] | None:
        """Fewer parts that can stand for these beside any other workers', and that `dump` takes.

        Without this, a sealed iteration that waits for a worker keeps everyone's state.
        """
        return {next(iter(parts)): self.combine(list(parts.values()))} if self.adds_up else None

    @abstractmethod
    def compute(self, parts: Sequence[State], spec: Spec) -> Fields:
        """The result, from each worker's part in worker order."""

    def name_workers(self, parts: Mapping[str, State]) -> Fields:
        """Fields that list workers, from each one's part by its id. A `Columnar` is not asked."""
        return {}

    def across(self, parts: Mapping[str, State], spec: Spec) -> Fields:
        """All fields, from each worker's part by its id. A `Columnar` is not asked."""
        return self.compute(list(parts.values()), spec) | self.name_workers(parts)

    def own_value(self, state: State, spec: Spec) -> Any:
        """The key's value from one finished state alone."""
        return self.compute([state], spec).get("")

    @abstractmethod
    def dump(self, state: State) -> Any:
        """A finished state as data for msgpack."""

    @abstractmethod
    def load(self, data: Any) -> State:
        """The reverse of `dump`. Raises ValueError or TypeError for what `dump` can't give."""


class Columnar(Reducer[Floats]):
    """A reducer whose state is a few floats, so that many keys and workers merge as one array.

    `states` has one row per name in `columns`, the first a count, and one column per state.
    States that belong together lie side by side, and `starts` gives the index at which each such
    group begins: of five states, `starts = [0, 2]` makes one group of two and one of three.
    """

    columns: ClassVar[tuple[str, ...]]

    @abstractmethod
    def pool(self, states: Floats, starts: Indexes) -> Floats:
        """One state for each group of one worker's states."""

    def over_workers(self, states: Floats, starts: Indexes) -> Floats:
        """The totals of each group of workers' states: their `pool`, and below it any sums."""
        return self.pool(states, starts)

    def join(self, totals: Floats, starts: Indexes) -> Floats:
        """The totals of each group of totals."""
        pooled, sums = np.split(totals, [len(self.columns)])
        return np.concatenate((self.pool(pooled, starts), add_up(sums, starts)))

    @abstractmethod
    def fields(self, totals: Floats) -> dict[str, list[Any]]:
        """Suffix → a value for each column of totals, or None where it has none."""

    def own_values(self, states: Floats) -> Floats:
        """The key's value from each state alone."""
        totals = self.over_workers(states, np.arange(states.shape[1]))
        return np.array(self.fields(totals)[""], np.float64)

    def lift(self, values: Floats, weights: Floats | None) -> Floats:
        """One state for each value."""
        states = np.zeros((len(self.columns), len(values)))
        states[0], states[1] = 1.0, values
        return states

    def possible(self, states: Floats) -> bool:
        """Whether values could have led to all these states. A total may have overflowed."""
        return are_counts(states[0])

    def push(self, state: Floats | None, values: Any, weights: Floats | None, spec: Spec) -> Floats:
        pushed = self.pool(self.lift(values, weights), _ONE_GROUP)[:, 0]
        return pushed if state is None else self.combine([state, pushed])

    def combine(self, flushes: Sequence[Floats]) -> Floats:
        return self.pool(np.array(flushes).T, _ONE_GROUP)[:, 0]

    def compute(self, parts: Sequence[Floats], spec: Spec) -> Fields:
        fields = self.fields(self.over_workers(np.array(parts).T, _ONE_GROUP))
        return {suffix: value for suffix, (value,) in fields.items() if value is not None}

    def dump(self, state: Floats) -> bytes:
        return dump_floats(state)

    def load(self, data: Any) -> Floats:
        state = load_floats(data)
        require(len(state) == len(self.columns) and self.possible(state), "an impossible state")
        return state


def add_up(values: Floats, starts: Indexes) -> Floats:
    """The sum of each group."""
    return np.add.reduceat(values, starts, axis=-1)


def lengths(starts: Indexes, total: int) -> Indexes:
    """How many states each group has."""
    return np.concatenate((starts[1:], (total,))) - starts


def are_counts(counts: Floats) -> bool:
    return bool((np.rint(counts).clip(1, MAX_WHOLE) == counts).all())


def dump_floats(values: Floats) -> bytes:
    return values.astype(WIRE_FLOAT, copy=False).tobytes()


def load_floats(data: Any) -> Floats:
    if type(data) is not bytes or not data or len(data) % 8:
        raise ValueError("not a block of float64")
    return np.frombuffer(data, WIRE_FLOAT)


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
