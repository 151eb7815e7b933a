"""An iteration's result, put together from what each start of the job logged in it.

Snapshots of different starts are never merged. Each start's become a layer, and an attempt's result
is the layers that it shows, laid over each other key by key. The aggregator does this for the run
as it stands, and a reader for an earlier attempt.
"""

import math
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from runfold.core.fields import base_key, evaluation_of
from runfold.core.merge import Merged, drop_shadowed
from runfold.core.result import ABOUT
from runfold.core.stored.records import Layer, LayerBody, Process, Texts
from runfold.core.stored.text import parse, render, render_fields
from runfold.core.stored.tree import Tree, View
from runfold.core.wire.snapshot import Snapshot

NONFINITE = (":nan", ":inf", ":nonfinite_workers")

_ATTENDANCE = (":status", ":workers", ":expected", ":missing")


class Lineage:
    """A tree and the processes that it was decided from: whose values each attempt shows."""

    def __init__(self, tree: Tree, processes: Mapping[str, Process]) -> None:
        self.tree = tree
        self.processes = processes
        self._views: dict[int, View] = {}

    def view(self, attempt: int) -> View:
        if attempt not in self._views:
            self._views[attempt] = self.tree.view(attempt)
        return self._views[attempt]

    def start_of(self, author: str | None) -> int:
        process = self.processes.get(author or "")
        return process.start if process else 0

    def shown(self, layers: Sequence[Layer], iteration: int, attempt: int) -> list[Layer]:
        """The layers that an attempt shows, the one that stands over all others last."""
        view = self.view(attempt)
        found = [e for e in reversed(layers) if iteration <= view.get(self.start_of(e.author), -1)]
        # A new verdict can give one start two layers. The sealed one, which comes first, stands.
        return sorted(found, key=lambda e: self.start_of(e.author)) if len(found) > 1 else found

    def by_start(
        self,
        snapshots: Mapping[bytes, Snapshot],
        hosts: Mapping[bytes, str | None],
        iteration: int,
        sealed: Collection[int] = (),
    ) -> dict[int, dict[bytes, Snapshot]]:
        """An iteration's snapshots, by the start whose layer each belongs in.

        A guest's go with its host's start or, if that has nothing here, with what it inherits.
        """
        groups: dict[int, dict[bytes, Snapshot]] = defaultdict(dict)
        guests: dict[bytes, int] = {}
        for entry_id, snapshot in snapshots.items():
            if snapshot.header.guest:
                guests[entry_id] = self.start_of(hosts[entry_id])
            else:
                groups[self.start_of(snapshot.header.process)][entry_id] = snapshot
        present = sorted({*groups, *sealed})
        candidates = [*present, *sorted(set(guests.values()))]
        for entry_id, start in guests.items():
            if start not in present:
                view = self.view(self.tree.attempt_of(start))
                start = next(each for each in candidates if iteration <= view.get(each, -1))
            groups[start][entry_id] = snapshots[entry_id]
        return groups

    def own_snapshots(self, snapshots: Iterable[Snapshot], start: int) -> list[Snapshot]:
        """Those of a start's workers."""
        workers = (each for each in snapshots if not each.header.guest)
        return [each for each in workers if self.start_of(each.header.process) == start]

    def on_server_clock(self, snapshots: Iterable[Snapshot]) -> list[Snapshot]:
        """So that a worker's later process replaces its earlier one, whatever their clocks say."""
        found = list(snapshots)
        if len({snapshot.header.worker for snapshot in found}) == len(found):
            return found
        for at, snapshot in enumerate(found):
            process = self.processes.get(snapshot.header.process)
            if process and process.clock_offset_s:
                header = replace(snapshot.header, started=process.began)
                found[at] = replace(snapshot, header=header)
        return found


@dataclass(slots=True)
class Composed:
    """A result that lacks only its lifetime totals."""

    about: dict[str, str]
    metrics: Texts
    overwriters: list[str]  # The authors whose values stand over an earlier start's.

    def add_totals(self, totals: Mapping[str, float]) -> list[str]:
        """Returns the lifetime sums that it can't show, as it uses their keys for other things."""
        metrics, hidden, has_new_fields = self.metrics, [], False
        for key, text in render_fields(totals).items():
            texts = metrics.get(key, {})
            if ":delta" in texts:
                metrics[key] = {**texts, "": text}
            elif not texts or is_valueless(texts):
                metrics[key], has_new_fields = {**texts, "": text, ":delta": "0"}, True
            else:
                hidden.append(key)
        if has_new_fields:
            self.drop_shadowed()
            hidden += totals.keys() - metrics.keys()
        return sorted(set(hidden))

    def drop_shadowed(self) -> None:
        merged = Merged(self.metrics)
        drop_shadowed(merged)
        self.add_conflicts(merged.conflicts)

    def add_conflicts(self, keys: Collection[str]) -> None:
        if keys:
            self.about[":conflicts"] = render(sorted({*keys, *conflicts_in(self.about)}))

    def fields(self) -> dict[str, str]:
        metrics = self.metrics
        own = {
            key + suffix: text for key in sorted(metrics) for suffix, text in metrics[key].items()
        }
        return self.about | own


def compose(iteration: int, shown: Sequence[tuple[Layer, LayerBody]], lineage: Lineage) -> Composed:
    """Lays layers over each other, in the order of `Lineage.shown`."""
    metrics: Texts = {}
    standing: list[tuple[Layer, LayerBody]] = []
    overwriters = []
    for layer, body in shown:
        if metrics and not metrics.keys().isdisjoint(body.metrics):
            overwriters.append(layer.author)
            # An evaluation gives way whole, even in a metric that the later one has left out.
            metrics = {
                k: t for k, t in metrics.items() if evaluation_of(k, metrics) not in body.metrics
            }
        metrics.update(body.metrics)
    for layer, body in shown:
        if len(shown) == 1 or any(metrics.get(key) is texts for key, texts in body.metrics.items()):
            standing.append((layer, body))
    standing = standing or [shown[-1]]
    # Attendance is the first start's, unless that would hide that a later one lacks a worker.
    staffed = [body for _, body in standing if body.about[":workers"] != "0"] or [standing[0][1]]
    lead = next((body for body in staffed if body.about[":status"] != "complete"), staffed[0])
    about = {
        ":iteration": str(iteration),
        **{name: lead.about[name] for name in _ATTENDANCE},
        ":revision": str(sum(layer.revision + 1 for layer, _ in shown) - 1),
        ":attempt": str(lineage.tree.attempt_of(lineage.start_of(standing[-1][0].author))),
        ":time": staffed[0].about[":time"],
    }
    composed = Composed(about, metrics, overwriters)
    composed.add_conflicts([key for _, body in standing for key in conflicts_in(body.about)])
    if len(shown) > 1:
        composed.drop_shadowed()
    return composed


def deltas_of(shown: Iterable[Layer]) -> dict[str, float]:
    """An iteration's shares of the lifetime totals."""
    return {key: delta for layer in shown for key, delta in layer.deltas.items()}


def advance(totals: Mapping[str, float], deltas: Mapping[str, float]) -> dict[str, float]:
    return {**totals, **{key: totals.get(key, 0.0) + delta for key, delta in deltas.items()}}


def body_in(result: Mapping[str, str], deltas: Collection[str]) -> LayerBody | None:
    """The body of an iteration's only layer, from its hash. None if someone has deleted that."""
    if not all(name in result for name in (*_ATTENDANCE, ":time")):
        return None
    metrics = by_metric(result)
    for key, texts in list(metrics.items()):
        is_carried = texts.get(":delta") == "0" and texts.keys() <= {"", ":delta", *NONFINITE}
        if is_carried and key not in deltas:
            del metrics[key]
            if spoiled := {suffix: texts[suffix] for suffix in NONFINITE if suffix in texts}:
                metrics[key] = {"": render(math.nan), **spoiled}
    return LayerBody({name: result[name] for name in ABOUT if name in result}, metrics)


def by_metric(result: Mapping[str, str]) -> Texts:
    metrics: Texts = {}
    for name, text in result.items():
        if name[0] != ":":
            key = base if (base := base_key(name)) in result else name
            metrics.setdefault(key, {})[name.removeprefix(key)] = text
    return metrics


def keys_digest(body: LayerBody) -> int:
    return zlib.crc32("\n".join(body.metrics).encode())


def conflicts_in(about: Mapping[str, str]) -> list[str]:
    return list(parse(about[":conflicts"])) if ":conflicts" in about else []


def is_valueless(texts: Mapping[str, str]) -> bool:
    """Whether a key had only NaNs and infinities. It then gives way to a total of that name."""
    return texts.get("") == "nan" and len(texts) > 1 and texts.keys() <= {"", *NONFINITE}
