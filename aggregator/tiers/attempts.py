"""The tables under `attempts/`, which follow from a folder's other tables.

An earlier attempt has a result there wherever it shows a layer of its own that the run as it
stands does not. They are for other tools: runfold itself composes any attempt from the layers.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from runfold.aggregator.store.tiers import PAGE_FIELDS
from runfold.core.attempt_history import Recipe, recipes
from runfold.core.layers import Lineage
from runfold.core.own_values import OwnValues, overlaid
from runfold.core.stored.records import Place, Process, Stack
from runfold.core.stored.tiers import MARK_FIELD, HistoryMark, SavedRecords
from runfold.core.stored.tree import Tree
from runfold.history.names import RECORDS, RESULTS, WORKERS, of_attempt
from runfold.history.reading import RunHistory
from runfold.history.rows import Rows
from runfold.history.writing import Edit, RunWriter

_Hashes = Mapping[str, Mapping[bytes, bytes]]
_Own = tuple[int, dict[str, str], OwnValues | None]  # An iteration, its hash, and its workers'.


def lineage_in(hashes: _Hashes) -> Lineage:
    packed = hashes.get("meta", {}).get(b"tree")
    tree = Tree.unpack(packed) if packed else Tree()
    stored = hashes["processes"] if len(tree.starts) > 1 else {}  # Or all are of start 0.
    return Lineage(tree, {name.decode(): Process.unpack(data) for name, data in stored.items()})


class EarlierAttempts:
    """Notes what a save changes, and writes anew the tables that this bears on."""

    def __init__(self) -> None:
        self._first_total: dict[int, int] = {}  # By start: from here on its totals have changed.
        self._spans: dict[int, list[int]] = {}  # By start: the span in which its layers have.

    def note(self, old: Stack, new: Stack, lineage: Lineage) -> None:
        if not lineage.tree.current:
            return
        iteration = new.iteration
        for author, *_ in _identities(old) ^ _identities(new):
            span = self._spans.setdefault(lineage.start_of(author), [iteration, iteration])
            span[:] = min(span[0], iteration), max(span[1], iteration)
        for author, *_ in _shares(old) ^ _shares(new):
            start = lineage.start_of(author)
            self._first_total[start] = min(iteration, self._first_total.get(start, iteration))

    def update(self, writer: RunWriter, hashes: _Hashes, lineage: Lineage) -> None:
        before = lineage_in(writer.manifest.hashes)
        has_totals = HistoryMark.unpack(hashes["meta"][MARK_FIELD.encode()]).has_had_totals
        for attempt in range(max(before.tree.current, lineage.tree.current)):
            is_same = _basis(before, attempt) == _basis(lineage, attempt)
            first = self._first_change(lineage, attempt) if is_same else 0
            if first is not None:
                _drop(writer, attempt, first)
                _write(writer, attempt, _own(writer.staged, lineage, attempt, first, has_totals))
        self._first_total, self._spans = {}, {}

    def _first_change(self, lineage: Lineage, attempt: int) -> int | None:
        if not (hidden := _hidden_after(lineage, attempt)):
            return None
        view, own_from = lineage.view(attempt), min(hidden.values()) + 1
        firsts = [n for start, n in self._first_total.items() if n <= view.get(start, -1)]
        for start, (first, last) in self._spans.items():
            if max(first, own_from) <= min(last, view.get(start, -1)):
                firsts.append(first)
        return min(firsts, default=None)


def _identities(stack: Stack) -> set[tuple[str, int, int, bool]]:
    """Moving a layer between the hash and the shelf changes none."""
    return {(e.author, e.number, e.revision, e.place == Place.NOWHERE) for e in stack.layers}


def _shares(stack: Stack) -> set[tuple[str, str, float]]:
    return {(each.author, *delta) for each in stack.layers for delta in each.deltas.items()}


def _hidden_after(lineage: Lineage, attempt: int) -> dict[int, float]:
    """An attempt's own starts that the last one hides, each with the last iteration it shows."""
    tree = lineage.tree
    shown = lineage.view(tree.current)
    own = [n for n, start in enumerate(tree.starts) if start.attempt == attempt < tree.current]
    return {n: shown.get(n, -1) for n in own if shown.get(n) != math.inf}


def _basis(lineage: Lineage, attempt: int) -> Any:
    """All that an attempt's tables depend on, apart from the layers."""
    if not (hidden := _hidden_after(lineage, attempt)):
        return None
    view = lineage.view(attempt)
    authors = {n: p.start for n, p in lineage.processes.items() if p.start in view and not p.guest}
    return hidden, view, authors, [lineage.tree.attempt_of(start) for start in view]


def _drop(writer: RunWriter, attempt: int, first: int) -> None:
    results, workers = of_attempt(attempt, RESULTS), of_attempt(attempt, WORKERS)
    gone = writer.staged.iterations(first, table=results).tolist()
    writer.stage(
        {results: Edit(gone, Rows.of_hashes({})), workers: Edit(gone, Rows.of_workers({}))}
    )


def _write(writer: RunWriter, attempt: int, own: Iterator[_Own]) -> None:
    for first in own:
        page = [first, *islice(own, PAGE_FIELDS // len(first[1]))]
        iterations = [iteration for iteration, _, _ in page]
        results = Rows.of_hashes({iteration: fields for iteration, fields, _ in page})
        workers = Rows.of_own_values([(n, values) for n, _, values in page if values])
        writer.stage(
            {
                of_attempt(attempt, RESULTS): Edit(iterations, results),
                of_attempt(attempt, WORKERS): Edit(iterations, workers),
            }
        )


def _own(
    files: RunHistory, lineage: Lineage, attempt: int, first: int, has_totals: bool
) -> Iterator[_Own]:
    if not (hidden := _hidden_after(lineage, attempt)):
        return
    first = max(first, int(min(hidden.values())) + 1)

    def is_own(recipe: Recipe) -> bool:
        lasts = (hidden.get(lineage.start_of(each.author), math.inf) for each in recipe.layers)
        return recipe.iteration >= first and recipe.iteration > min(lasts)

    stacks = _stacks(files, 0 if has_totals else first)
    for recipe in filter(is_own, recipes(stacks, lineage, attempt)):
        iteration = recipe.iteration
        records = SavedRecords(iteration, files.records(iteration, iteration + 1)[iteration])
        bodies = {(iteration, each.number): files.body(records, each) for each in recipe.layers}
        if result := recipe.result(bodies, lineage):
            parts = list(filter(None, (files.own_values(records, e) for e in recipe.layers)))
            yield iteration, result.fields(), overlaid(parts) if parts else None


def _stacks(files: RunHistory, first: int) -> Iterable[Stack]:
    return (each.stack for rows in files.rows(RECORDS, first) for each in rows.records())
