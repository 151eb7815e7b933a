"""torch tensors, read without making the training thread wait for a device.

torch is never imported here: if it is not in `sys.modules`, no value can be a tensor.
"""

import sys
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np

from runfold.core.reducers.base import Floats

_HAVE_STREAMS = ("cuda", "xpu")


class Promise(Protocol):
    """Numbers that a device is still working on."""

    size: int

    def ready(self) -> bool:
        """Whether `read` would return at once."""

    def read(self) -> Floats: ...


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def host_floats(tensor: Any) -> Floats:
    """A copy of a tensor's values. Waits for its device."""
    _refuse_complex(tensor)
    floats: Floats = tensor.detach().cpu().to(sys.modules["torch"].float64, copy=True).numpy()
    return floats


def _refuse_complex(tensor: Any) -> None:
    if tensor.is_complex():
        raise TypeError("expected a number, got a complex tensor")


def _streams(device: Any) -> Any:
    """`torch.cuda` or its like, or None for a device without streams."""
    return getattr(sys.modules["torch"], device.type) if device.type in _HAVE_STREAMS else None


class OnDevice:
    """A copy of a logged tensor, so that neither its graph nor a later change comes along."""

    __slots__ = ("_dtype", "_event", "_shape", "size", "stream", "tensor")

    def __init__(self, tensor: Any) -> None:
        _refuse_complex(tensor)
        if tensor.is_meta:
            raise ValueError("a tensor on the meta device has no values")
        self.size: int = tensor.numel()
        self._shape = tuple(tensor.shape)
        self._dtype = bool if tensor.dtype is sys.modules["torch"].bool else float
        self._event: Any = None
        streams = _streams(tensor.device)
        self.stream = streams.current_stream(tensor.device) if streams else None
        # One dtype lets a flush copy all its tensors at once. Other devices may lack float64.
        dtype = sys.modules["torch"].float64 if streams else tensor.dtype
        self.tensor = tensor.detach().reshape(-1).to(dtype, copy=True)

    def ready(self) -> bool:
        if self.stream is None:
            return isinstance(self.tensor, np.ndarray)
        return bool(self._event.query())

    def read(self) -> Floats:
        if self.stream is not None:
            self._event.synchronize()
        elif not isinstance(tensor := self.tensor, np.ndarray):
            self.tensor = host_floats(tensor)  # With no streams, only waiting gets the values.
        return np.array(self.tensor)  # A copy, so that pinned memory is free for the next flush.

    def as_item(self) -> Any:
        return self.read().astype(self._dtype).reshape(self._shape)


def start_transfers(copies: Iterable[OnDevice]) -> None:
    """Queues one copy to the host for each stream, behind the work that makes the values."""
    by_stream = defaultdict(list)
    for copy in copies:
        if copy.stream is not None:
            by_stream[copy.stream].append(copy)
    for stream, group in by_stream.items():
        streams = _streams(group[0].tensor.device)
        with streams.stream(stream):
            joined = sys.modules["torch"].cat([copy.tensor for copy in group])
            arriving = joined.to("cpu", non_blocking=True).numpy()
            event = streams.Event(blocking=True)  # A waiting thread sleeps instead of spinning.
            event.record(stream)
        start = 0
        for copy in group:
            copy.tensor, copy._event = arriving[start : start + copy.size], event
            start += copy.size


def device_to_time(device: Any) -> Any:
    """The `torch.device` whose events time a block, or None if the host's clock will do."""
    if device is None or str(device) == "cpu":
        return None
    if "torch" not in sys.modules:
        raise ValueError("device= needs torch, which has not been imported")
    device = sys.modules["torch"].device(device)
    if device.type != "cpu" and device.type not in _HAVE_STREAMS:
        raise ValueError(f"device= can time {' and '.join(_HAVE_STREAMS)}, not {device.type}")
    return None if device.type == "cpu" else device


class DeviceTime:
    """The seconds that a device spends between this object's making and `stop`."""

    size = 1

    def __init__(self, device: Any) -> None:
        self._device = device
        self._start = self._stop = self._mark()

    def stop(self) -> None:
        self._stop = self._mark()

    def ready(self) -> bool:
        return bool(self._start.query() and self._stop.query())

    def read(self) -> Floats:
        self._start.synchronize()
        self._stop.synchronize()
        return np.array([self._start.elapsed_time(self._stop) / 1000])

    def as_item(self) -> Any:
        return self.read().item()

    def _mark(self) -> Any:
        streams = _streams(self._device)
        event = streams.Event(enable_timing=True, blocking=True)
        event.record(streams.current_stream(self._device))
        return event
