"""A snapshot: what one process logged between two flushes. docs/format.md has the bytes."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import msgpack
import numpy as np

from runfold.core.limits import MAX_NAME_CHARS, MAX_WHOLE, MAX_WORLD_SIZE
from runfold.core.reducers import REDUCERS, reducer_of
from runfold.core.reducers.base import WIRE_FLOAT, Columnar, Floats, Spec, dump_floats
from runfold.core.schemas import Strict
from runfold.core.stored.run_record import Statement
from runfold.core.wire.table import KeyTable, pack_table

FORMAT_VERSION = 1

_Name = Annotated[str, Strict(min_length=1, max_length=MAX_NAME_CHARS, pattern=r"^\P{Cc}*$")]
_Time = Annotated[float, Strict(ge=0, le=2**40)]
_Flag = Annotated[bool, Strict()]


# Validated by pydantic. As a BaseModel it would weigh 1.3 KB, a third of a typical snapshot.
# It is never changed, but a frozen one takes four times as long to make.
@dataclass(slots=True)
class Header:
    """Who sent a snapshot, and for when. Unknown fields are ignored."""

    worker: _Name
    process: _Name  # Unique to one Producer.
    started: _Time  # When that Producer was made, by its wall clock.
    seq: Annotated[int, Strict(ge=1, le=MAX_WHOLE)]  # Counts the process's snapshots, from 1.
    time: _Time  # Of the flush, by the worker's wall clock.
    # "rest" is the flush that `close` makes; "drop" is the close of a Producer no longer in use.
    kind: Literal["join", "flush", "rest", "close", "drop"] = "flush"
    # A guest may leave the iteration out.
    iteration: Annotated[int, Strict(ge=0, le=MAX_WHOLE)] | None = None
    world_size: Annotated[int, Strict(ge=1, le=MAX_WORLD_SIZE)] | None = None
    launch: _Name | None = None
    resume_from: Annotated[int, Strict(ge=-1, le=MAX_WHOLE)] | None = None
    guest: _Flag = False
    lone: _Flag = False  # Made with no rank, worker id or world size.
    parent: _Name | None = None  # The process that this one is a copy of.
    from_scratch: _Flag = False  # A framework says that its training begins at step 0.
    sparse: _Flag = False  # A stand-in's: any rank may skip any iteration, or all of them.
    reruns: _Flag = False  # Though sparse, it keeps its run's name when it is run again.


@dataclass(slots=True)
class Snapshot:
    """A decoded snapshot, all of whose parts have been checked."""

    header: Header
    table: KeyTable
    columns: bytes  # The states of `table.blocks`.
    states: Sequence[Any]  # The states of `table.others`.
    nonfinite: Mapping[str, Sequence[int]]  # Key → how many NaNs and how many infinities.
    config: str | None
    size: int  # Of the encoded snapshot, in bytes.
    statement: Statement | None = None  # For the run's record.

    def keys(self) -> set[str]:
        return set(self.nonfinite).union(*self.table.keys.values())

    def encode(self) -> bytes:
        """The bytes of an equal snapshot, with no config."""
        header = {name: getattr(self.header, name) for name in Header.__slots__}
        others = zip(self.table.others, self.states, strict=True)
        states = [reducer.dump(state) for (_, reducer), state in others]
        table, nonfinite = self.table.packed, self.nonfinite
        return _pack(header, table=table, columns=self.columns, states=states, nonfinite=nonfinite)

    def without(self, unwanted: Set[str]) -> "Snapshot":
        """A copy that lacks the `unwanted` keys."""
        if unwanted.isdisjoint(self.keys()):
            return self
        old = self.table
        groups = {name: [k for k in keys if k not in unwanted] for name, keys in old.keys.items()}
        floats = np.frombuffer(self.columns, WIRE_FLOAT)
        blocks = [
            floats[start:stop].reshape(-1, len(keys))[:, [key not in unwanted for key in keys]]
            for _, keys, start, stop in old.blocks
        ]
        others = zip(old.others, self.states, strict=True)
        return replace(
            self,
            table=KeyTable(
                {n: keys for n, keys in groups.items() if keys}, old.percentiles, old.timed
            ),
            columns=b"".join(block.tobytes() for block in blocks),
            states=[state for (key, _), state in others if key not in unwanted],
            nonfinite={k: counts for k, counts in self.nonfinite.items() if k not in unwanted},
        )


class Body:
    """Collects finished states, and encodes them as a snapshot."""

    def __init__(self) -> None:
        self._keys: dict[str, list[str]] = {}
        self._states: dict[str, list[Any]] = {}
        self._specs: dict[str, Spec] = {}
        self._nonfinite: dict[str, tuple[int, int]] = {}

    def add(self, key: str, spec: Spec, state: Any, nan: int = 0, inf: int = 0) -> None:
        if nan or inf:
            self._nonfinite[key] = nan, inf
        if state is None:
            return
        if spec.timed or spec.percentiles:
            self._specs[key] = spec
        reducer = reducer_of(spec)
        self._keys.setdefault(reducer.name, []).append(key)
        data = state[:, None] if isinstance(reducer, Columnar) else reducer.dump(state)
        self._states.setdefault(reducer.name, []).append(data)

    def add_columns(self, keys: Sequence[str], spec: Spec, states: Floats) -> None:
        """Adds many keys of one columnar reducer."""
        if spec.timed:
            self._specs.update(dict.fromkeys(keys, spec))
        self._keys.setdefault(spec.reduce, []).extend(keys)
        self._states.setdefault(spec.reduce, []).append(states)

    def shed(self, amount: int, size_of: Callable[[bytes], int]) -> list[str]:
        """Removes the keys with the largest states, to a size of `amount`. Columnar ones stay."""
        sizes = [
            (size_of(msgpack.packb(data)), key)
            for name, keys in self._keys.items()
            if not isinstance(REDUCERS[name], Columnar)
            for key, data in zip(keys, self._states[name], strict=True)
        ]
        removed: dict[str, None] = {}
        for size, key in sorted(sizes, reverse=True):
            if amount <= 0:
                break
            removed[key] = None
            amount -= size
            self._specs.pop(key, None)
        for name, keys in self._keys.items():
            if not isinstance(REDUCERS[name], Columnar):
                pairs = zip(keys, self._states[name], strict=True)
                self._states[name] = [data for key, data in pairs if key not in removed]
                self._keys[name] = [key for key in keys if key not in removed]
        return list(removed)

    def encode(
        self,
        header: Mapping[str, Any],
        config: str | None = None,
        statement: Mapping[str, Any] | None = None,
    ) -> bytes:
        keys = {name: group for name, group in sorted(self._keys.items()) if group}
        columns, states = [], []
        for name in keys:
            if isinstance(REDUCERS[name], Columnar):
                columns.append(dump_floats(np.concatenate(self._states[name], axis=1)))
            else:
                states += self._states[name]
        return _pack(
            header,
            table=pack_table(keys, self._specs) if keys else None,
            columns=b"".join(columns),
            states=states,
            nonfinite=self._nonfinite,
            config=config,
            record=statement,
        )


def _pack(header: Mapping[str, Any], **parts: Any) -> bytes:
    given = {name: part for name, part in {"header": header, **parts}.items() if part}
    packed: bytes = msgpack.packb({"v": FORMAT_VERSION, **given})
    return packed
