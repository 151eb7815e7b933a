"""Each worker's own values, and whether they are all there. Pure."""

import math
from collections.abc import Mapping
from typing import Any

from runfold.core.own_values import ALL_UP_TO, AT_EACH_END
from runfold.core.result import Result

ONLY_EXTREMES = (
    f"of a key that more than {ALL_UP_TO} workers sent, a sealed iteration keeps the "
    f"{AT_EACH_END} lowest, the {AT_EACH_END} highest and the senders of NaNs"
)


def values_of(field: str, parts: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    return {worker: fields[field] for worker, fields in parts.items() if field in fields}


def may_be_extremes(key: str, values: Mapping[str, Any], result: Result) -> bool:
    """Whether history has left the other workers out. It does not record how many sent a key."""
    if result.workers <= ALL_UP_TO or not 2 * AT_EACH_END <= len(values) < result.workers:
        return False
    spoilers = set(map(str, result.get(f"{key}:nonfinite_workers", ())))
    others = [v for worker, v in values.items() if worker not in spoilers and not _is_nan(v)]
    return len(others) <= 2 * AT_EACH_END or result.revision > 0  # Laggards' come on top.


def _is_nan(value: object) -> bool:
    return isinstance(value, float) and math.isnan(value)
