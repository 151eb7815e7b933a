"""Python's frames, turned into stacks. No variable is ever read, and no frame is kept."""

import dis
import gc
import operator
import os
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import chain, islice, takewhile
from pathlib import PurePath
from types import CodeType, FrameType, TracebackType
from typing import Any, NamedTuple, TypeVar, cast

from runfold.core.stacks import BLOCKING_CALLS, CodePlace, Frame, one_field, place_of, stack_text

_DEEPEST = 300  # Frames that are looked at, from the innermost.
_REMEMBERED = 4096
# The standard library, and the launchers of installed commands such as `ipython`.
_INSTALLED = (*(sysconfig.get_path(name) + os.sep for name in ("stdlib", "scripts")), "<frozen ")
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
_ALWAYS_LIBRARIES = ("runfold", "torch")  # Also when they run from a checkout.
_CALLER = operator.attrgetter("f_back")

_T = TypeVar("_T")
_Key = tuple[int, int]  # A call: its code's id, and the offset of its instruction.


class CallStack(NamedTuple):
    """One thread at one moment."""

    text: str
    place: CodePlace | None
    has_user_code: bool


NO_STACK = CallStack("", None, False)


def can_sample() -> bool:
    """With no GIL, looking at another thread's frames can crash the interpreter."""
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


def _undisturbed(work: Callable[[], _T]) -> _T:
    """Calls `work`, which must be written in C, with no collection and no other thread meanwhile.

    Python 3.11 makes a frame's object on demand, and may collect garbage just then. A finaliser
    can let the frame's thread run on and free it, which crashes or deadlocks the interpreter.
    No bytecode runs between these calls, so no other thread finds the collector off.
    """
    done: list[Any] = []
    restore = map((bool, gc.enable).__getitem__, islice(done, 1))  # As `isenabled` found it.
    try:
        done.extend(map(operator.call, chain((gc.isenabled, gc.disable, work), restore)))
    except BaseException:
        if any(done[:1]):
            gc.enable()
        raise
    return cast(_T, done.pop(2))


def _with_callers(frame: FrameType | None) -> list[FrameType]:
    """Innermost first."""
    frames = [frame] if frame else []
    callers = takewhile(bool, map(_CALLER, frames))  # It reads the list as that grows.
    _undisturbed(partial(frames.extend, islice(callers, _DEEPEST - 1)))
    return frames


class Stacks:
    """Describes stacks, and remembers them, since a training loop has the same few all day."""

    def __init__(self) -> None:
        # Code is known by its id, which is far quicker to hash. Holding it keeps that id its own.
        self._frames: dict[_Key, tuple[Frame, str, CodeType]] = {}
        self._stacks: dict[tuple[object, ...], CallStack] = {}

    def walk(self, threads: Iterable[int]) -> dict[int, list[_Key]]:
        """Each thread's calls, innermost first. The main thread stands in for one that has ended.

        A frame that is held keeps its variables alive, so all are let go before any is described.
        """
        if len(self._frames) > _REMEMBERED or len(self._stacks) > _REMEMBERED // 8:
            self._frames.clear()
            self._stacks.clear()
        calls, new = self._walk(threads)
        for key, (code, module) in new.items():
            # Not the frame's own line, since it may have run on by then.
            line = next((n for start, end, n in code.co_lines() if start <= key[1] < end), 0)
            self._frames[key] = _describe(code, module, line), _blocking_call(code, key[1]), code
        return calls

    def _walk(
        self, threads: Iterable[int]
    ) -> tuple[dict[int, list[_Key]], dict[_Key, tuple[CodeType, str]]]:
        known, main = self._frames, threading.main_thread().ident or 0
        calls, new = {thread: list[_Key]() for thread in threads}, {}
        frames = _undisturbed(sys._current_frames) if calls else {}
        # They include this call's own, and the cycle would keep all of them alive.
        frames.pop(threading.get_ident(), None)
        for thread, keys in calls.items():
            for frame in _with_callers(frames.get(thread) or frames.get(main)):
                code = frame.f_code
                if (key := (id(code), frame.f_lasti)) not in known:
                    new[key] = code, _module(frame)
                keys.append(key)
        return calls, new

    def of(self, keys: list[_Key], timers: tuple[str, ...]) -> CallStack:
        """`keys` are from the last `walk`."""
        known = self._frames
        if not keys:
            return NO_STACK
        if (stack := self._stacks.get(whole := (timers, *keys))) is None:
            frames = _with_call([known[key][0] for key in reversed(keys)], known[keys[0]][1])
            has_user_code = not all(each.is_library for each in frames)
            stack = CallStack(stack_text(frames), place_of(frames, timers), has_user_code)
            self._stacks[whole] = stack
        return stack


def traceback_text(traceback: TracebackType | None) -> str:
    steps = list(_steps(traceback))[-_DEEPEST:]
    frames = [
        _describe(step.tb_frame.f_code, _module(step.tb_frame), step.tb_lineno) for step in steps
    ]
    call = _blocking_call(steps[-1].tb_frame.f_code, steps[-1].tb_lasti) if steps else ""
    return stack_text(_with_call(frames, call))


def _steps(traceback: TracebackType | None) -> Iterable[TracebackType]:
    while traceback is not None:
        yield traceback
        traceback = traceback.tb_next


def _with_call(frames: list[Frame], call: str) -> list[Frame]:
    return [*frames, Frame(call, "", 0, True)] if call else frames


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _describe(code: CodeType, module: str, line: int | None) -> Frame:
    path = code.co_filename
    parts = PurePath(path).parts
    if (
        path.startswith(_INSTALLED)
        or not _PACKAGE_FOLDERS.isdisjoint(parts)
        or module.partition(".")[0] in _ALWAYS_LIBRARIES
    ):
        # From its package on, which is the same on every host.
        depth = 1 + module.count(".") + path.endswith("__init__.py")
        file = "/".join(parts[-depth:]) or "?"
        return Frame(one_field(code.co_qualname), one_field(file), line or 0, True)
    return Frame(one_field(code.co_name), one_field(_short(path) or "?"), line or 0)


def _short(path: str) -> str:
    """From the script's folder or the working directory, if it is in either."""
    homes = [sys.path[0] if sys.path else ""]
    with suppress(OSError):  # The working directory may have been deleted.
        homes.append(os.getcwd())
    paths = (path.removeprefix(os.path.join(home, "")) for home in homes if len(home) > 1)
    return min(paths, key=len, default=path)


def _blocking_call(code: CodeType, offset: int) -> str:
    """The name of the method that this instruction calls, if it is one of `BLOCKING_CALLS`."""
    if BLOCKING_CALLS.isdisjoint(code.co_names):
        return ""
    # In the source, a call starts where the expression that names its method does.
    methods: dict[object, str] = {}
    for each in dis.get_instructions(code):
        start = each.positions and (each.positions.lineno, each.positions.col_offset)
        if each.offset >= offset:
            name = methods.get(start, "") if "CALL" in each.opname else ""
            return name if name in BLOCKING_CALLS else ""
        if each.opname in ("LOAD_METHOD", "LOAD_ATTR"):
            methods[start] = each.argval
    return ""
