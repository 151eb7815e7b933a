"""The layers in a run's folder, from which an earlier attempt is put together."""

import math
from collections.abc import Sequence

from runfold.core.attempt_history import Bodies
from runfold.core.stored.records import Layer, LayerBody, Stack
from runfold.core.stored.tiers import LAYERS
from runfold.history.names import RECORDS
from runfold.history.reading import RunHistory
from runfold.reader.sources.files.own_values import records_at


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

    def _body(self, iteration: int, layer: Layer) -> LayerBody | None:
        return self._history.body(records_at(self._history, iteration), layer)
