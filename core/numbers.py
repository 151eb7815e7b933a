"""Numbers as users pass them, turned into float64."""

from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from runfold.core.reducers.base import Floats, require

_HINT = "a key with reduce='item' keeps any JSON-like value"


def without_torch(value: Any) -> Any:
    """A tensor as Python numbers: NumPy can't read one with gradients, bfloat16 or a device."""
    if not hasattr(value, "detach"):
        return value
    return (value.to_dense() if hasattr(value, "to_dense") else value).tolist()


def as_int_if_whole(value: Any) -> Any:
    """A count that a division or `1e4` has made a float, as an int. Any other value, as it is."""
    number = value.item() if getattr(value, "shape", None) == () else value
    return int(number) if isinstance(number, float) and number.is_integer() else value


def to_floats(values: Any) -> Floats:
    """A fresh array of any shape. Text, None and complex numbers are refused, never converted."""
    if isinstance(values, np.ma.MaskedArray):
        raise TypeError("got a masked array; pass its .compressed() values")
    try:
        array = np.asarray(values)
    except RuntimeError as error:  # As from a tensor with gradients, inside some other value.
        raise TypeError(str(error)) from None
    if array.dtype.kind == "O":
        strays = [each for each in array.flat if not isinstance(each, Real | Decimal | np.bool_)]
        if strays:
            raise TypeError(f"expected a number, got {type(strays[0]).__name__}; {_HINT}")
    elif not np.can_cast(array.dtype, np.float64, "same_kind"):  # True of JAX's bfloat16, too.
        what = "text" if array.dtype.kind in "SUT" else array.dtype.name
        raise TypeError(f"expected a number, got {what}; {_HINT}")
    return array.astype(np.float64)


def weights_for(count: int, weights: Floats) -> Floats:
    """One weight for each of `count` values, from as many weights or from one for all."""
    require(weights.size in (1, count), f"got {weights.size} weights for {count} values")
    return np.broadcast_to(weights.reshape(-1), count)


def refuse_negative(weights: Floats) -> Floats:
    require(not (weights < 0).any(), "a weight is negative")
    return weights
