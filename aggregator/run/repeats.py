"""Which starts log an earlier start's keys in one iteration. Pure."""

from collections.abc import Iterable, Sequence

from runfold.aggregator.run.attempts.evidence import mostly_repeats
from runfold.aggregator.run.roster import Repeat, Roster
from runfold.aggregator.run.windows import Windows
from runfold.core.key_samples import overlap, sample_of, union, union_of
from runfold.core.stored.records import Layer
from runfold.core.wire.snapshot import Snapshot


def scripts_of(snapshots: Iterable[Snapshot], is_one_script: bool) -> list[bytes]:
    """A sample of the keys of each kind of worker. A world size says that they are of one kind."""
    own = [each for each in snapshots if not each.header.guest]
    if is_one_script:
        by_table = {id(each) if each.nonfinite else each.table: each for each in own}
        samples = {union_of(map(sample_of, by_table.values()))}
    else:
        by_worker: dict[str, bytes] = {}
        for each in own:
            worker = each.header.worker
            by_worker[worker] = union(by_worker.get(worker, b""), sample_of(each))
        samples = set(by_worker.values())
    return sorted(samples - {b""})


def repeats_in(
    iteration: int, layers: Sequence[Layer], fresh: Iterable[Snapshot], roster: Roster
) -> list[Repeat]:
    """Among an iteration's layers, and the snapshots that have yet to be merged into them."""
    authors, scripts = _by_start(layers, fresh, roster)
    return [
        (authors[later], authors[earlier])
        for later in scripts
        for earlier in scripts
        if earlier < later
        and roster.may_repeat(later, earlier, iteration)
        and mostly_repeats(scripts[later], scripts[earlier])
    ]


def overwriters_in(iteration: int, windows: Windows, roster: Roster) -> list[str]:
    """Those whose values will stand over an earlier start's, as far as samples of keys show.

    Publishing tells for sure, but by then a short script has ended, and would hear no warning.
    """
    lineage, window = roster.lineage, windows.open[iteration]
    if not window.layers and len(window.workers) < 2:
        return []
    view = lineage.view(lineage.tree.current)
    authors, scripts = _by_start(window.layers, window.fresh.values(), roster)
    keys = {n: union_of(own) for n, own in scripts.items() if iteration <= view.get(n, -1)}
    return [
        authors[later]
        for later in keys
        if any(overlap(keys[later], keys[earlier]).shared for earlier in keys if earlier < later)
    ]


def _by_start(
    layers: Sequence[Layer], fresh: Iterable[Snapshot], roster: Roster
) -> tuple[dict[int, str], dict[int, list[bytes]]]:
    """One of each start's processes, and its scripts' keys."""
    start_of = roster.lineage.start_of
    authors: dict[int, str] = {}
    scripts: dict[int, list[bytes]] = {}
    for layer in layers:
        if layer.scripts and layer.author in roster.processes:
            authors.setdefault(start := start_of(layer.author), layer.author)
            scripts.setdefault(start, []).extend(layer.scripts)
    unmerged: dict[int, list[Snapshot]] = {}
    for snapshot in fresh:
        if not snapshot.header.guest:
            unmerged.setdefault(start_of(snapshot.header.process), []).append(snapshot)
    for start, snapshots in unmerged.items():
        authors.setdefault(start, snapshots[0].header.process)
        is_one_script = bool(roster.teams[start].size)
        found = [*scripts.get(start, ()), *scripts_of(snapshots, is_one_script)]
        scripts[start] = [union_of(found)] if is_one_script else found
    return authors, scripts
