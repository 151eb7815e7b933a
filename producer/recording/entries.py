"""Whatever a user logs, turned into an entry for its track."""

import math
import sys
from collections.abc import Iterable, Mapping
from itertools import cycle, islice
from operator import length_hint
from typing import Any

import numpy as np

from runfold.core.limits import MAX_ITEM_BYTES, MAX_SAMPLES, MAX_SNAPSHOT_VALUES
from runfold.core.numbers import refuse_negative, to_floats
from runfold.core.reducers.base import Floats, require
from runfold.core.reducers.items import item_text
from runfold.producer.batches import Chunk
from runfold.producer.recording.compiled import keep_compiler_out
from runfold.producer.recording.tensors import (
    OnDevice,
    host_floats,
    is_read_at_once,
    is_tensor,
    is_tensor_type,
    plain_tensor,
)

PLAIN = frozenset({float, int, bool, np.float64, np.float32, np.float16, np.int64, np.int32})
_TENSOR: set[type] = set()  # torch.Tensor itself, from when the first one is logged.
_ONE_NUMBER = "expected one number, got {}; log_values takes several"


def quick(value: Any) -> Any:
    """`value` as a float if that is cheap. Else itself, for `number_entry` to take or refuse."""
    try:
        if type(value) in _TENSOR:
            return float(value.item()) if value.is_cpu else value
        return float(value) if type(value) in PLAIN else value
    except (OverflowError, RuntimeError, TypeError):
        return value


def number_entry(value: Any, weight: Any) -> float | tuple[float, float] | Chunk:
    number = value if type(value) is float else _number(value)
    if weight is None:
        return number if isinstance(number, float) else Chunk(number, None)
    weighs = float(weight) if type(weight) in PLAIN else _number(weight)
    if isinstance(weighs, float):
        require(not weighs < 0, "a weight is negative")
        if isinstance(number, float):
            return number, weighs
    return Chunk(_as_part(number), _as_part(weighs))


def many_entries(values: Any, weight: Any, as_items: bool) -> list[Any]:
    if not _is_several(values):
        raise TypeError(f"expected a sequence of values, got {type(values).__name__}")
    if as_items:
        values = values if isinstance(values, Iterable) else np.asarray(values)
        shape = tuple(getattr(values, "shape", (0,)))
        require(len(shape) == 1, f"expected 1 dimension, got {shape}")
        return [item_entry(value) for value in _listed(values, MAX_SNAPSHOT_VALUES)]
    if not _is_array(values):
        values = _listed(values, MAX_SAMPLES)
    if _is_several(weight) and not _is_array(weight):
        weight = _listed(weight, MAX_SAMPLES)
    if not (_lists_tensors(values) or _lists_tensors(weight)):
        return [_chunk(values, weight)]
    # NumPy can't read these, and stacking them would fail across devices.
    several = type(weight) is list or len(getattr(weight, "shape", ())) == 1
    weights = weight if several and len(weight) != 1 else [weight[0] if several else weight]
    require(
        len(weights) in (1, len(values)), f"got {len(weights)} weights for {len(values)} values"
    )
    return list(map(number_entry, values, cycle(weights)))


def refuse_items(values: Any) -> None:
    """Raises for a value, or a list that begins with one, that only an item could be."""
    value = values[0] if type(values) in (list, tuple) and values else values
    if isinstance(value, str | Mapping | None):
        to_floats(value)


def item_entry(value: Any) -> str | Chunk:
    if is_tensor(value):
        value = plain_tensor(value)
        if not is_read_at_once(value):
            # Its text is not known yet. No number takes 32 bytes with its share of the brackets.
            most = MAX_ITEM_BYTES // 32
            fits = value.ndim <= 3 and math.prod(max(n, 1) for n in value.shape) <= most
            require(fits, f"an item on a device may have at most {most} elements in 3 dimensions")
            return Chunk(OnDevice(value, is_item=True), None)
    try:
        return item_text(value)
    except RuntimeError as error:  # From a tensor inside it that torch can't turn into a list.
        raise TypeError(str(error)) from None


def _is_array(values: Any) -> bool:
    return hasattr(values, "__array__")


def _is_several(values: Any) -> bool:
    is_iterable = isinstance(values, Iterable) and not isinstance(values, str | bytes | Mapping)
    return is_iterable or (_is_array(values) and not isinstance(values, np.generic))


def _listed(values: Iterable[Any], limit: int) -> list[Any]:
    """An endless generator is refused, too."""
    too_many = f"more than the limit of {limit} values"
    require(length_hint(values) <= limit, too_many)
    listed = list(islice(values, limit + 1))
    require(len(listed) <= limit, too_many)
    return listed


def _lists_tensors(values: Any) -> bool:
    return type(values) is list and any(map(is_tensor_type, set(map(type, values))))


def _chunk(values: Any, weight: Any) -> Chunk:
    numbers = _numbers(values)
    if weight is None:
        return Chunk(numbers, None)
    weights = _numbers(weight, may_be_scalar=True)
    fits = weights.size in (1, numbers.size)
    require(fits, f"got {weights.size} weights for {numbers.size} values")
    return Chunk(numbers, refuse_negative(weights) if isinstance(weights, np.ndarray) else weights)


def _number(value: Any) -> float | OnDevice:
    if type(number := quick(value)) is float:
        return number
    if is_tensor(value):
        _TENSOR.add(sys.modules["torch"].Tensor)
        keep_compiler_out()  # torch may have been imported after the Producer was made.
        value = plain_tensor(value)
        if value.numel() != 1:
            raise ValueError(_ONE_NUMBER.format(value.numel()))
        return float(value.item()) if is_read_at_once(value) else OnDevice(value)
    floats = to_floats(value)
    require(floats.size == 1, _ONE_NUMBER.format(floats.size))
    return floats.item()


def _numbers(values: Any, may_be_scalar: bool = False) -> Floats | OnDevice:
    values = plain_tensor(values) if is_tensor(values) else to_floats(values)
    shape = tuple(values.shape)
    require(len(shape) == 1 or (may_be_scalar and not shape), f"expected 1 dimension, got {shape}")
    require(sum(shape) <= MAX_SAMPLES, f"more than the limit of {MAX_SAMPLES} values")
    if isinstance(values, np.ndarray):
        return values.reshape(-1)
    return host_floats(values).reshape(-1) if is_read_at_once(values) else OnDevice(values)


def _as_part(number: float | OnDevice) -> Floats | OnDevice:
    return np.array([number]) if isinstance(number, float) else number
