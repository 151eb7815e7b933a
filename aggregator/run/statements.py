"""Workers' statements made into the run's record, whatever their order of arrival. Pure.

A label is that of the last process to start that gives one. The command, commit and versions are
those of the earliest start that the run still shows in full, so a resume or a second try replaces
them, and an evaluation afterwards does not.
"""

import json
import math
from collections.abc import Sequence
from typing import Any

from runfold.aggregator.changes import Change, SetMeta
from runfold.aggregator.run.arrivals import Arrival
from runfold.core.layers import Lineage
from runfold.core.limits import MAX_HOSTS
from runfold.core.names import worker_order
from runfold.core.stored.run_record import LABELS, RECORD_FIELD
from runfold.core.stored.tree import Tree
from runfold.core.wire.snapshot import Snapshot

STATEMENTS_FIELD = "statements"  # Of the run's `meta` hash.


class Statements:
    """Keeps those that a new verdict may yet need: one for each start."""

    def __init__(self, stored: bytes | None, record: bytes | None) -> None:
        self._stored = stored.decode() if stored else ""
        kept = json.loads(stored) if stored else {"labels": {}, "hosts": [], "origins": {}}
        self._labels: dict[str, list[Any]] = kept["labels"]  # When its giver began, and its value.
        self._hosts: set[str] = set(kept["hosts"])
        self._origins: dict[str, dict[str, Any]] = kept["origins"]  # By process.
        self._record = record.decode() if record else ""
        self._tree: Tree | None = None  # That the record was made for.

    def take(self, arrivals: Sequence[Arrival], lineage: Lineage) -> None:
        for arrival in arrivals:
            snapshot = arrival.decoded
            if type(snapshot) is not Snapshot or snapshot.statement is None:
                continue
            if (process := lineage.processes.get(snapshot.header.process)) is None:
                continue
            said, self._tree = snapshot.statement.said(), None
            for name in said.keys() & LABELS:
                value = said.pop(name)
                if name not in self._labels or process.began >= self._labels[name][0]:
                    self._labels[name] = [process.began, value]
            if (host := said.pop("host", None)) and len(self._hosts) < MAX_HOSTS:
                self._hosts.add(host)
            if said and not process.guest:
                self._origins[process.name] = self._origins.get(process.name, {}) | said

    def changes(self, lineage: Lineage) -> list[Change]:
        """All that has changed since the last call."""
        if lineage.tree is self._tree or not (self._labels or self._hosts or self._origins):
            return []
        self._tree, hosts = lineage.tree, sorted(self._hosts)
        by_start = self._lowest_of_each_start(lineage)
        self._origins = {name: self._origins[name] for name in by_start.values()}
        view = lineage.view(lineage.tree.current)
        shown = [start for start in by_start if view.get(start) == math.inf]
        start = min(shown, default=max(by_start, default=None))
        labels = {name: value for name, (_, value) in self._labels.items()}
        origin = {} if start is None else self._origins[by_start[start]]
        record = json.dumps({**labels, **origin, "hosts": hosts}, sort_keys=True)
        kept = {"labels": self._labels, "hosts": hosts, "origins": self._origins}
        stored = json.dumps(kept, sort_keys=True)
        if (record, stored) == (self._record, self._stored):
            return []
        self._record, self._stored = record, stored
        return [SetMeta({RECORD_FIELD: record, STATEMENTS_FIELD: stored})]

    def _lowest_of_each_start(self, lineage: Lineage) -> dict[int, str]:
        givers = [p for name in self._origins if (p := lineage.processes.get(name))]
        givers.sort(key=lambda p: (worker_order(p.worker), -p.began), reverse=True)
        return {process.start: process.name for process in givers}
