"""Which workers are slow, silent or sending NaNs, over a few iterations. Pure."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from statistics import median
from typing import Any

from runfold.core.names import GUEST_PREFIX, worker_order
from runfold.reader.sources.health import WorkerHealth

_SLOW_RATIO = 1.5
# A worker that doubles a timer of microseconds holds nobody up.
_SLOW_SHARE = 0.05


@dataclass(frozen=True)
class Evidence:
    """What one iteration says about its workers."""

    iteration: int
    missing: Sequence[str]
    nonfinite: Mapping[str, Sequence[str]]  # Key → who sent NaN or ±inf.
    values: Mapping[str, Mapping[str, float]]  # Key → worker → value. Empty if they are not kept.
    has_only_extremes: bool = False  # Of some key's `values`.


def diagnose(
    known: Sequence[WorkerHealth], recent: Sequence[Evidence], timed: Sequence[str], key: str | None
) -> list[dict[str, Any]]:
    """A row for each worker, with its values of `key`. `recent` is in iteration order."""
    rows = {each.worker: asdict(each) for each in known}
    lacking = set(recent[-1].missing if recent else ())
    for worker in lacking:
        row = rows.setdefault(worker, _unknown(worker, "absent"))
        came_back = row["iteration"] is not None and row["iteration"] > recent[-1].iteration
        if row["state"] == "closed" and not came_back:
            row["state"] = "gone"  # The others went on: it may have crashed.
    for each in recent:
        for senders in (*each.values.values(), *each.nonfinite.values()):
            for worker in senders:  # They may be of an earlier attempt.
                rows.setdefault(worker, _unknown(worker, "closed"))
    slow, missing = _stragglers(recent, timed), [set(each.missing) for each in recent]
    typical = _typical(recent, key or "")
    for worker, row in rows.items():
        row["values"] = [each.values.get(key or "", {}).get(worker) for each in recent]
        row["value"] = typical.get(worker)
        row["slow"] = slow.get(worker)
        row["missed"] = sum(worker in names for names in missing)
        row["late"] = row["state"] in ("live", "closed") and worker in lacking
        row["nonfinite"] = {}
    for each in recent:
        for name, workers in each.nonfinite.items():
            for worker in workers:
                rows[worker]["nonfinite"].setdefault(name, each.iteration)
    return [rows[worker] for worker in sorted(rows, key=worker_order)]


def most_telling(recent: Sequence[Evidence], timed: Sequence[str]) -> str | None:
    """The timer that shows the worst straggler, or else the longest one."""
    if slow := _stragglers(recent, timed).values():
        return str(max(slow, key=lambda each: each["excess_s"])["key"])
    return max(timed, key=lambda key: max(_typical(recent, key).values(), default=0), default=None)


def finite(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _unknown(worker: str, state: str) -> dict[str, Any]:
    guest = worker.startswith(GUEST_PREFIX)
    return {"worker": worker, "guest": guest, "state": state, "iteration": None, "refused": 0}


def _typical(recent: Sequence[Evidence], key: str) -> dict[str, float]:
    """Each worker's median, so that one pause does not make a straggler."""
    own: dict[str, list[float]] = {}
    for each in recent:
        for worker, value in each.values.get(key, {}).items():
            own.setdefault(worker, []).append(value)
    return {worker: median(values) for worker, values in own.items()}


def _stragglers(recent: Sequence[Evidence], timed: Sequence[str]) -> dict[str, dict[str, Any]]:
    """For each slow worker, the timer in which it loses most against the median worker."""
    typical = {key: times for key in timed if (times := _typical(recent, key))}
    usual = {key: median(times.values()) for key, times in typical.items()}
    least_s = _SLOW_SHARE * max(usual.values(), default=0)
    found = [
        (seconds - usual[key], worker, key, seconds / usual[key])
        for key, times in typical.items()
        for worker, seconds in times.items()
        if seconds >= _SLOW_RATIO * usual[key] > 0 and seconds - usual[key] >= least_s
    ]
    return {
        worker: {"key": key, "ratio": ratio, "excess_s": excess_s}
        for excess_s, worker, key, ratio in sorted(found)
    }
