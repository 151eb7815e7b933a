"""The layers in a run's folder, from which an earlier attempt is put together."""

import math
from collections.abc import Sequence

from runfold.core.attempt_history import Bodies
from runfold.core.layers import body_in
from runfold.core.stored.records import Body, Layer, Place, Stack
from runfold.core.stored.tiers import LAYERS, SHELF
from runfold.history.names import RECORDS
from runfold.history.reading import RunHistory


class SavedLayers:
    """`Layers`."""

    def __init__(self, history: RunHistory) -> None:
        self._history = history

    def stacks(self, first: float, last: float, count: int) -> list[Stack]:
        """Those of one file, however many that is."""
        stop = None if last == math.inf else int(last) + 1
        for rows in self._history.rows(RECORDS, int(first), stop):
            if stored := rows.with_fields(LAYERS.__eq__).column("data"):
                return list(map(Stack.unpack, stored))
        return []

    def stacks_at(self, iterations: Sequence[int]) -> list[Stack]:
        return [stack for each in iterations for stack in self.stacks(each, each, 1)]

    def bodies(self, layers: Sequence[tuple[int, Layer]]) -> Bodies:
        return {(at, layer.number): self._body(at, layer) for at, layer in layers}

    def _body(self, iteration: int, layer: Layer) -> Body | None:
        if layer.place == Place.RESULT:
            stored = dict(self._history.hashes(iteration, iteration + 1)).get(iteration, {})
            return body_in(stored, layer.deltas)
        records = self._history.records(iteration, iteration + 1).get(iteration, {})
        data = records.get(f"{SHELF}{layer.number}")
        return Body.unpack(data) if data else None
