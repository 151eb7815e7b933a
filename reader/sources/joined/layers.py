"""A run's layers, from Redis and from its history."""

import math
from collections.abc import Sequence

import numpy as np

from runfold.config.redis.layers import LayerReader
from runfold.core.attempt_history import Bodies
from runfold.core.stored.records import Layer, Stack
from runfold.reader.sources.files.saved_layers import SavedLayers
from runfold.reader.sources.joined.tiers import Tiers
from runfold.reader.sources.values import Span


class JoinedLayers:
    """`Layers`. An iteration leaves Redis whole, so the rule for results holds for these too."""

    def __init__(self, stored: LayerReader, tiers: Tiers) -> None:
        self._stored = stored
        self._tiers = tiers

    def stacks(self, first: float, last: float, count: int) -> list[Stack]:
        found = self._stored.stacks(first, last, count)
        if len(found) == count:
            last = found[-1].iteration
        span = Span(int(first), None if last == math.inf else int(last) + 1)
        split = self._tiers.split(span)
        span = span.within(Span(0, split.left.stop))
        if not span.length or (files := self._tiers.files(split)) is None:
            return found
        by_iteration = {}
        start, end = span.start, math.inf if span.stop is None else span.stop - 1
        while saved := SavedLayers(files).stacks(start, end, count):
            gone = set(split.withdrawn.tolist())
            by_iteration.update({e.iteration: e for e in saved if e.iteration not in gone})
            start = saved[-1].iteration + 1
            if len(by_iteration) >= count:
                found = [each for each in found if each.iteration < start]
                break
        by_iteration.update({each.iteration: each for each in found})
        return [by_iteration[iteration] for iteration in sorted(by_iteration)]

    def stacks_at(self, iterations: Sequence[int]) -> list[Stack]:
        found = self._stored.stacks_at(iterations)
        lacking = sorted(set(iterations).difference(each.iteration for each in found))
        saved, left = self._saved(lacking)
        found += saved.stacks_at(left) if saved else []
        return sorted(found, key=lambda each: each.iteration)

    def bodies(self, layers: Sequence[tuple[int, Layer]]) -> Bodies:
        found = self._stored.bodies(layers)
        saved, left = self._saved(sorted({at for (at, _), body in found.items() if body is None}))
        lacking = [(at, e) for at, e in layers if at in left and found[at, e.number] is None]
        return {**found, **saved.bodies(lacking)} if saved else found

    def _saved(self, lacking: list[int]) -> tuple[SavedLayers | None, list[int]]:
        """The history, if any of the iterations that Redis lacked has left it; and those."""
        if not lacking:
            return None, []
        split, listed = self._tiers.split(Span(lacking[0], lacking[-1] + 1)), np.array(lacking)
        left = listed[split.records_have_left(listed)].tolist()
        files = self._tiers.files(split) if left else None
        return SavedLayers(files) if files else None, left
