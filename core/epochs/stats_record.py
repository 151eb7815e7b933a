"""A stats object turned into a record: the table of how each field merges across workers.

Shapes are known by their field names. So one table serves runfold's models, every version of
Tianshou's dataclasses, and the plain dicts that Tianshou hands to a logger.
"""

import json
import math
from collections.abc import Mapping
from decimal import Decimal
from enum import Enum
from numbers import Real
from typing import Any

import numpy as np

from runfold.core.epochs.shapes import fields_of, flat_floats, is_summary, summary_fields
from runfold.core.limits import MAX_ITEM_DEPTH
from runfold.core.names import Key, metric_key
from runfold.core.reducers.base import Floats, require
from runfold.core.reducers.record import BEST_FIELDS, Leaf, Record, RecordState, join
from runfold.core.stored.text import render

_LONGEST = ("total_time", "train_time", "train_time_collect", "train_time_update", "test_time")
_COUNTERS = ("train_step", "train_episode", "test_step", "test_episode")

# Each shape's name, the fields that give it away, and its rules. Other numbers average.
_SHAPES = (
    ("EpochStats", {"epoch", "info_stat"}, {"epoch": "max"}),
    ("TimingStats", set(_LONGEST), {**dict.fromkeys(_LONGEST, "max"), "update_speed": "sum"}),
    (
        "InfoStats",
        {"timing", "best_reward", *_COUNTERS},
        {"gradient_step": "max", "update_step": "max", **dict.fromkeys(_COUNTERS, "sum")},
    ),
)
_ADDS_UP = "n_collected_"
_MOMENTS = ("mean", "std", "min", "max")


def record_of(stats: Any, key: Key | None = None) -> tuple[str, str]:
    """The record's own key, and the record as an item for its reducer.

    The key has the kind of stats in it, so that two kinds logged side by side both stand.
    """
    fields = fields_of(stats)
    if fields is None:
        raise TypeError(
            f"log_stats takes an instance of a dataclass or pydantic model, not {stats!r:.60}"
        )
    path = metric_key(key) if key else ""
    name = metric_key(join(path, f"<{_shape(fields)[0] or type(stats).__name__}>"))
    collector, reducer = _LeafCollector(), Record()
    try:
        with np.errstate(all="ignore"):
            collector.add_fields(path, fields, depth=0)
        data = reducer.dump(RecordState(collector.leaves, collector.nonfinite))
        reducer.load(data)  # The aggregator's check, made where the caller can hear of it.
    except (TypeError, ValueError, OverflowError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"key {name!r}: {error}") from None
    return name, json.dumps(data)


def _shape(fields: Mapping[Any, Any]) -> tuple[str | None, Mapping[str, str]]:
    shapes = ((name, rules) for name, marks, rules in _SHAPES if marks <= fields.keys())
    return next(shapes, (None, {}))


class _LeafCollector:
    """Goes through a stats object, and makes a leaf of each field that has a usable value."""

    def __init__(self) -> None:
        self.leaves: list[Leaf] = []
        self.nonfinite: dict[str, list[int]] = {}

    def add_fields(self, path: str, fields: dict[Any, Any], depth: int) -> None:
        require(depth <= MAX_ITEM_DEPTH, f"it is nested more than {MAX_ITEM_DEPTH} deep")
        if is_summary(fields) and all(_is_number(fields[name]) for name in _MOMENTS):
            self._add_summary(path, fields)
            return
        shape, rules = _shape(fields)
        if shape == "InfoStats":
            self._add_best(path, [fields.pop(name, None) for name in BEST_FIELDS])
        _prefer_raw_values(fields)
        for name, value in fields.items():
            label = metric_key(("", name.value if isinstance(name, Enum) else name))[1:]
            rule = "sum" if label.startswith(_ADDS_UP) else rules.get(label, "mean")
            self._add(join(path, label), value, rule, depth)

    def _add(self, path: str, value: Any, rule: str, depth: int) -> None:
        if isinstance(value, Enum):
            value = value.name
        if value is None:
            return
        if (fields := fields_of(value)) is not None:
            self.add_fields(path, fields, depth + 1)
        elif _is_number(value) or (rule != "mean" and getattr(value, "shape", None) == (1,)):
            # A counter may come from an all-reduce, as a tensor of one element.
            if (number := self._finite(path, value)) is not None:
                self.leaves.append(Leaf(path, rule, number))
        elif isinstance(value, list | tuple) and all(fields_of(each) for each in value):
            self.add_fields(path, dict(enumerate(value)), depth + 1)
        elif (floats := _numbers(value)) is not None:
            self._add_values(path, floats)
        else:
            self.leaves.append(Leaf(path, "item", render(value, unknown=str)))

    def _add_values(self, path: str, floats: Floats) -> None:
        self._count_nonfinite(join(path, "mean"), floats)
        self._add_summary(path, summary_fields(floats[np.isfinite(floats)]))

    def _add_summary(self, path: str, fields: Mapping[str, Any]) -> None:
        count = fields.get("count")
        if count == 0:
            return
        moments = flat_floats([fields[name] for name in _MOMENTS])
        if np.isfinite(moments).all():
            value = [*moments.tolist(), None if count is None else int(count)]
            self.leaves.append(Leaf(path, "summary", value))
        else:  # How many values spoiled it is not known, so it counts as one.
            self._count_nonfinite(join(path, "mean"), moments[~np.isfinite(moments)][:1])

    def _add_best(self, path: str, given: list[Any]) -> None:
        if given[0] == -math.inf:  # How many loops say that nothing has been tested yet.
            return
        reward, std, score = (
            None if value is None else self._finite(join(path, name), value)
            for name, value in zip(BEST_FIELDS, given, strict=True)
        )
        if reward is not None and (score is not None or given[2] is None):
            self.leaves.append(Leaf(path, "best", [reward, std, score]))

    def _finite(self, path: str, value: Any) -> float | None:
        floats = flat_floats(value)
        self._count_nonfinite(path, floats)
        return floats.item() if np.isfinite(floats).all() else None

    def _count_nonfinite(self, path: str, floats: Floats) -> None:
        counts = [int(np.isnan(floats).sum()), int(np.isinf(floats).sum())]
        if any(counts):
            self.nonfinite[path] = counts


def _prefer_raw_values(fields: dict[Any, Any]) -> None:
    """`returns` stands in for the `returns_stat` beside it, which may lack a count or be NaN."""
    for name in [name for name in fields if f"{name}_stat" in fields]:
        raw = None if _is_number(fields[name]) else _numbers(fields[name])
        summary = fields[f"{name}_stat"]
        moments = fields_of(summary) or {}
        if raw is None or not (moments or summary is None):
            continue
        if moments.get("count") not in (None, len(raw)):  # It is a summary of other values.
            continue
        del fields[name]
        # Tianshou writes the summary of no values as zeros.
        if summary is None or (is_summary(moments) and (len(raw) or not any(moments.values()))):
            fields[f"{name}_stat"] = raw


def _is_number(value: Any) -> bool:
    if getattr(value, "shape", None) == ():
        return _numbers(value) is not None
    return isinstance(value, Real | Decimal)


def _numbers(value: Any) -> Floats | None:
    try:
        return flat_floats(value)
    except (TypeError, ValueError):
        return None
