"""What the parts of an aggregator ask to have written. `store/commit.py` makes commands of them."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from runfold.core.own_values import Piece
from runfold.core.stored.held import Hosts
from runfold.core.stored.records import Packable, Process, Source, Stack, Totals, WindowRecord
from runfold.core.stored.tiers import HistoryMark, SavedRecords
from runfold.core.wire.snapshot import Header

# Snapshots and their senders


class Acknowledge(NamedTuple):
    """These entries are accounted for by the commit that this is part of."""

    entry_ids: Sequence[bytes]


class Discard(NamedTuple):
    """These entries leave the stream."""

    entry_ids: Sequence[bytes]


class Refusal(NamedTuple):
    """An entry for the dead-letter stream. Its reason is a kind, a colon, and the details."""

    entry_id: bytes
    header: Header | None
    reason: str
    data: bytes


class Count(NamedTuple):
    """Something has happened so many times. A negative `lost` has turned up after all."""

    what: str
    times: int = 1


class SaveProcesses(NamedTuple):
    """These records have changed. For None, all that Redis has about the process goes."""

    processes: Mapping[str, Process | None]


class ForgetBeats(NamedTuple):
    """These processes have closed."""

    names: Collection[str]


class SetMeta(NamedTuple):
    """Fields of the run's `meta` hash."""

    fields: Mapping[str, Any]


# Windows


class SaveWindow(NamedTuple):
    """An iteration's record, and entries to add to its list."""

    iteration: int
    record: WindowRecord
    added: Hosts


class SetWaiting(NamedTuple):
    """Whether an iteration has snapshots that are not merged yet."""

    iteration: int
    is_waiting: bool


class StartSealTimer(NamedTuple):
    """An iteration's snapshots count as this old, for sealing."""

    iteration: int
    time: float


class ForgetHeld(NamedTuple):
    """An iteration's list of entries begins again."""

    iteration: int


class ForgetWindow(NamedTuple):
    """An iteration has no snapshots in the stream any more."""

    iteration: int


# Results


class SaveStack(NamedTuple):
    """An iteration's layers, and what goes on the shelf or, as None, leaves it."""

    stack: Stack
    is_new: bool
    shelved: Mapping[int, Packable | None]


class SaveResult(NamedTuple):
    """An iteration's whole hash."""

    iteration: int
    fields: Mapping[str, str]
    is_new: bool


class PatchResult(NamedTuple):
    """Some fields of an iteration's hash."""

    iteration: int
    fields: Mapping[str, str]
    removed: Collection[str]


class RemoveResult(NamedTuple):
    """An iteration's hash goes."""

    iteration: int


class SaveTotals(NamedTuple):
    """The lifetime sums at one iteration."""

    totals: Totals
    is_new: bool


class DropTotals(NamedTuple):
    """The lifetime sums from an iteration on go, or those up to `last`."""

    first: int
    last: float = math.inf


class UpdateLatest(NamedTuple):
    """`latest` becomes a copy of a result, if one is named, and then these fields change."""

    copy_of: int | None
    removed: Collection[str]
    fields: Mapping[str, str]
    sources: Mapping[str, Source | None]


class Notice(NamedTuple):
    """Word for subscribers. docs/redis.md has the fields."""

    fields: Mapping[str, Any]


class DropArchive(NamedTuple):
    """Results that layout 1 had archived, and with the last of them the archive itself."""

    attempt: int
    iterations: Sequence[int]


# Redis and history


class SaveMark(NamedTuple):
    """What Redis knows of the run's history has changed."""

    mark: HistoryMark


class AddOwnValues(NamedTuple):
    """Workers' own values, which wait in Redis for the next save."""

    iteration: int
    pieces: Sequence[Piece]


class MarkUnsaved(NamedTuple):
    """These iterations have changed, and some of them have lost their result."""

    stamps: Mapping[int, int]
    withdrawn: Collection[int] = ()


class MarkSaved(NamedTuple):
    """History has these iterations as they stand."""

    iterations: Sequence[int]


class Leave(NamedTuple):
    """These iterations leave Redis whole. No other lies between them."""

    stacks: Sequence[Stack]


class BringBack(NamedTuple):
    """An iteration that had left comes back whole."""

    records: SavedRecords
    fields: Mapping[str, str]  # Empty if it has no result.


class Spare(NamedTuple):
    """These entries would leave the stream, but may have to be read again."""

    entry_ids: Sequence[bytes]


class DiscardSpared(NamedTuple):
    """All the spared entries leave the stream after all."""

    entry_ids: Sequence[bytes]


class Restore(NamedTuple):
    """The run's small hashes become these, it has no windows, and its stream is read again."""

    hashes: Mapping[str, Mapping[bytes, bytes]]  # By key.
    windows: Collection[int]  # Those that it has now.
    boards: Mapping[str, Mapping[bytes, bytes]]  # By key. What workers have posted since stands.


TierChange = (
    SaveMark
    | AddOwnValues
    | MarkUnsaved
    | MarkSaved
    | Leave
    | BringBack
    | Spare
    | DiscardSpared
    | Restore
)
Change = (
    Acknowledge
    | Discard
    | Refusal
    | Count
    | SaveProcesses
    | ForgetBeats
    | SetMeta
    | SaveWindow
    | SetWaiting
    | StartSealTimer
    | ForgetHeld
    | ForgetWindow
    | SaveStack
    | SaveResult
    | PatchResult
    | RemoveResult
    | SaveTotals
    | DropTotals
    | UpdateLatest
    | Notice
    | DropArchive
    | TierChange
)
