"""torch tensors, read without making the training thread wait for a device.

torch is never imported here: if it is not in `sys.modules`, no value can be a tensor.
"""

import sys
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple, cast

import numpy as np

from runfold.core.reducers.base import Floats, require
from runfold.producer.batches import Promise


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_tensor_type(kind: type) -> bool:
    return issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ()))


def local(tensor: Any) -> Any:
    """The tensor, or this rank's copy of a DTensor, such as the gradient norm under FSDP2."""
    if not hasattr(tensor, "placements"):
        return tensor
    if not all(placement.is_replicate() for placement in tensor.placements):
        # Gathering it here would hang the job unless every rank made this same call.
        raise TypeError("got a DTensor that is not replicated; log .full_tensor() or .to_local()")
    return tensor.to_local()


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
    """A copy of a logged tensor, so that neither its graph nor a later change comes along."""

    __slots__ = ("_dtype", "_shape", "held", "size", "stream")

    def __init__(self, tensor: Any) -> None:
        _refuse_complex(tensor)
        if tensor.is_meta:
            raise ValueError("a tensor on the meta device has no values")
        torch = sys.modules["torch"]
        self.size: int = tensor.numel()
        self._shape = tuple(tensor.shape)
        self._dtype = bool if tensor.dtype is torch.bool else float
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
    require(device.type == "cuda", f"device= can time cuda, not {device.type}")
    require(torch.cuda.is_available(), f"device= names {device}, but CUDA is not available")
    return device


class DeviceTime:
    """The seconds that a device spends between this object's making and `stop`."""

    size = 1

    def __init__(self, device: Any) -> None:
        # Both marks go on one stream, even if the block changes the current device.
        self._stream = sys.modules["torch"].cuda.current_stream(device)
        self._start = self._stop = self._mark()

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
        event = sys.modules["torch"].cuda.Event(enable_timing=True, blocking=True)
        event.record(self._stream)
        return event
