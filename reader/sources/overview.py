"""All that a table of runs needs of one, which a source reads for many at once. Pure."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from runfold.core.stored.extremes import EXTREMES_FIELD
from runfold.core.stored.run_record import RECORD_FIELD, Edits, RunRecord
from runfold.core.stored.text import parse
from runfold.reader.sources.health import RunHealth
from runfold.reader.sources.records import RunMeta


class Overview(NamedTuple):
    """One run as it stands."""

    health: RunHealth
    record: RunRecord
    config: dict[str, Any]
    latest: Mapping[bytes, bytes]  # The hash of that name.
    extremes: bytes | None  # Packed.
    is_stored: bool  # Otherwise the place that was asked has no state of it.


def overview_of(
    health: RunHealth,
    meta: RunMeta,
    fields: Mapping[bytes, bytes],
    latest: Mapping[bytes, bytes],
    edits: Edits,
) -> Overview:
    """`fields` is the whole `meta` hash."""
    config = fields.get((meta.tree.attempts[-1].config or "").encode())
    return Overview(
        health=health,
        record=RunRecord.load(fields.get(RECORD_FIELD.encode()), edits),
        config=parse(config.decode()) if config else {},
        latest=latest,
        extremes=fields.get(EXTREMES_FIELD.encode()),
        is_stored=meta.is_stored,
    )
