"""Any attempt's results, and each worker's share of one, worked out from layers."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from runfold.core.fields import evaluation_of, outdated
from runfold.core.layers import Composed, Lineage, advance, compose, deltas_of
from runfold.core.merge import merge
from runfold.core.names import worker_order
from runfold.core.stored.records import Layer, LayerBody, Place, Stack
from runfold.core.wire.snapshot import Snapshot

Bodies = Mapping[tuple[int, int], LayerBody | None]  # By iteration and layer number.


class Recipe(NamedTuple):
    """What one of an attempt's results is made of."""

    iteration: int
    layers: list[Layer]
    totals: dict[str, float]

    def parts(self) -> list[tuple[int, Layer]]:
        return [(self.iteration, layer) for layer in self.layers]

    def result(self, bodies: Bodies, lineage: Lineage) -> Composed | None:
        """None if someone has deleted the values."""
        found = ((layer, bodies[self.iteration, layer.number]) for layer in self.layers)
        if not (shown := [(layer, body) for layer, body in found if body]):
            return None
        result = compose(self.iteration, shown, lineage)
        result.add_totals(self.totals)
        return result


def recipes(stacks: Iterable[Stack], lineage: Lineage, attempt: int) -> Iterator[Recipe]:
    """From all of a run's stacks, in order."""
    totals: dict[str, float] = {}
    for stack in stacks:
        shown = lineage.shown(stack.layers, stack.iteration, attempt)
        totals = advance(totals, deltas_of(shown))
        if kept := [layer for layer in shown if layer.place != Place.NOWHERE]:
            yield Recipe(stack.iteration, kept, totals)


def latest_of(
    all_recipes: Iterable[Recipe], read: Callable[[Sequence[Recipe]], Iterable[Composed | None]]
) -> dict[str, str]:
    """The fields of `latest`. It reads only the last result with each set of keys."""
    last = {tuple(layer.keys_digest for layer in each.layers): each for each in all_recipes}
    latest = Composed({}, {}, [])
    for result in filter(None, read(sorted(last.values(), key=lambda each: each.iteration))):
        latest.about = result.about
        for key, texts in latest.metrics.items():
            if texts and evaluation_of(key, result.metrics):
                latest.metrics[key] = outdated(texts)
        latest.metrics.update(result.metrics)
    about = dict(latest.about)
    latest.drop_shadowed()
    return Composed(about, latest.metrics, []).fields()


def fields_by_worker(
    snapshots: Mapping[bytes, Snapshot],
    hosts: Mapping[bytes, str | None],
    iteration: int,
    lineage: Lineage,
    attempt: int,
) -> dict[str, dict[str, Any]]:
    """Each worker's own fields, from the snapshots that an attempt's result is made of."""
    view, groups = lineage.view(attempt), lineage.by_start(snapshots, hosts, iteration)
    fields: dict[str, dict[str, Any]] = {}
    overwritten: set[str] = set()
    for start in sorted((each for each in groups if iteration <= view.get(each, -1)), reverse=True):
        own: dict[str, list[Snapshot]] = {}
        for snapshot in lineage.on_server_clock(groups[start].values()):
            own.setdefault(snapshot.header.worker, []).append(snapshot.without(overwritten))
        for worker, flushes in own.items():
            fields.setdefault(worker, {}).update(merge(flushes).fields())
        overwritten.update(*(snapshot.keys() for snapshot in groups[start].values()))
    return {worker: fields[worker] for worker in sorted(fields, key=worker_order)}
