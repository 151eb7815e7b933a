"""Whatever a user logs, turned into an entry for its track."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from runfold.core.limits import MAX_CONFIG_BYTES, MAX_ITEM_BYTES, MAX_SAMPLES
from runfold.core.numbers import refuse_negative, to_floats
from runfold.core.reducers.base import Floats, require
from runfold.core.reducers.items import item_text
from runfold.core.text import render
from runfold.producer.tensors import OnDevice, host_floats, is_tensor
from runfold.producer.tracks import Chunk

_PLAIN = frozenset({float, int, bool, np.float64, np.float32, np.float16, np.int64, np.int32})
_ONE_NUMBER = "expected one number, got {}; log_values takes several"


def number_entry(value: Any, weight: Any) -> float | tuple[float, float] | Chunk:
    number = _number(value)
    if weight is None:
        return number if isinstance(number, float) else Chunk(number, None)
    weighs = _number(weight)
    if isinstance(weighs, float):
        require(not weighs < 0, "a weight is negative")
        if isinstance(number, float):
            return number, weighs
    return Chunk(_as_part(number), _as_part(weighs))


def many_entries(values: Any, weight: Any, as_items: bool) -> list[Any]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"expected a sequence of values, got {type(values).__name__}")
    is_array = hasattr(values, "shape")
    if as_items:
        require(not is_array or getattr(values, "ndim", 1) == 1, "expected 1 dimension")
        return [item_entry(value) for value in values]
    if not is_array:
        values = list(values)
        if values and (is_tensor(values[0]) or is_tensor(values[-1])):  # NumPy can't read those.
            several = isinstance(weight, list | tuple) or getattr(weight, "ndim", 0) == 1
            weights = weight if several else [weight] * len(values)
            require(
                len(weights) == len(values), f"got {len(weights)} weights for {len(values)} values"
            )
            return list(map(number_entry, values, weights))
    return [_chunk(values, weight)]


def config_text(config: Any) -> str:
    """A run's hyperparameters as JSON. What JSON has no form for, such as a path, becomes text."""
    if not isinstance(config, Mapping):
        raise TypeError(f"config must be a mapping, not {type(config).__name__}; try vars(...)")
    try:
        text = render(config, unknown=str)
    except ValueError as error:
        raise ValueError(f"config: {error}") from None
    size = len(text.encode())
    require(size <= MAX_CONFIG_BYTES, f"config has {size} bytes; the limit is {MAX_CONFIG_BYTES}")
    return text


def item_entry(value: Any) -> str | Chunk:
    if is_tensor(value) and not value.is_cpu:
        most = MAX_ITEM_BYTES // 32  # Its text is not known yet; no number takes 32 bytes.
        require(value.numel() <= most, f"an item on a device may have at most {most} elements")
        return Chunk(OnDevice(value), None)
    return item_text(value)


def _chunk(values: Any, weight: Any) -> Chunk:
    numbers = _numbers(values)
    if weight is None:
        return Chunk(numbers, None)
    weights = _numbers(weight, may_be_scalar=True)
    fits = weights.size in (1, numbers.size)
    require(fits, f"got {weights.size} weights for {numbers.size} values")
    return Chunk(numbers, refuse_negative(weights) if isinstance(weights, np.ndarray) else weights)


def _number(value: Any) -> float | OnDevice:
    if type(value) in _PLAIN:
        return float(value)
    if is_tensor(value):
        if value.numel() != 1:
            raise ValueError(_ONE_NUMBER.format(value.numel()))
        return float(value.item()) if value.is_cpu else OnDevice(value)
    floats = to_floats(value)
    require(floats.size == 1, _ONE_NUMBER.format(floats.size))
    return floats.item()


def _numbers(values: Any, may_be_scalar: bool = False) -> Floats | OnDevice:
    if not is_tensor(values):
        values = to_floats(values)
    shape = tuple(values.shape)
    require(len(shape) == 1 or (may_be_scalar and not shape), f"expected 1 dimension, got {shape}")
    require(sum(shape) <= MAX_SAMPLES, f"{sum(shape)} values; the limit is {MAX_SAMPLES}")
    if isinstance(values, np.ndarray):
        return values.reshape(-1)
    return host_floats(values).reshape(-1) if values.is_cpu else OnDevice(values)


def _as_part(number: float | OnDevice) -> Floats | OnDevice:
    return np.array([number]) if isinstance(number, float) else number
