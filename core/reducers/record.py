"""`record`: what `log_stats` sends. It can't be chosen with `reduce=`.

One state is a whole record, so a worker's last record stands in full. Each of its leaves has a
path, and a rule by which workers merge. The record's own key never shows in a result.
"""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from runfold.core.limits import MAX_ITEM_BYTES, MAX_WHOLE
from runfold.core.names import metric_key
from runfold.core.reducers.base import Fields, Floats, Reducer, Spec, require
from runfold.core.reducers.items import item_text
from runfold.core.reducers.summary import Summary
from runfold.core.stored.text import parse

MAX_RECORD_LEAVES = 10_000

SUMMARY_FIELDS = ("mean", "std", "min", "max", "count")
BEST_FIELDS = ("best_reward", "best_reward_std", "best_score")


class Leaf(NamedTuple):
    """One field of a stats object, and the name of the rule by which workers' values merge.

    For the rules `summary` and `best` the value is a list, which gives several fields under `path`.
    """

    path: str
    rule: str
    value: Any


class RecordState(NamedTuple):
    """One stats object, flattened."""

    leaves: Sequence[Leaf]  # Every number in them is finite.
    nonfinite: Mapping[str, Sequence[int]]  # Field → how many NaNs and infinities were left out.


class Record(Reducer[RecordState]):
    """Keeps each worker's last stats object, and merges them leaf by leaf."""

    name = "record"
    logged_by = "log_stats"
    takes_items = True  # Each is the JSON of what `dump` gives.

    def push(
        self, state: RecordState | None, values: Any, weights: Floats | None, spec: Spec
    ) -> RecordState:
        return self.load(json.loads(values[-1]))

    def compute(self, parts: Sequence[RecordState], spec: Spec) -> Fields:
        return {"": merge_records(parts)[0]}

    def dump(self, state: RecordState) -> list[Any]:
        nonfinite = {name: list(counts) for name, counts in state.nonfinite.items()}
        return [[list(leaf) for leaf in state.leaves], nonfinite]

    def load(self, data: Any) -> RecordState:
        require(type(data) is list and [*map(type, data)] == [list, dict], "not a record")
        leaves, nonfinite = data
        size = len(leaves) + len(nonfinite)
        require(size <= MAX_RECORD_LEAVES, f"{size} fields; the limit is {MAX_RECORD_LEAVES}")
        for name, counts in nonfinite.items():
            whole = type(counts) is list and [*map(type, counts)] == [int, int]
            possible = whole and min(counts) >= 0 and 0 < max(counts) <= MAX_WHOLE
            require(possible, f"field {metric_key(name)[:100]!r}: impossible non-finite counts")
        state = RecordState([_load_leaf(leaf) for leaf in leaves], nonfinite)
        seen = set()
        for name in (name for leaf in state.leaves for name in _names(leaf)):
            require(metric_key(name) not in seen, f"field {name[:100]!r} appears twice")
            seen.add(name)
        return state


def join(path: str, name: str) -> str:
    return f"{path}/{name}" if path else name


def merge_records(parts: Sequence[RecordState]) -> tuple[dict[str, Any], set[str]]:
    """Each field's value, and the fields on whose rule workers differ; the first one's stands."""
    sent: dict[tuple[str, str], list[Leaf]] = defaultdict(list)
    for part in parts:
        for leaf in part.leaves:
            sent[leaf.path, leaf.rule].append(leaf)
    fields: dict[str, Any] = {}
    claimed: set[str] = set()
    conflicts: set[str] = set()
    for (_, rule), leaves in sent.items():
        names = _names(leaves[0])
        if taken := claimed.intersection(names):
            conflicts |= taken
            continue
        claimed.update(names)
        merged = _RULES[rule].merge([leaf.value for leaf in leaves])
        if _RULES[rule].fields:
            fields.update({n: v for n, v in zip(names, merged, strict=True) if v is not None})
        else:
            fields[names[0]] = merged
    return fields, conflicts


def _names(leaf: Leaf) -> list[str]:
    return [join(leaf.path, name) for name in _RULES[leaf.rule].fields] or [leaf.path]


def _load_leaf(data: Any) -> Leaf:
    shaped = type(data) is list and len(data) == 3 and type(data[0]) is type(data[1]) is str
    require(shaped, "a leaf that is not a path, a rule and a value")
    path, rule, value = data
    require(rule in _RULES, f"unknown rule {rule[:40]!r}")
    width = len(_RULES[rule].fields)
    fits = not width or (type(value) is list and len(value) == width)
    require(fits and _RULES[rule].possible(value), f"field {path[:100]!r}: an impossible {rule}")
    return Leaf(path, rule, item_text(parse(value)) if rule == "item" else value)


def _is_number(value: Any) -> bool:
    return type(value) is float and math.isfinite(value)


def _is_text(value: Any) -> bool:
    return type(value) is str and len(value) <= MAX_ITEM_BYTES


def _is_summary(value: Sequence[Any]) -> bool:
    mean, std, low, high, count = value
    counted = count is None or (type(count) is int and 1 <= count <= MAX_WHOLE)
    return counted and all(map(_is_number, (mean, std, low, high))) and std >= 0 and low <= high


def _is_best(value: Sequence[Any]) -> bool:
    return _is_number(value[0]) and all(each is None or _is_number(each) for each in value)


def _average(values: Sequence[float]) -> float:
    """Workers that agree, as on a learning rate, give exactly their value."""
    return values[0] if len(set(values)) == 1 else sum(value / len(values) for value in values)


def _pool(summaries: Sequence[Sequence[Any]]) -> Sequence[Any]:
    """Unless every summary has a count, each weighs the same and the result has none."""
    if len(summaries) == 1:
        return summaries[0]
    means, stds, lows, highs, counts = zip(*summaries, strict=True)
    counted = None not in counts
    weights = np.array(counts, dtype=float) if counted else np.ones(len(counts))
    states = np.array([weights, means, weights * np.square(stds), lows, highs])
    pooled = Summary().compute(list(states.T), Spec("summary"))
    moments = [pooled[suffix] for suffix in ("", ":std", ":min", ":max")]
    return [*moments, pooled[":count"] if counted else None]


def _best(candidates: Sequence[Sequence[Any]]) -> Sequence[Any]:
    """Scores and rewards may be on different scales, so scores count only if all have one."""
    scored = all(score is not None for _, _, score in candidates)
    return max(candidates, key=lambda candidate: candidate[2 if scored else 0])


class _LeafRule(NamedTuple):
    """How one kind of leaf is checked, and merged across workers."""

    possible: Callable[[Any], bool]
    merge: Callable[[Sequence[Any]], Any]  # Gets the values in worker order.
    fields: tuple[str, ...] = ()  # For a value that is a list.


_RULES = {
    "mean": _LeafRule(_is_number, _average),
    "sum": _LeafRule(_is_number, sum),
    "max": _LeafRule(_is_number, max),
    "item": _LeafRule(_is_text, lambda texts: parse(texts[0])),
    "summary": _LeafRule(_is_summary, _pool, SUMMARY_FIELDS),
    "best": _LeafRule(_is_best, _best, BEST_FIELDS),
}
