"""A result's fields: each is a key, such as `loss`, or derived from one, such as `loss:count`."""

import math
import re
from collections.abc import Collection, Mapping

from runfold.core.reducers import REDUCERS
from runfold.core.reducers.evaluation.report import EVALUATION
from runfold.core.stored.text import render

# What merging may add to any key, whatever its reducer.
COMMON_SUFFIXES = (":nan", ":inf", ":nonfinite_workers", ":slowest", ":skew", ":error")

_SUFFIXES = set(COMMON_SUFFIXES).union(*(r.suffixes + r.worker_suffixes for r in REDUCERS.values()))
_DERIVED = re.compile(f"(.+)(?:{'|'.join(sorted(_SUFFIXES))})")
_SUBKEYS = {name for reducer in REDUCERS.values() for name in reducer.subkeys}
_SUBKEY = re.compile(f"(.+)/(?:{'|'.join(sorted(_SUBKEYS))})")
_EVALUATION_TEXT = render(EVALUATION)


def base_key(field: str) -> str:
    """The key that a field is derived from: `loss` for `loss:count`, and for `loss` itself."""
    derived = _DERIVED.fullmatch(field) if ":" in field else None
    return derived[1] if derived else field


def parent_key(key: str) -> str | None:
    """The key whose evaluation could give this one: `val` for `val/f1`."""
    subkey = _SUBKEY.fullmatch(key)
    return subkey[1] if subkey else None


def evaluation_of(key: str, metrics: Mapping[str, Mapping[str, str]]) -> str | None:
    """The key of the evaluation that this key is a metric of, among a result's texts by key."""
    parent = parent_key(key)
    return parent if parent and metrics.get(parent, {}).get(":kind") == _EVALUATION_TEXT else None


def metrics_of(evaluation: str, known: Collection[str]) -> set[str]:
    """The keys that an evaluation may give. Such as `top5_accuracy` must be among the `known`."""
    usual = {f"{evaluation}/{name}" for name in _SUBKEYS if name.isidentifier()}
    return usual | {key for key in known if parent_key(key) == evaluation}


def outdated(suffixes: Collection[str]) -> dict[str, str]:
    """What `latest` has of a metric that a newer evaluation lacks.

    A number stays as NaN, since `latest` is also how readers know which curves a run has.
    """
    return {} if ":kind" in suffixes else {"": render(math.nan)}
