"""A call's arrays: looked at where they are, and then copied in pieces of a bounded size."""

import hashlib
import math
import sys
from collections.abc import Iterator, Mapping, Set
from numbers import Integral
from pathlib import PurePath
from typing import Any
from uuid import UUID

import numpy as np

from runfold.core.numbers import as_int_if_whole, to_floats
from runfold.core.reducers.base import require
from runfold.core.reducers.columns import Array
from runfold.producer.batches import Chunk
from runfold.producer.recording.tensors import OnDevice, is_read_at_once, is_tensor, plain_tensor

Given = Any  # A NumPy array, which may be the caller's own, or a tensor on a device.

_PIECE = 500_000  # Values.


def as_given(values: Any, what: str) -> Given:
    """Whole numbers stay whole, which tells labels from probabilities."""
    if isinstance(values, list | tuple) and values and all(map(is_tensor, values)):
        try:
            values = sys.modules["torch"].stack([each.detach() for each in values])
        except RuntimeError as error:
            raise ValueError(f"{what}: {error}") from None
    if is_tensor(values):
        return _of_tensor(values, what)
    if isinstance(values, np.ma.MaskedArray):
        raise TypeError(f"the {what} are a masked array")
    try:
        array = np.asarray(values)
        return array if array.dtype.kind in "biuf" else _of_objects(array)
    except ValueError:
        raise ValueError(f"the rows of the {what} differ in length") from None
    except (TypeError, RuntimeError):
        raise TypeError(f"the {what} must be an array, tensor or list of numbers") from None


def _of_objects(array: Array) -> Array:
    floats = to_floats(array)
    are_whole = array.dtype.kind == "O" and all(isinstance(n, Integral) for n in array.flat)
    return floats.astype(np.int64) if are_whole and (np.abs(floats) < 2**53).all() else floats


def _of_tensor(tensor: Any, what: str) -> Given:
    tensor = plain_tensor(tensor).detach()
    if tensor.is_complex() or tensor.is_meta:
        raise TypeError(f"the {what} must be real numbers, not a complex or meta tensor")
    if not is_read_at_once(tensor):
        return tensor
    is_short = tensor.dtype.is_floating_point and tensor.dtype.itemsize < 4  # NumPy lacks most.
    return (tensor.float() if is_short else tensor).numpy(force=True)


def is_whole(given: Given) -> bool:
    is_array = isinstance(given, np.ndarray)
    return given.dtype.kind != "f" if is_array else not given.dtype.is_floating_point


def on_host(given: Given) -> Array | None:
    return given if isinstance(given, np.ndarray) else None


def as_ids(ids: Any, count: int) -> Given:
    """One 64-bit number for each of `count` samples. Text gives its hash."""
    is_sequence = hasattr(ids, "__len__") and not isinstance(ids, str | bytes | Set | Mapping)
    require(is_sequence, "ids must be a sequence, in the order of the samples")
    try:
        given = as_given(ids, "ids")
    except TypeError:
        given = None
    if given is None or (not is_whole(given) and on_host(given) is not None):
        # One by one, since NumPy makes floats of large ints, and text of those beside text.
        given = np.array([_id_of(each) for each in ids], np.int64)
    require(is_whole(given), "ids on a device must be integers")
    shape = tuple(given.shape)
    require(shape in ((count,), (count, 1)), f"got ids of shape {shape} for {count} samples")
    given = given.reshape(count)
    return given.astype(np.int64, copy=False) if isinstance(given, np.ndarray) else given


def _id_of(name: Any) -> int:
    name = as_int_if_whole(name)
    if isinstance(name, Integral) and -(2**63) <= int(name) < 2**64:
        return int(name) - 2**64 * (int(name) >= 2**63)  # As a uint64 array's bits are read.
    if not isinstance(name, str | bytes | Integral | PurePath | UUID):
        raise TypeError(f"an id must be an integer or text, not {name!r:.40}")
    data = name if isinstance(name, bytes) else str(name).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), signed=True)


def pieces(
    values: Given, weights: Given = None, targets: Given = None, ids: Given = None
) -> Iterator[Chunk]:
    """Copies of a few samples at a time, so that a data set in one call is never held twice."""
    count = values.shape[0]
    step = max(1, _PIECE // math.prod(values.shape[1:]))
    for start in range(0, count, step):
        parts = [values, weights, targets, ids]
        if count > step:
            parts = [part if _is_for_all(part) else part[start : start + step] for part in parts]
        yield Chunk(*map(_copy, parts))


def _is_for_all(part: Given) -> bool:
    return part is None or part.shape[0] == 1  # One weight may stand for all.


def _copy(part: Given) -> Any:
    if part is None:
        return None
    if isinstance(part, np.ndarray):
        return np.array(part, np.float32 if part.dtype == np.float16 else part.dtype, order="C")
    return OnDevice(part, is_item=True)
