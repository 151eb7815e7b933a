"""Stats of any library, known by the names of their fields."""

import dataclasses
import math
import sys
from collections import deque
from collections.abc import Mapping, ValuesView
from typing import Any

import numpy as np

from runfold.core.numbers import to_floats, without_torch
from runfold.core.reducers.base import Floats
from runfold.core.reducers.record import SUMMARY_FIELDS, join


def fields_of(stats: Any) -> dict[Any, Any] | None:
    """The fields of a mapping, named tuple, dataclass or pydantic model; None for all else."""
    if isinstance(stats, Mapping):
        return dict(stats)
    if isinstance(stats, tuple) and hasattr(stats, "_fields"):
        return dict(zip(stats._fields, stats, strict=True))
    # Until someone has imported pydantic, there are no models.
    if isinstance(stats, getattr(sys.modules.get("pydantic.main"), "BaseModel", ())):
        model: Any = stats
        computed = {name: getattr(model, name) for name in type(model).model_computed_fields}
        return dict(model) | computed
    if not dataclasses.is_dataclass(stats) or isinstance(stats, type):
        return None
    fields = {field.name: getattr(stats, field.name, None) for field in dataclasses.fields(stats)}
    if hasattr(type(stats), "wrapped_stats"):  # Tianshou's wrappers declare none of their fields.
        wrapper: Any = stats
        fields = (fields_of(wrapper.wrapped_stats) or {}) | vars(stats) | fields
    return {name: value for name, value in fields.items() if not name.startswith("_")}


def flat_floats(values: Any) -> Floats:
    """Numbers of any shape as one row. Tensors are read now, which waits for their device."""
    if isinstance(values, np.ma.MaskedArray):
        values = values.compressed()
    elif isinstance(values, deque | ValuesView):
        values = list(values)
    if isinstance(values, list | tuple) and any(hasattr(each, "detach") for each in values):
        return np.concatenate([flat_floats(each) for each in values])
    return to_floats(without_torch(values)).reshape(-1)


def summary_fields(floats: Floats) -> dict[str, Any]:
    if not len(floats):
        return {"mean": math.nan, "std": math.nan, "min": math.nan, "max": math.nan, "count": 0}
    with np.errstate(all="ignore"):
        mean, std, low, high = map(float, (floats.mean(), floats.std(), floats.min(), floats.max()))
    return {"mean": mean, "std": std, "min": low, "max": high, "count": len(floats)}


def is_summary(fields: Mapping[Any, Any]) -> bool:
    return fields.keys() | {"count"} == set(SUMMARY_FIELDS)


def has_epoch(fields: Mapping[str, Any], key: str = "") -> bool:
    """Whether a result's fields hold an epoch report under `key`."""
    return all(join(key, name) in fields for name in ("epoch", "info_stat/timing/total_time"))
