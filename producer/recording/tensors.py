"""torch tensors, read without making the training thread wait for a device.

torch is never imported here: if it is not in `sys.modules`, no value can be a tensor.
"""

import ctypes
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple, cast

import numpy as np

from runfold.core.limits import MAX_SAMPLES
from runfold.core.reducers.base import Floats, require
from runfold.producer.batches import Promise

_ALIVE: "weakref.WeakSet[OnDevice | DeviceTime]" = weakref.WeakSet()  # Made by this process.
_TIMED_DEVICES = ("cuda", "xpu")


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_tensor_type(kind: type) -> bool:
    return issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ()))


def plain_tensor(tensor: Any) -> Any:
    """A dense tensor with the same values. Of a DTensor, this rank's copy."""
    if hasattr(tensor, "placements"):
        if not all(placement.is_replicate() for placement in tensor.placements):
            # Gathering it here would hang the job unless every rank made this same call.
            advice = "log .full_tensor()"
            if not any(placement.is_partial() for placement in tensor.placements):
                advice += " or .to_local()"  # A shard holds true values. A partial result does not.
            raise TypeError(f"got a DTensor that is not replicated; {advice}")
        tensor = tensor.to_local()
    if tensor.is_nested:
        raise TypeError("got a nested tensor; log each tensor of its .unbind()")
    if tensor.layout is not sys.modules["torch"].strided:
        require(tensor.numel() <= MAX_SAMPLES, f"more than the limit of {MAX_SAMPLES} values")
        return tensor.detach().to_dense()
    return tensor.dequantize() if tensor.is_quantized else tensor


def is_read_at_once(tensor: Any) -> bool:
    """On MPS that means a wait, but a second thread that touches it can kill the process."""
    return bool(tensor.is_cpu or tensor.is_mps)


def keep_inherited_for_ever() -> None:
    """In a forked child, where freeing one of the parent's CUDA events or tensors aborts it."""
    inherited = list(_ALIVE)
    _ALIVE.clear()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))  # Even Python's exit can't free them.


def host_floats(tensor: Any) -> Floats:
    """A copy of a tensor's values. Waits for its device."""
    _refuse_complex(tensor)
    floats: Floats = tensor.detach().cpu().to(sys.modules["torch"].float64, copy=True).numpy()
    return floats


def _refuse_complex(tensor: Any) -> None:
    if tensor.is_complex():
        raise TypeError("expected a number, got a complex tensor")


class _Arriving(NamedTuple):
    """Host memory that holds a tensor's values once the event has happened."""

    event: Any
    values: Floats


class OnDevice:
    """A copy of a logged tensor, so that neither its graph nor a later change comes along.

    Args:
        is_item: Only `as_item` will read it, which then gives even a 64-bit integer exactly.
    """

    __slots__ = ("__weakref__", "_dtype", "_shape", "held", "size", "stream")

    def __init__(self, tensor: Any, is_item: bool = False) -> None:
        _refuse_complex(tensor)
        if tensor.is_meta:
            raise ValueError("a tensor on the meta device has no values")
        torch = sys.modules["torch"]
        _ALIVE.add(self)
        self._shape = tuple(tensor.shape)
        self._dtype: type = bool if tensor.dtype is torch.bool else float
        if is_item and tensor.dtype in (torch.int64, torch.uint64):
            # A float64 would round off a checksum's low bits, but holds each half of it exactly.
            self._dtype = np.int64 if tensor.dtype is torch.int64 else np.uint64
            dense = tensor.reshape(-1).clone(memory_format=torch.contiguous_format)
            tensor = dense.view(torch.int32)
        self.size: int = tensor.numel()
        self.stream = torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None
        # One dtype lets a flush copy all its tensors at once. Other devices may lack float64.
        dtype = torch.float64 if tensor.is_cuda else tensor.dtype
        # The tensor, then an `_Arriving`, then an array: one attribute, so each step is atomic.
        self.held = tensor.detach().reshape(-1).to(dtype, copy=True)

    def ready(self) -> bool:
        held = self.held
        return bool(held.event.query()) if type(held) is _Arriving else type(held) is np.ndarray

    def read(self) -> Floats:
        if is_tensor(self.held):
            start_transfers([self])  # It may have been logged while another thread flushed.
        held = self.held
        if type(held) is _Arriving:
            _wait_for(held.event)
            held = np.array(held.values)  # A copy, which frees pinned memory for the next flush.
        elif is_tensor(held):
            held = host_floats(held)  # With no streams, only waiting gets the values.
        self.held = held
        return cast(Floats, held)

    def as_item(self) -> Any:
        if self._dtype in (np.int64, np.uint64):
            return self.read().astype(np.int32).view(self._dtype).reshape(self._shape)
        return self.read().astype(self._dtype).reshape(self._shape)


class _Failed:
    """Stands for the event of a copy that the device would not start."""

    def __init__(self, problem: str) -> None:
        self._problem = problem

    def query(self) -> bool:
        raise RuntimeError(self._problem)


def _wait_for(event: Any) -> None:
    if not event.query():
        event.synchronize()


def start_transfers(promises: Iterable[Promise]) -> None:
    """Queues one copy to the host for each stream, behind the work that makes the values."""
    torch = sys.modules["torch"]
    by_stream = defaultdict(list)
    for copy in promises:
        if isinstance(copy, OnDevice) and copy.stream is not None and is_tensor(held := copy.held):
            by_stream[copy.stream].append((copy, held))
    for stream, group in by_stream.items():
        try:
            with torch.cuda.stream(stream):
                joined = torch.cat([tensor for _, tensor in group])
                values = joined.to("cpu", non_blocking=True).numpy()  # torch pins this memory.
                event = torch.cuda.Event(blocking=True)  # A waiting thread sleeps, not spins.
                event.record(stream)
        except RuntimeError as error:  # After a device's fault, close() must still send the rest.
            values, event = np.empty(0), _Failed(str(error))
        start = 0
        for copy, _ in group:
            copy.held = _Arriving(event, values[start : start + copy.size])
            start += copy.size


def device_to_time(device: Any) -> Any:
    """The `torch.device` whose events time a block, or None if the host's clock will do."""
    if device is None or str(device) == "cpu":
        return None
    if (torch := sys.modules.get("torch")) is None:
        raise ValueError("device= needs torch, which has not been imported")
    try:
        device = torch.device("cuda", device) if type(device) is int else torch.device(device)
    except RuntimeError:
        raise ValueError(f"device={device!r} is not a torch device") from None
    if device.type == "cpu":
        return None
    kind = device.type
    require(kind in _TIMED_DEVICES, f"device= can time {' and '.join(_TIMED_DEVICES)}, not {kind}")
    is_there = getattr(torch, kind).is_available()
    require(is_there, f"device= names {device}, but {kind.upper()} is not available")
    return device


class DeviceTime:
    """The seconds that a device spends between this object's making and `stop`."""

    size = 1

    def __init__(self, device: Any) -> None:
        _ALIVE.add(self)
        self._backend = getattr(sys.modules["torch"], device.type)
        # On CUDA, a thread that waits for an event spins unless it is told to sleep.
        self._options = {"blocking": True} if device.type == "cuda" else {}
        # Both marks go on one stream, even if the block changes the current device.
        self._stream = self._backend.current_stream(device)
        self._start = self._stop = self._mark()

    @property
    def is_inherited(self) -> bool:
        """Whether it began in the parent of this forked process, so that it can't be stopped."""
        return self not in _ALIVE

    def stop(self) -> None:
        self._stop = self._mark()

    def ready(self) -> bool:
        return bool(self._stop.query())

    def read(self) -> Floats:
        _wait_for(self._stop)
        return np.array([self._start.elapsed_time(self._stop) / 1000])

    def as_item(self) -> Any:
        return self.read().item()

    def _mark(self) -> Any:
        event = self._backend.Event(enable_timing=True, **self._options)
        event.record(self._stream)
        return event
