"""A result's fields: each is a key, such as `loss`, or derived from one, such as `loss:count`."""

import re

from runfold.core.reducers import REDUCERS

# What merging may add to any key, whatever its reducer.
COMMON_SUFFIXES = (":nan", ":inf", ":nonfinite_workers", ":slowest", ":skew", ":error")

_SUFFIXES = set(COMMON_SUFFIXES).union(*(r.suffixes + r.worker_suffixes for r in REDUCERS.values()))
_DERIVED = re.compile(f"(.+)(?:{'|'.join(sorted(_SUFFIXES))})")


def base_key(field: str) -> str:
    """The key that a field is derived from: `loss` for `loss:count`, and for `loss` itself."""
    derived = _DERIVED.fullmatch(field) if ":" in field else None
    return derived[1] if derived else field
