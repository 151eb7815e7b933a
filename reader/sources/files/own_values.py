"""Each worker's own values, as a history keeps them."""

from collections.abc import Iterable, Sequence
from typing import Any

from runfold.core.names import worker_order
from runfold.core.own_values import OwnValues, Piece, extended, overlaid
from runfold.core.stored.records import Layer, Place
from runfold.core.stored.text import parse
from runfold.core.stored.tiers import SavedRecords
from runfold.history.reading import RunHistory


def records_at(files: RunHistory | None, iteration: int) -> SavedRecords:
    found = files.records(iteration, iteration + 1) if files and iteration >= 0 else {}
    return SavedRecords(iteration, found.get(iteration, {}))


def kept_fields(
    shown: Iterable[Layer],
    files: RunHistory | None,
    records: SavedRecords,
    unsaved: Sequence[Piece] = (),
) -> dict[str, dict[str, Any]]:
    """Of the layers that an attempt shows, in worker order. `unsaved` stands over the files."""
    saved = {layer.number: layer for layer in records.stack.layers}
    parts: list[OwnValues] = []
    for layer in (each for each in shown if each.place != Place.NOWHERE):
        pieces = [piece for piece in unsaved if piece.layer == layer.number]
        wholes = [at for at, piece in enumerate(pieces) if not piece.is_more]
        own = [piece.values for piece in pieces[max(wholes, default=0) :]]
        if not wholes and files and layer.number in saved:
            own[:0] = filter(None, [files.own_values(records, saved[layer.number])])
        parts.append(extended(own))
    fields: dict[str, dict[str, Any]] = {}
    for worker, key, text in overlaid(parts).cells():
        fields.setdefault(worker, {})[key] = parse(text)
    return {worker: fields[worker] for worker in sorted(fields, key=worker_order)}
