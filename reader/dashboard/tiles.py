"""The Workers tab: a run's findings, and a tile for each worker. Pure."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from statistics import median
from typing import Any

from runfold.core.names import GUEST_PREFIX, worker_order
from runfold.reader.findings.finding import Finding, StackGroup
from runfold.reader.findings.phrases import ranks
from runfold.reader.sources.health import WorkerHealth

_MOST_FINDINGS, _MOST_GROUPS = 30, 12


@dataclass(frozen=True)
class OwnParts:
    """The workers' parts in one iteration."""

    iteration: int
    missing: Sequence[str]
    values: Mapping[str, Mapping[str, float]]  # Key → worker → value. Empty where none are kept.
    has_only_extremes: bool = False  # History keeps only those, of many workers.


def tiles(
    known: Sequence[WorkerHealth],
    recent: Sequence[OwnParts],
    key: str | None,
    findings: Sequence[Finding],
) -> list[dict[str, Any]]:
    """A row for each worker, with its values of `key`. `recent` is in iteration order."""
    rows = {each.worker: asdict(each) for each in known}
    for worker in recent[-1].missing if recent else ():
        rows.setdefault(worker, _unknown(worker, "absent"))
    kinds: dict[str, dict[str, None]] = defaultdict(dict)
    for finding in findings:
        for worker in finding.workers:
            kinds[worker][finding.kind] = None
    for senders in (kinds, *(values for each in recent for values in each.values.values())):
        for worker in senders:  # They may be of an earlier attempt.
            rows.setdefault(worker, _unknown(worker, "closed"))
    missing, typical = [set(each.missing) for each in recent], _typical(recent, key or "")
    for worker, row in rows.items():
        row["values"] = [each.values.get(key or "", {}).get(worker) for each in recent]
        row["value"] = typical.get(worker)
        row["missed"] = sum(worker in names for names in missing)
        row["kinds"] = list(kinds.get(worker, ()))
    return [rows[worker] for worker in sorted(rows, key=worker_order)]


def most_telling(
    recent: Sequence[OwnParts], timed: Sequence[str], findings: Sequence[Finding]
) -> str | None:
    """The timer that a finding names, or else the longest one."""
    if named := next((each.where for each in findings if each.where in timed), None):
        return named
    return max(timed, key=lambda key: max(_typical(recent, key).values(), default=0), default=None)


def cards(findings: Sequence[Finding]) -> dict[str, Any]:
    """Workers are named in words, so this stays small however many there are."""
    shown = [
        {
            "kind": each.kind,
            "who": named(each),
            "lines": each.detail.split("\n"),
            "groups": [_group(group) for group in each.groups[:_MOST_GROUPS]],
            "more_groups": max(0, len(each.groups) - _MOST_GROUPS),
        }
        for each in findings[:_MOST_FINDINGS]
    ]
    return {"findings": shown, "more_findings": len(findings) - len(shown)}


def named(finding: Finding) -> str:
    return ranks(finding.workers) if finding.workers else ""


def _group(group: StackGroup) -> dict[str, Any]:
    return {**vars(group), "workers": len(group.workers), "who": ranks(group.workers)}


def _unknown(worker: str, state: str) -> dict[str, Any]:
    guest = worker.startswith(GUEST_PREFIX)
    return {"worker": worker, "guest": guest, "state": state, "iteration": None, "refused": 0}


def _typical(recent: Sequence[OwnParts], key: str) -> dict[str, float]:
    """Each worker's median, which one pause does not move."""
    own: dict[str, list[float]] = {}
    for each in recent:
        for worker, value in each.values.get(key, {}).items():
            own.setdefault(worker, []).append(value)
    return {worker: median(values) for worker, values in own.items()}
