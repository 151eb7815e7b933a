"""An earlier attempt's results, put together from the run's layers as they are read."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, takewhile
from typing import Protocol

import numpy as np

from runfold.core.attempt_history import Bodies, Recipe, latest_of, recipes
from runfold.core.layers import Composed, Lineage
from runfold.core.result import Result
from runfold.core.stored.records import Layer, Stack
from runfold.reader.sources.hashes import Hash, result_of
from runfold.reader.sources.results import HashResults
from runfold.reader.sources.values import Iterations, Span

_STACKS_PAGE = 2_000
_BODIES_PAGE = 100


class Layers(Protocol):
    """One run's stacks, and the bodies of their layers."""

    def stacks(self, first: float, last: float, count: int) -> list[Stack]:
        """The lowest from `first` through `last`: about `count`, and none only at the end."""

    def stacks_at(self, iterations: Sequence[int]) -> list[Stack]: ...

    def bodies(self, layers: Sequence[tuple[int, Layer]]) -> Bodies: ...


class ComposedResults(HashResults):
    """`Results`. Each call goes through the layers' records from iteration 0."""

    def __init__(self, layers: Layers, lineage: Lineage, attempt: int) -> None:
        self._layers = layers
        self._lineage = lineage
        self._attempt = attempt

    def iterations(self, spans: Sequence[Span]) -> Iterations:
        found = (each.iteration for each in self._recipes(Span()))
        return np.array([n for n in found if any(span.holds(n) for span in spans)], np.int64)

    def newest(self, count: int) -> list[int]:
        return list(self.iterations([Span()])[-count:].tolist())

    def count(self) -> int:
        return len(self.iterations([Span()]))

    def hash(self, iteration: int) -> Hash:
        return next(self.pages(Span(iteration, iteration + 1)), [{}])[0]

    def pages(self, span: Span) -> Iterator[list[Hash]]:
        hashes = (_encoded(each.fields()) for each in self._read(self._recipes(span)) if each)
        while page := list(islice(hashes, _BODIES_PAGE)):
            yield page

    def cells(self, iterations: Sequence[int], names: Sequence[bytes]) -> list[list[bytes | None]]:
        rows: dict[int, list[bytes | None]] = {n: [None] * len(names) for n in iterations}
        wanted = (each for each in self._recipes(Span()) if each.iteration in rows)
        for result in filter(None, self._read(wanted)):
            stored = _encoded(result.fields())
            rows[int(stored[b":iteration"])] = [stored.get(name) for name in names]
        return [rows[iteration] for iteration in iterations]

    def latest(self, suffix: str) -> Result | None:
        fields = latest_of(self._recipes(Span()), self._read)
        return result_of(fields, lambda field: field.endswith(suffix)) if fields else None

    def _recipes(self, span: Span) -> Iterator[Recipe]:
        stop = math.inf if span.stop is None else span.stop
        stacks = takewhile(lambda stack: stack.iteration < stop, self._stacks())
        return (e for e in recipes(stacks, self._lineage, self._attempt) if span.holds(e.iteration))

    def _stacks(self) -> Iterator[Stack]:
        first = 0
        while page := self._layers.stacks(first, math.inf, _STACKS_PAGE):
            yield from page
            first = page[-1].iteration + 1

    def _read(self, wanted: Iterable[Recipe]) -> Iterator[Composed | None]:
        rest = iter(wanted)
        while page := list(islice(rest, _BODIES_PAGE)):
            while True:  # An aggregator may move a body between the two reads.
                bodies = self._layers.bodies([part for each in page for part in each.parts()])
                if page == (page := self._as_now(page)):
                    break
            yield from (each.result(bodies, self._lineage) for each in page)

    def _as_now(self, page: list[Recipe]) -> list[Recipe]:
        stacks = self._layers.stacks_at([each.iteration for each in page])
        now = {
            each.iteration: each.layers for each in recipes(stacks, self._lineage, self._attempt)
        }
        return [each._replace(layers=now.get(each.iteration, [])) for each in page]


def _encoded(fields: dict[str, str]) -> Hash:
    return {name.encode(): text.encode() for name, text in fields.items()}
