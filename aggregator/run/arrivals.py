"""Stream entries, decoded."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from runfold.core.stored.held import arrival
from runfold.core.stored.records import Clock
from runfold.core.wire.decoder import Decoder, Invalid
from runfold.core.wire.snapshot import Snapshot

Entry = tuple[bytes, Mapping[bytes, bytes] | None]  # A stream entry's id and fields.


@dataclass(slots=True)
class Arrival:
    """One stream entry: a snapshot, and how it came."""

    id: bytes
    time: float  # When the server took it.
    data: bytes
    decoded: Snapshot | Invalid
    was_held_up: bool = False  # By an outage or in a spool, so `time` says little.
    was_synced: bool = False
    folder_clock: tuple[Clock, float] | None = None  # What `sync` knows of its sender's clock.


def decode(entries: Sequence[Entry], decoder: Decoder) -> list[Arrival]:
    payloads = [fields.get(b"data", b"") if fields else b"" for _, fields in entries]
    arrivals = []
    for (entry_id, fields), data, decoded in zip(
        entries, payloads, decoder.decode(payloads), strict=True
    ):
        each = Arrival(entry_id, arrival(entry_id), data, decoded)
        if not fields or b"data" not in fields:
            each.decoded = Invalid("the entry has no data", None)
        elif len(fields) > 1:
            each.was_synced = b"sync" in fields
            each.was_held_up = each.was_synced or b"late" in fields
            each.folder_clock = _folder_clock(fields.get(b"clock", b""))
        arrivals.append(each)
    return arrivals


def _folder_clock(field: bytes) -> tuple[Clock, float] | None:
    """From the seconds to add to the sender's times, and how many files its spool names."""
    try:
        offset_s, named = map(float, field.split())
    except ValueError:
        return None
    clock = Clock.FOLDER_AFTER_OTHERS if named else Clock.FOLDER
    return (clock, offset_s) if math.isfinite(offset_s) else None
