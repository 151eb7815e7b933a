"""Values as they stand in hashes: strict JSON, except for a bare `nan`, `inf` or `-inf`.

Inside a list or a mapping a bare word would break every JSON parser. There ±inf is written as
`±1e999`, and NaN as the string "nan" with one letter escaped, which `parse` can tell from text.
"""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from runfold.core.limits import MAX_ITEM_DEPTH

_NESTED_NAN = '"n\\u0061n"'
_NESTED = {"nan": _NESTED_NAN, "inf": "1e999", "-inf": "-1e999"}


def render(value: object, unknown: Callable[[object], str] | None = None, depth: int = 0) -> str:
    """The text of a JSON-like value. NumPy scalars and arrays count as their Python values.

    Any other value raises TypeError, unless `unknown` is there to turn it into text.
    """
    if isinstance(value, float):
        text = float.__repr__(value).removesuffix(".0")
        return _NESTED.get(text, text) if depth else text
    if value is None or isinstance(value, bool | str):
        # A lone surrogate, as in an undecodable file name, becomes its JSON escape.
        return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()
    if isinstance(value, Integral):
        return str(int(value))
    if isinstance(value, Real):
        return render(float(value), unknown, depth)
    if depth > MAX_ITEM_DEPTH:
        raise ValueError(f"the value is nested more than {MAX_ITEM_DEPTH} deep")
    if isinstance(value, Sequence) and not isinstance(value, bytes | bytearray):
        return "[" + ",".join(render(each, unknown, depth + 1) for each in value) + "]"
    if isinstance(value, Mapping):
        pairs = (f"{render(str(k))}:{render(v, unknown, depth + 1)}" for k, v in value.items())
        return "{" + ",".join(pairs) + "}"
    if hasattr(value, "tolist") and not isinstance(value, type):
        return render(value.tolist(), unknown, depth)
    if unknown:
        return render(unknown(value))
    raise TypeError(f"a {type(value).__name__} is not a number, text, bool, None, list or mapping")


def parse(text: str) -> Any:
    """The value that `render` wrote."""
    if text in _NESTED:
        return float(text)
    return json.loads(text.replace(_NESTED_NAN, "NaN"))


def strict_json(value: object) -> str:
    """JSON that every parser takes: NaN and ±inf become the strings "nan", "inf" and "-inf"."""
    return json.dumps(_finite(value), allow_nan=False, separators=(",", ":"))


def _finite(value: object) -> object:
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, Mapping):
        return {name: _finite(each) for name, each in value.items()}
    return [_finite(each) for each in value] if isinstance(value, list | tuple) else value
