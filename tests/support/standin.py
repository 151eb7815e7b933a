"""A stand-in for a GPU: real tensors that claim to be on one, and work that ends when told to.

Any operation that is not known to be asynchronous counts as a read by the host, so a new way of
reading fails the tests instead of slipping past them. A copy to the host holds junk until its
stream has reached it.
"""

import inspect
import threading
import weakref
from contextlib import contextmanager

import torch

from support.servers import poll

_ASYNCHRONOUS = {"__get__", "__len__", "cat", "detach", "dim", "is_complex", "numel", "reshape"}
_ASYNCHRONOUS |= {"__getitem__", "add_", "clone", "mul", "requires_grad_", "to", "unbind", "view"}
_ASYNCHRONOUS |= {"stack"}
_JUNK = -12345


class Gpu:
    def __init__(self, monkeypatch, kind="cuda"):
        self.kind = kind
        self.stalls = []  # What the training thread waited for.
        self.threads = set()  # Those that have touched a tensor.
        self.events = weakref.WeakSet()
        self.copies_to_host = 0
        self.live = weakref.WeakValueDictionary()
        self.clock_ms = 0.0
        self.fault = None
        self.stream = "default"
        self._training = threading.current_thread()
        self._idle = threading.Event()
        self._idle.set()
        self._queued = []
        self._tensor_type = _tensor_type(self)
        stand_ins = {
            "is_available": lambda: True,
            "current_stream": lambda device=None: self.stream,
            "stream": self.on_stream,
            "synchronize": lambda device=None: self.wait("synchronize"),
            "Event": lambda **options: _Event(self, **options),
        }
        backend = torch.xpu if kind == "xpu" else torch.cuda
        for name, stand_in in stand_ins.items():
            monkeypatch.setattr(backend, name, _as_strict_as(getattr(backend, name), stand_in))

    def tensor(self, values, dtype=None):
        return self.own(torch.as_tensor(values, dtype=dtype), self.stream)

    def own(self, plain, stream):
        tensor = plain.as_subclass(self._tensor_type)
        tensor.made_on = stream
        self.live[id(tensor)] = tensor
        return tensor

    @contextmanager
    def busy(self):
        """Nothing that is queued within this block is done before the block ends."""
        self._idle.clear()
        try:
            yield
        finally:
            for work in self._queued:
                work()
            self._queued.clear()
            self._idle.set()

    @contextmanager
    def on_stream(self, stream):
        before, self.stream = self.stream, stream
        try:
            yield
        finally:
            self.stream = before

    def queue(self, work):
        self.check()
        work() if self._idle.is_set() else self._queued.append(work)

    def wait(self, why, is_done=None):
        if threading.current_thread() is self._training:
            self.stalls.append(why)
        else:
            poll(is_done or self._idle.is_set, 60, every_s=0.001)

    def finish_all_but(self, count):
        """Within `busy`: does what is queued, except for the newest pieces of work."""
        while len(self._queued) > count:
            self._queued.pop(0)()

    def check(self):
        if self.fault:
            raise RuntimeError(self.fault)


class _Event:
    def __init__(self, gpu, enable_timing=False, blocking=False):
        self._gpu, self._times, self._at_ms = gpu, enable_timing, None
        gpu.events.add(self)

    def record(self, stream):
        at_ms = self._gpu.clock_ms
        self._gpu.queue(lambda: setattr(self, "_at_ms", at_ms))

    def query(self):
        self._gpu.check()
        return self._at_ms is not None

    def synchronize(self):
        self._gpu.wait("Event.synchronize", self.query)

    def elapsed_time(self, end):
        assert self._times and end._times and self.query() and end.query()
        return end._at_ms - self._at_ms


def _as_strict_as(real, stand_in):
    """Refuses the calls that the installed torch would."""
    signature = inspect.signature(real)
    return lambda *args, **kwargs: signature.bind(*args, **kwargs) and stand_in(*args, **kwargs)


def _tensor_type(gpu):
    class OnGpu(torch.Tensor):
        is_cpu = False
        is_cuda = gpu.kind == "cuda"
        is_mps = gpu.kind == "mps"
        device = torch.device(gpu.kind, 0)

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            name, kwargs = function.__name__, kwargs or {}
            gpu.threads.add(threading.current_thread())
            with torch._C.DisableTorchFunctionSubclass():
                to_host = name == "cpu" or (name == "to" and "cpu" in map(str, args[1:]))
                if to_host and kwargs.get("non_blocking"):
                    return _start_copy(gpu, args[0].as_subclass(torch.Tensor))
                if to_host or name not in _ASYNCHRONOUS:
                    gpu.wait(name)
                    return function(args[0].as_subclass(torch.Tensor), *args[1:], **kwargs)
                if name == "cat":  # Another stream's work may not have been done yet.
                    assert {tensor.made_on for tensor in args[0]} == {gpu.stream}
                result = function(*args, **kwargs)
                if isinstance(result, tuple) and name == "unbind":
                    return tuple(gpu.own(each, gpu.stream) for each in result)
                return gpu.own(result, gpu.stream) if type(result) is torch.Tensor else result

    return OnGpu


def _start_copy(gpu, source):
    gpu.copies_to_host += 1
    arriving = torch.full_like(source, _JUNK)
    gpu.queue(lambda: arriving.copy_(source))
    return arriving
