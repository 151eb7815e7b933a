"""A run in layout 1, brought to the present layout.

Layers go first, under keys that layout 1 does not use, so readers notice nothing and an interrupted
migration simply begins again. The last commit switches all the rest at once.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain, takewhile
from typing import Any

from runfold.aggregator import changes as change
from runfold.aggregator.changes import Change
from runfold.aggregator.store.run_store import Store
from runfold.core.key_samples import sample, union_of
from runfold.core.layers import Lineage, advance, body_in, by_metric, deltas_of, keys_digest
from runfold.core.stored import layout1
from runfold.core.stored.records import UNNUMBERED, Layer, Place, RunState, Stack
from runfold.core.stored.tree import Tree

_Step = tuple[list[Change], dict[str, Any]]  # One commit, and its fields for `meta`.
_UNFINISHED = {"layout": 1}


def migrate(store: Store, state: RunState, tree: Tree) -> Iterator[_Step]:
    """Each step must be committed before the next is asked for."""
    return _Migration(store, state, tree).steps()


class _Migration:
    """A layer's number is that of the attempt whose archive held it, or else the last one's."""

    def __init__(self, store: Store, state: RunState, tree: Tree) -> None:
        self._store, self._state, self._tree = store, state, tree
        stored = store.load_processes().items()
        self._processes = {name: layout1.process_of(name, old, tree) for name, old in stored}
        self._lineage = Lineage(tree, self._processes)
        self._authors = layout1.authors_of(self._processes)
        self._archived: dict[int, list[int]] = {}
        self._reached = state.highest
        self._work: dict[int, dict[int, Layer]] = {}  # By start and iteration.

    def steps(self) -> Iterator[_Step]:
        # An earlier try may have left some, and an aggregator of layout 1 may have gone on since.
        for stacks in self._pages():
            yield list(map(_removal, stacks)), _UNFINISHED
        firsts: dict[int, tuple[int, dict[str, str]]] = {}
        for attempt in range(len(self._tree.attempts)):
            archive, first = attempt if attempt < self._tree.current else None, 0
            while page := self._store.layout1_results(archive, first):
                yield self._layers(attempt, page), _UNFINISHED
                firsts.setdefault(attempt, next(iter(page.items())))
                self._archived.setdefault(attempt, []).extend(page)
                first = max(page) + 1
                self._reached = max(self._reached, first - 1)
        yield self._removed_shares(), _UNFINISHED
        for attempt, (iteration, result) in sorted(firsts.items(), key=lambda each: each[1][0]):
            if attempt < self._tree.current:
                yield self._lost_shares(attempt, iteration, result), _UNFINISHED
        yield self._switch()

    def _pages(self) -> Iterator[list[Stack]]:
        first = 0
        while page := self._store.results.stacks_from(first):
            yield page
            first = page[-1].iteration + 1

    def _layers(self, attempt: int, page: Mapping[int, Mapping[str, str]]) -> list[Change]:
        is_current, changes = attempt == self._tree.current, list[Change]()
        stored = self._store.results.stacks_between(min(page), max(page))
        stacks = {stack.iteration: stack.layers for stack in stored}
        totals = self._store.results.totals_between(min(page), max(page)) if is_current else {}
        for iteration, result in page.items():
            deltas = totals[iteration].deltas if iteration in totals else _deltas_in(result)
            if not (body := body_in(result, deltas)):
                continue
            layer = Layer(
                self._authors.get(int(result[":attempt"]), ""),
                attempt,
                Place.RESULT if is_current else Place.SHELF,
                revision=int(result[":revision"]),
                time=float(result[":time"]),
                snapshots=-1,
                deltas=deltas,
                scripts=[sample(body.metrics)] if body.metrics else [],
                keys_digest=keys_digest(body),
            )
            self._work.setdefault(int(result[":attempt"]), {})[iteration] = layer
            earlier = stacks.get(iteration, [])
            shelved = {} if is_current else {attempt: body}
            changes.append(change.SaveStack(Stack(iteration, [*earlier, layer]), False, shelved))
        return changes

    def _removed_shares(self) -> list[Change]:
        """What keep_iterations has left of the run as it stands."""
        tree, totals = self._tree, self._store.results.totals_between(0, self._state.floor)
        return [
            self._stub(iteration, layout1.start_at(iteration, tree), each.deltas, tree.current)
            if each.deltas
            else change.DropTotals(iteration, iteration)
            for iteration, each in totals.items()
        ]

    def _lost_shares(self, attempt: int, first: int, result: Mapping[str, str]) -> list[Change]:
        """Layout 1 kept no shares of an archive's removed iterations, but its totals tell."""
        view, standing = self._lineage.view(attempt), self._lineage.view(self._tree.current)
        writer = min(start for start, last in view.items() if first - 1 <= last)
        if first - 1 <= standing.get(writer, -1) or not (deltas := _deltas_in(result)):
            return []
        totals = deltas
        for stack in takewhile(
            lambda each: each.iteration < first, chain.from_iterable(self._pages())
        ):
            shown = self._lineage.shown(stack.layers, stack.iteration, attempt)
            if any(each.place != Place.NOWHERE or stack.iteration == first - 1 for each in shown):
                return []  # Removal goes oldest first, so nothing is missing after this.
            totals = advance(totals, deltas_of(shown))
        lost = {
            key: float(result[key]) - totals[key]
            for key in deltas
            if not math.isclose(float(result[key]), totals[key])
        }
        return [self._stub(first - 1, writer, lost, attempt)] if lost else []

    def _stub(self, iteration: int, writer: int, deltas: dict[str, float], number: int) -> Change:
        stacks = self._store.results.stacks_between(iteration, iteration)
        others = [each for stack in stacks for each in stack.layers if each.number != number]
        stub = Layer(self._authors.get(writer, ""), number, Place.NOWHERE, deltas=deltas)
        return change.SaveStack(Stack(iteration, [stub, *others]), False, {})

    def _switch(self) -> _Step:
        store, state = self._store, self._state
        for author in self._authors.values():
            self._processes[author].removed_through = state.floor
        self._note_work()
        changes: list[Change] = [change.SaveProcesses(self._processes)]
        for iteration, data in store.layout1_windows().items():
            record, hosts = layout1.window_of(data), store.held(iteration)
            if iteration != UNNUMBERED:
                layers = sum(
                    len(each.layers) for each in store.results.stacks_between(iteration, iteration)
                )
                record.sealed = max(layers - bool(record.merged), 0)
                hosts = dict.fromkeys(
                    hosts, self._authors.get(layout1.start_at(iteration, self._tree))
                )
            changes += change.ForgetHeld(iteration), change.SaveWindow(iteration, record, hosts)
            self._reached = max(self._reached, iteration)
        for attempt in range(self._tree.current):
            changes.append(change.DropArchive(attempt, self._archived.get(attempt, [])))
        new = replace(state, layout1_attempts=[], reached=max(self._reached, state.floor))
        return changes, {"state": new.pack(), "tree": self._tree.pack()}

    def _note_work(self) -> None:
        """Later verdicts need a start's keys and its flush interval, which its results show."""
        for start, layers in self._work.items():
            own = [p for p in self._processes.values() if p.settled and p.start == start]
            keys = union_of(script for each in layers.values() for script in each.scripts)
            iterations = sorted(layers)
            for process in own:
                process.keys = keys
                if advances := bisect_right(iterations, process.iteration):
                    process.first, process.advances = iterations[0], advances
                    process.first_flushed = layers[iterations[0]].time


def _removal(stack: Stack) -> Change:
    shelved = dict.fromkeys(each.number for each in stack.layers)
    return change.SaveStack(Stack(stack.iteration, []), False, shelved)


def _deltas_in(result: Mapping[str, str]) -> dict[str, float]:
    metrics = by_metric(result).items()
    return {key: float(texts[":delta"]) for key, texts in metrics if ":delta" in texts}
