"""What a result's fields say, as numbers and in words."""

import math

from runfold.core.fields import base_key, parent_key
from runfold.core.reducers.evaluation.report import EVALUATION
from runfold.core.result import Result
from runfold.reader.wording import workers_named


def is_derived(field: str, result: Result) -> bool:
    """A key may look like a derived field, as `ratio:max` does where there is no `ratio`."""
    return ":" in field and (key := base_key(field)) != field and key in result


def as_number(value: object) -> float | None:
    """A bool is 0 or 1. An item may be an int that no float can hold."""
    if isinstance(value, float) or (isinstance(value, int) and value.bit_length() <= 1023):
        return float(value)
    return None


def finite(value: object) -> bool:
    return (number := as_number(value)) is not None and math.isfinite(number)


def is_undefined(key: str, result: Result) -> bool:
    """Whether the result has this metric's evaluation, and that gives it no value."""
    value = result.get(key, math.nan)
    if not (isinstance(value, float) and math.isnan(value)) or f"{key}:nonfinite_workers" in result:
        return False
    return (parent := parent_key(key)) is not None and result.get(f"{parent}:kind") == EVALUATION


def nonfinite(key: str, result: Result) -> str:
    """Such as "2 NaN from worker 3"; empty if the key is all finite."""
    senders = result.get(f"{key}:nonfinite_workers")
    if isinstance(senders, list):
        counts = [(result.get(f"{key}:{word.lower()}"), word) for word in ("NaN", "inf")]
        found = " and ".join(f"{count} {word}" for count, word in counts if count)
        return f"{found} from {workers_named(list(map(str, senders)))}"
    if is_undefined(key, result):
        return ""
    value = result[key]  # An item is kept as it is, and a total may overflow.
    return f"the value {value}" if isinstance(value, float) and not math.isfinite(value) else ""
