"""What a drained run must hold, worked out from scratch with no regard for time or cost."""

import math
from dataclasses import dataclass
from statistics import fmean

from support.simulation import reduced


@dataclass
class Flush:
    worker: str
    started: float
    iteration: int | None
    values: dict
    counts: bool  # Whether it shows that a worker was present.


def results(flushes):
    """Iteration → key → suffix → value."""
    found, totals = {}, {}
    for iteration in sorted({each.iteration for each in flushes}):
        own = [each for each in flushes if each.iteration == iteration]
        keys = {key for each in own for key in each.values}
        metrics = found[iteration] = {key: _metric(key, own) for key in keys}
        for key, fields in metrics.items():
            if ":delta" in fields:
                totals[key] = totals.get(key, 0) + fields[":delta"]
        for key, total in totals.items():
            fields = metrics.setdefault(key, {"": "nan"})
            if ":delta" in fields or fields[""] == "nan":
                fields.update({"": total, ":delta": fields.get(":delta", 0)})
    return found


def latest(found):
    return {key: fields for n in sorted(found) for key, fields in found[n].items()}


def flat(metrics):
    return {key + suffix: v for key, fields in metrics.items() for suffix, v in fields.items()}


def _metric(key, flushes):
    parts = {}
    for worker in sorted({each.worker for each in flushes}, key=_order):
        sent = [each for each in flushes if each.worker == worker and key in each.values]
        newest = max((each.started for each in sent), default=None)
        parts[worker] = [reduced(key, each.values[key]) for each in sent if each.started == newest]
    spoiled = [worker for worker, part in parts.items() for _, v in part if math.isnan(v)]
    names = [name for part in parts.values() for name, v in part if not math.isnan(v)]
    fields = {"": "nan"}
    if names:
        groups = [[v for n, v in p if n == names[0] and not math.isnan(v)] for p in parts.values()]
        values = [v for group in groups for v in group]
        fields = {"": sum(values)}
        if names[0] == "lifetime_sum":
            fields[":delta"] = sum(values)
        elif names[0] == "mean":
            means = [fmean(group) for group in groups if group]
            fields = {"": fmean(means), ":pooled": fmean(values), ":count": len(values)}
    if spoiled:
        fields |= {":nan": len(spoiled), ":nonfinite_workers": list(dict.fromkeys(spoiled))}
    return fields


def _order(worker):
    return worker.startswith("guest/"), worker
