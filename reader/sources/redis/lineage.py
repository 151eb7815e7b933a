"""A run's state, tree and processes, read alike from either layout."""

from collections.abc import Mapping
from typing import NamedTuple

from runfold.core.layers import Lineage
from runfold.core.stored import layout1
from runfold.core.stored.records import Process, RunState, stored_state
from runfold.core.stored.tree import Tree

META_FIELDS = "layout", "state", "tree"


class RunMeta(NamedTuple):
    """What the fields `META_FIELDS` of a run's `meta` hash hold."""

    state: RunState
    tree: Tree

    def lineage(self, packed: Mapping[bytes, bytes | None]) -> Lineage:
        """With those of the run's processes that have been read."""
        processes = {name.decode(): Process.unpack(data) for name, data in packed.items() if data}
        if self.state.layout1_attempts:
            processes = {n: layout1.process_of(n, old, self.tree) for n, old in processes.items()}
        return Lineage(self.tree, processes)

    def fork_points(self) -> list[int | None]:
        return [attempt.kept for attempt in self.tree.attempts]


def run_meta(layout: bytes | None, state: bytes | None, tree: bytes | None) -> RunMeta:
    """Raises ValueError for a later layout."""
    stored = stored_state(layout, state)
    return RunMeta(stored, layout1.stored_tree(stored, tree))
