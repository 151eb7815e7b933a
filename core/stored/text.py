"""Values as they stand in hashes: strict JSON, except for a bare `nan`, `inf` or `-inf`.

Inside a list or a mapping a bare word would break every JSON parser. There ±inf is written as
`±1e999`, and NaN as the string "nan" with one letter escaped, which `parse` can tell from text.
"""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from enum import Enum
from numbers import Integral, Real
from typing import Any

import numpy as np

from runfold.core.limits import MAX_ITEM_DEPTH
from runfold.core.stored.matrix import SPARSE_START, Matrix, parse_sparse

_NESTED_NAN = '"n\\u0061n"'
_NESTED = {"nan": _NESTED_NAN, "inf": "1e999", "-inf": "-1e999"}

_encode = json.JSONEncoder(ensure_ascii=False).encode
_encode_strictly = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


def render(value: object, unknown: Callable[[object], str] | None = None, depth: int = 0) -> str:
    """The text of a JSON-like value. Arrays and enums count as their Python values.

    Any other value raises TypeError, unless `unknown` is there to turn it into text.
    """
    if isinstance(value, float):
        text = float.__repr__(value).removesuffix(".0")
        return _NESTED.get(text, text) if depth else text
    if type(value) is int:
        return str(value)
    if value is None or isinstance(value, bool | str):
        # A lone surrogate, as in an undecodable file name, becomes its JSON escape.
        return _encode(value).encode(errors="backslashreplace").decode()
    if isinstance(value, Integral):
        return str(int(value))
    if isinstance(value, Real | Decimal):
        return render(float(value), unknown, depth)
    if type(value) is Matrix:
        return value.text()
    if depth > MAX_ITEM_DEPTH and isinstance(value, Sequence | Mapping):
        raise ValueError(f"the value is nested more than {MAX_ITEM_DEPTH} deep")
    if isinstance(value, Sequence) and not isinstance(value, bytes | bytearray):
        return "[" + ",".join([render(each, unknown, depth + 1) for each in value]) + "]"
    if isinstance(value, Mapping):
        pairs = [f"{_name(k)}:{render(v, unknown, depth + 1)}" for k, v in value.items()]
        return "{" + ",".join(pairs) + "}"
    if type(plain := _plain(value)) is not type(value):
        return render(plain, unknown, depth)
    if unknown:
        return render(unknown(value))
    raise TypeError(f"a {type(value).__name__} is not a number, text, bool, None, list or mapping")


def render_fields(fields: Mapping[str, object]) -> dict[str, str]:
    """`render` of each value. Nearly all are plain numbers, which need no call."""
    texts = {}
    for name, value in fields.items():
        is_plain = type(value) is float or type(value) is int
        texts[name] = repr(value).removesuffix(".0") if is_plain else render(value)
    return texts


def render_within(
    value: object, limit_bytes: int, what: str, unknown: Callable[[object], str] | None = None
) -> str:
    """As `render`, up to a limit. A value far past it is refused without being written out."""
    too_large = f"{what} is over the limit of {limit_bytes} bytes"
    if type(value) not in (float, int) and _least_bytes(value, limit_bytes) > limit_bytes:
        raise ValueError(too_large)
    text = render(value, unknown)
    if len(text.encode()) > limit_bytes:
        raise ValueError(too_large)
    return text


def _least_bytes(value: object, enough: int, depth: int = 0) -> int:
    """A lower bound on the length of a value's text, counted only until it is past `enough`."""
    if isinstance(value, str):
        return len(value) + 2
    if isinstance(shape := getattr(value, "shape", None), tuple):
        return math.prod(length for length in shape if isinstance(length, int))
    total = 1
    if isinstance(value, Sequence | Mapping) and depth <= MAX_ITEM_DEPTH:
        for each in value.values() if isinstance(value, Mapping) else value:
            total += 1 + _least_bytes(each, enough - total, depth + 1)
            if total > enough:
                break
    return total


def _name(key: object) -> str:
    plain = key.value if isinstance(key, Enum) else key
    return render(str(plain))


def _plain(value: Any) -> Any:
    """What an enum or an array stands for; any other value itself."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, type):
        return value
    if hasattr(value, "tolist"):
        return (value.to_dense() if hasattr(value, "to_dense") else value).tolist()
    return np.asarray(value).tolist() if hasattr(value, "__array__") else value


def parse(text: str) -> Any:
    """The value that `render` wrote."""
    if text in _NESTED:
        return float(text)
    if text[:1] == "{" and text.startswith(SPARSE_START):
        return parse_sparse(text)
    return json.loads(text.replace(_NESTED_NAN, "NaN"))


def strict_json(value: object) -> str:
    """JSON that every parser takes: NaN and ±inf become the strings "nan", "inf" and "-inf"."""
    try:
        return _encode_strictly(value)
    except (ValueError, TypeError):  # Few values need the walk, which takes far longer.
        return _encode_strictly(_finite(value))


def _finite(value: object) -> object:
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, Mapping):
        return {name: _finite(each) for name, each in value.items()}
    return [_finite(each) for each in value] if isinstance(value, list | tuple) else value
