"""Pages from Redis written into a run's folder. This runs in the background, one call at a time."""

from collections.abc import Mapping
from typing import Any

from runfold.aggregator.store.tiers import Page
from runfold.aggregator.tiers.attempts import EarlierAttempts, lineage_in
from runfold.aggregator.tiers.standing import Hashes, Standing, standing
from runfold.config.history import HistoryAddress
from runfold.core.layers import Lineage
from runfold.core.own_values import OwnValues, extended, overlaid, unpack_pieces
from runfold.core.stored.keys import RunKeys
from runfold.core.stored.records import Layer, Place, Stack
from runfold.core.stored.run_record import RECORD_FIELD, RunRecord
from runfold.core.stored.text import parse
from runfold.core.stored.tiers import LAYERS, OWN, HistoryMark, SavedRecords
from runfold.history.folder import History
from runfold.history.manifest import Manifest
from runfold.history.names import RECORDS, RESULTS, WORKERS
from runfold.history.rows import Rows
from runfold.history.writing import Edit, RunWriter


class Saver:
    """The one writer of a run's folder. After an error, make a new one.

    Workers' own values are placed as bodies are: those of a layer that is alone in its result are
    only in `workers/`, and any other layer has a record of them.
    """

    def __init__(self, address: HistoryAddress, keys: RunKeys, mark: HistoryMark) -> None:
        history = History(address, keys.prefix)
        saved = history.run(keys.run)
        self.where, self.manifest = saved.where, saved.manifest
        self._writer: RunWriter | None = None
        # Nothing is written in a folder that is another run's, nor before Redis has caught up.
        if standing(mark, self.manifest, self.where) is not Standing.AHEAD:
            self._writer = history.writer(keys.run)
            self.manifest = self._writer.manifest
        self._earlier = EarlierAttempts()

    @property
    def can_write(self) -> bool:
        return self._writer is not None

    def write(self, page: Page, hashes: Hashes) -> Manifest | None:
        """Only the last page makes a save, so every save is the run as it was at one moment."""
        writer, lineage = self._writer, lineage_in(hashes)
        assert writer is not None
        with writer.undoing_on_failure():
            writer.stage(self._edits(page, lineage, writer))
            if not page.is_last:
                return None
            self._earlier.update(writer, hashes, lineage)
        self.manifest = writer.save({}, hashes=hashes, described=described(hashes))
        return self.manifest

    def _edits(self, page: Page, lineage: Lineage, writer: RunWriter) -> dict[str, Edit]:
        workers: dict[int, OwnValues | None] = {}
        saved_through = max((part.last for part in writer.tables.get(RECORDS, ())), default=-1)
        for iteration, stack in sorted(page.stacks.items()):
            records, old = page.records[iteration], SavedRecords(iteration, {})
            if iteration <= saved_through:
                by_name = writer.staged.records(iteration, iteration + 1).get(iteration, {})
                old = SavedRecords(iteration, by_name)
            if iteration not in page.own and records.get(LAYERS) == old.by_name.get(LAYERS):
                records |= {f"{OWN}{n}": data for n, data in old.by_layer(OWN).items()}
                if not old.by_layer(OWN):
                    continue
            self._earlier.note(old.stack, stack, lineage)
            own = _own_values(stack, page.own.get(iteration, b""), old, writer)
            for layer in stack.layers:
                if layer.place == Place.SHELF and layer.number in own:
                    records[f"{OWN}{layer.number}"] = own[layer.number].pack()
            shown = lineage.shown(stack.layers, iteration, lineage.tree.current)
            shown = [each for each in stack.layers if each.place == Place.RESULT] or shown
            parts = [own[each.number] for each in shown if each.number in own]
            workers[iteration] = overlaid(parts) if parts and iteration in page.results else None
        listed = [(iteration, own) for iteration, own in workers.items() if own]
        edits = {
            RESULTS: Edit(list(page.stacks), Rows.of_lines(page.results)),
            WORKERS: Edit(list(workers), Rows.of_own_values(listed)),
            RECORDS: Edit(list(page.stacks), Rows.of_records(page.records)),
        }
        page.results.clear()
        return edits


def _own_values(
    stack: Stack, pieces: bytes, old: SavedRecords, writer: RunWriter
) -> dict[int, OwnValues]:
    """Of each layer that has any: what has come since the last save, over what that had."""
    parts: dict[int, list[OwnValues]] = {}
    whole = set()
    for piece in unpack_pieces(pieces):
        if not piece.is_more:
            parts[piece.layer] = []
            whole.add(piece.layer)
        parts.setdefault(piece.layer, []).append(piece.values)
    numbers = {each.number for each in stack.layers if each.place != Place.NOWHERE}
    layer: Layer
    for layer in old.stack.layers:
        if layer.number in numbers - whole and (saved := writer.staged.own_values(old, layer)):
            parts.setdefault(layer.number, []).insert(0, saved)
    return {number: extended(own) for number, own in parts.items() if number in numbers}


def described(hashes: Hashes) -> Mapping[str, Any]:
    """What run.json says of a run."""

    def config(field: str | None) -> Any:
        stored = hashes["meta"].get((field or "").encode())
        return parse(stored.decode()) if stored else {}

    attempts = [
        {"parent": each.parent, "resume_from": each.kept, "config": config(each.config)}
        for each in lineage_in(hashes).tree.attempts
    ]
    record = RunRecord.load(hashes["meta"].get(RECORD_FIELD.encode()), hashes["edits"])
    return {"config": attempts[-1]["config"], "attempts": attempts, "record": record.as_dict()}
