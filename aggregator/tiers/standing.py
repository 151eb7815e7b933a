"""How a run's folder stands to the run in Redis, and what Redis gets if it is behind. Pure."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from enum import Enum, auto

import msgpack

from runfold.aggregator.run.sequence import expect_again
from runfold.core.stored.records import Process, RunState, stored_state
from runfold.core.stored.tiers import MARK_FIELD, HistoryMark
from runfold.core.wire.snapshot import Header
from runfold.history.errors import Cause, HistoryError
from runfold.history.manifest import Manifest

Hashes = dict[str, dict[bytes, bytes]]  # By the last word of their keys.

_ONLY_IN_REDIS = (b"commit", b"cursor", b"due")  # Fields of `meta`.
_UNMERGED = "unmerged"  # Process → the numbers of its snapshots that were taken and not merged.


class Standing(Enum):
    """What the folder is, for the run in Redis."""

    AGREES = auto()  # It has what Redis says that it has.
    LACKS = auto()  # It lacks some of that, all of which Redis still has.
    AHEAD = auto()  # Redis has lost what was saved, or never had it.


def standing(mark: HistoryMark, manifest: Manifest, where: str) -> Standing:
    """Raises where going on would lose results of one side."""
    saved = saved_mark(manifest)
    if manifest.serial and saved.line != mark.line:
        if mark.cuts or mark.is_apart:
            remedy = "it is another run of that name; `runfold mv` renames the one in Redis"
            raise HistoryError(where, Cause.TAKEN, remedy)
        return Standing.AHEAD
    if saved.cuts > mark.cuts:
        return Standing.LACKS if mark.is_apart else Standing.AHEAD
    if saved.cuts >= mark.saved_cut:
        return Standing.AGREES
    if mark.left_through >= 0:
        raise HistoryError(where, Cause.OUTDATED if manifest.serial else Cause.MISSING)
    return Standing.LACKS


def saved_mark(manifest: Manifest) -> HistoryMark:
    packed = manifest.hashes.get("meta", {}).get(MARK_FIELD.encode())
    return HistoryMark.unpack(packed) if packed else HistoryMark("", line=manifest.origin)


def saved_state(manifest: Manifest) -> RunState:
    meta = manifest.hashes.get("meta", {})
    return stored_state(meta.get(b"layout"), meta.get(b"state"))


def hashes_to_save(stored: Hashes, unmerged: Iterable[Header]) -> Hashes:
    seqs: dict[bytes, list[int]] = {}
    for header in unmerged:
        seqs.setdefault(header.process.encode(), []).append(header.seq)
    meta = {name: data for name, data in stored["meta"].items() if name not in _ONLY_IN_REDIS}
    return stored | {"meta": meta, _UNMERGED: {p: msgpack.packb(own) for p, own in seqs.items()}}


def restored(manifest: Manifest, url: str, notices: int) -> tuple[Hashes, HistoryMark]:
    """The run as it was saved, with all of its iterations sealed and gone from Redis.

    History has no snapshots. Those that were not merged count as lost until they come again.
    """
    state, saved = saved_state(manifest), saved_mark(manifest)
    processes, lost = dict(manifest.hashes.get("processes", {})), state.lost
    unmerged: Mapping[bytes, bytes] = manifest.hashes.get(_UNMERGED, {})
    for name in unmerged.keys() & processes.keys():
        process, seqs = Process.unpack(processes[name]), msgpack.unpackb(unmerged[name])
        expect_again(process, seqs)
        processes[name], lost = process.pack(), lost + sum(seq > 1 for seq in seqs)
    state = replace(state, held_bytes=0, held_entries=0, lost=lost, notices=notices)
    mark = replace(saved, url=url, origin=manifest.origin, serial=manifest.serial, fault="")
    mark.left_through, mark.saved_cut, mark.is_behind = state.reached, saved.cuts, False
    hashes = {name: dict(manifest.hashes.get(name, {})) for name in ("meta", "latest", "sources")}
    hashes["meta"] |= {b"state": state.pack(), b"due": b"0", MARK_FIELD.encode(): mark.pack()}
    return hashes | {"processes": processes}, mark
