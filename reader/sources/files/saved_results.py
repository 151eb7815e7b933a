"""The results in a run's folder."""

from collections.abc import Iterator, Sequence

import numpy as np

from runfold.core.result import Result
from runfold.history.names import RESULTS
from runfold.history.reading import RunHistory
from runfold.history.rows import Rows
from runfold.reader.sources.blocks import block_of, column_at
from runfold.reader.sources.hashes import as_result, result_of
from runfold.reader.sources.values import Block, Column, FieldsOf, Flags, Iterations, Selects, Span


class SavedResults:
    """`Results`: those of the run as it stood at its last save."""

    def __init__(self, history: RunHistory) -> None:
        self.history = history

    def iterations(self, spans: Sequence[Span]) -> Iterations:
        if not spans:
            return np.empty(0, np.int64)
        found = self.history.iterations(spans[0].start, spans[-1].stop)
        return found[np.logical_or.reduce([span.holds_each(found) for span in spans])]

    def newest(self, count: int) -> list[int]:
        start, lacking = 0, count
        for part in reversed(self.history.manifest.tables.get(RESULTS, [])):
            if lacking > 0:
                start, lacking = part.first, lacking - part.iterations
        return list(self.history.iterations(start)[-count:].tolist())

    def count(self) -> int:
        return sum(part.iterations for part in self.history.manifest.tables.get(RESULTS, []))

    def result(self, iteration: int) -> Result | None:
        return next(self.results(Span(iteration, iteration + 1), None), None)

    def results(self, span: Span, selects: Selects | None) -> Iterator[Result]:
        hashes: Iterator[tuple[int, dict[str, str]]]
        if isinstance(selects, FieldsOf):
            files = self.history.files(*span, _stems(selects))
            in_order = (Rows.joined(groups).by_iteration() for groups in files if groups)
            hashes = (each for rows in in_order for each in rows.hashes())
        else:
            hashes = self.history.hashes(*span, selects and (lambda f: f[0] == ":" or selects(f)))
        return (result_of(stored, selects) for _, stored in hashes)

    def blocks(self, span: Span, selects: Selects | None) -> Iterator[Block]:
        stems = _stems(selects) if isinstance(selects, FieldsOf) else None
        return (block_of(groups, selects) for groups in self.history.files(*span, stems))

    def columns(self, iterations: Iterations, fields: Sequence[str]) -> dict[str, Column]:
        start, stop = (int(iterations[0]), int(iterations[-1]) + 1) if len(iterations) else (0, 0)
        curves = self.history.curves(fields, start, stop)
        return {f: column_at(iterations, [curves[f]] if f in curves else []) for f in fields}

    def in_columns(self, iterations: Iterations) -> Flags:
        return np.ones(len(iterations), bool)

    def latest(self, suffix: str) -> Result | None:
        stored = self.history.manifest.hashes.get("latest", {})
        return as_result(stored, (lambda field: field.endswith(suffix)) if suffix else None)


def _stems(selects: FieldsOf) -> set[str]:
    return {*selects.about, *selects.keys, *(f"{key}:" for key in selects.keys)}
