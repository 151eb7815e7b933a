"""What the commands say about a result."""

from collections import defaultdict
from typing import Any

from runfold.cli.format import counted, is_nonfinite, some_of
from runfold.core.names import base_key
from runfold.core.result import Result


def by_metric(result: Result) -> dict[str, dict[str, Any]]:
    """Each metric's derived fields, by their suffixes."""
    metrics: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, value in result.items():
        key = base_key(name)
        if key != name and key in result:
            metrics[key][name[len(key) + 1 :]] = value
        else:
            metrics.setdefault(name, {})
    return dict(metrics)


def nonfinite_keys(result: Result) -> list[str]:
    """The metrics that were given a NaN or ±inf, or are one."""
    keys = (
        base_key(name)
        for name, value in result.items()
        if name.endswith((":nan", ":inf")) or is_nonfinite(value)
    )
    return list(dict.fromkeys(keys))


def troubles(result: Result) -> list[str]:
    """A phrase for each thing that the user should know of."""
    found = []
    if keys := nonfinite_keys(result):
        senders = (result.get(f"{key}:nonfinite_workers") for key in keys)
        workers = list(dict.fromkeys(str(w) for ws in senders if isinstance(ws, list) for w in ws))
        source = f" from worker {some_of(workers)}" if workers else ""
        found.append(f"NaN or inf in {some_of(keys, 3)}{source}")
    if result.missing:
        found.append(f"missing worker {some_of(result.missing)}")
    elif result.status != "complete":
        found.append(f"missing {counted(result.expected - result.workers, 'worker')}")
    if result.conflicts:
        found.append(f"conflicting definitions of {some_of(result.conflicts, 3)}")
    return found
