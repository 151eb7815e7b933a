"""`log_time`'s context manager and decorator."""

import functools
import inspect
from asyncio import _get_running_loop, current_task
from collections.abc import Callable
from threading import get_ident
from time import perf_counter
from typing import Any, TypeVar, cast

from runfold.producer.recording.compiled import never_traced
from runfold.producer.recording.tensors import DeviceTime

_Function = TypeVar("_Function", bound=Callable[..., Any])

_OPEN: dict[tuple[int, str], None] = {}  # Each open timer's thread and key, outermost first.


def open_timers(thread: int) -> list[str]:
    """Any thread may ask."""
    return [key for owner, key in _OPEN.copy() if owner == thread and key]


class Timer:
    """Passes `record` the block's duration, also when the block raises."""

    _key = ""  # One that the first release pickled has none.

    def __init__(
        self, record: Callable[[float | DeviceTime], None], device: Any = None, key: str = ""
    ) -> None:
        self._key = key
        self._record = record
        self._device = device
        # A timer that is kept in an attribute may be entered by several threads or tasks at once.
        self._starts: list[tuple[object, float | DeviceTime, tuple[int, str]]] = []

    @never_traced
    def __enter__(self) -> None:
        caller, mark = _caller(), (get_ident(), self._key)
        _OPEN[mark] = None
        start = DeviceTime(self._device) if self._device else perf_counter()
        self._starts.append((caller, start, mark))

    @never_traced
    def __exit__(self, *_: object) -> None:
        now = perf_counter()
        # A block in a generator may end on another thread than the one that began it.
        caller, starts = _caller(), self._starts[::-1]
        entry = next((each for each in starts if each[0] == caller), starts[0])
        self._starts.remove(entry)
        start = entry[1]
        _OPEN.pop(entry[2], None)
        if not isinstance(start, DeviceTime):
            self._record(now - start)
        elif not start.is_inherited:
            start.stop()
            self._record(start)

    def _abandon(self) -> None:
        """For a block that will never end."""
        while self._starts:
            _OPEN.pop(self._starts.pop()[2], None)

    def __call__(self, function: _Function) -> _Function:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(
                f"log_time can't decorate the generator {function.__name__!r}: calling one does "
                "none of its work. Use `with` inside it, or around the loop over it"
            )

        # Each call gets a timer of its own, since calls may overlap.
        def timed(*args: Any, **kwargs: Any) -> Any:
            with Timer(self._record, self._device, self._key):
                return function(*args, **kwargs)

        async def timed_coroutine(*args: Any, **kwargs: Any) -> Any:
            with Timer(self._record, self._device, self._key):
                return await function(*args, **kwargs)

        wrapper = timed_coroutine if inspect.iscoroutinefunction(function) else timed
        return cast(_Function, functools.wraps(function)(wrapper))


def _caller() -> object:
    """The task that is running, or else the thread."""
    return current_task() if _get_running_loop() else get_ident()
