"""Python's frames, turned into stacks. No variable is ever read, and no frame is kept."""

import dis
import gc
import operator
import os
import sys
import sysconfig
from collections.abc import Iterable
from contextlib import suppress
from pathlib import PurePath
from types import CodeType, FrameType, TracebackType
from typing import NamedTuple

from runfold.core.stacks import BLOCKING_CALLS, Frame, Place, one_field, place_of, stack_text

_DEEPEST = 300  # Frames that are looked at, from the innermost.
_REMEMBERED = 4096
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
_ALWAYS_LIBRARIES = ("runfold", "torch")  # Also when they run from a checkout.


class Stack(NamedTuple):
    """One thread at one moment."""

    text: str
    place: Place | None
    has_user_code: bool


NO_STACK = Stack("", None, False)


def can_sample() -> bool:
    """With no GIL, looking at another thread's frames can crash the interpreter."""
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


def current_frames() -> dict[int, FrameType]:
    if sys.version_info >= (3, 11, 9) or not gc.isenabled():
        return sys._current_frames()
    # Earlier versions can deadlock if a collection starts inside it. No other thread runs between
    # these calls, so none finds the collector off.
    return list(map(operator.call, (gc.disable, sys._current_frames, gc.enable)))[1]  # type: ignore


class Stacks:
    """Describes stacks, and remembers them, since a training loop has the same few all day."""

    def __init__(self) -> None:
        # Code is known by its id, which is far quicker to hash. Holding it keeps that id its own.
        self._frames: dict[tuple[int, int], tuple[Frame, str, CodeType]] = {}
        self._stacks: dict[tuple[object, ...], Stack] = {}

    def of(self, frame: FrameType | None, timers: tuple[str, ...]) -> Stack:
        if len(self._frames) > _REMEMBERED or len(self._stacks) > _REMEMBERED // 8:
            self._frames.clear()
            self._stacks.clear()
        known, keys = self._frames, list[tuple[int, int]]()
        while frame is not None and len(keys) < _DEEPEST:
            code, offset = frame.f_code, frame.f_lasti
            if (key := (id(code), offset)) not in known:
                # Not the frame's own line, since it may have run on by now.
                line = next((n for start, end, n in code.co_lines() if start <= offset < end), 0)
                known[key] = _describe(frame, line), _blocking_call(code, offset), code
            keys.append(key)
            frame = frame.f_back
        if not keys:
            return NO_STACK
        if (stack := self._stacks.get(whole := (timers, *keys))) is None:
            frames = _with_call([known[key][0] for key in reversed(keys)], known[keys[0]][1])
            has_user_code = not all(each.is_library for each in frames)
            stack = Stack(stack_text(frames), place_of(frames, timers), has_user_code)
            self._stacks[whole] = stack
        return stack


def traceback_text(traceback: TracebackType | None) -> str:
    steps = list(_steps(traceback))[-_DEEPEST:]
    frames = [_describe(step.tb_frame, step.tb_lineno) for step in steps]
    call = _blocking_call(steps[-1].tb_frame.f_code, steps[-1].tb_lasti) if steps else ""
    return stack_text(_with_call(frames, call))


def _steps(traceback: TracebackType | None) -> Iterable[TracebackType]:
    while traceback is not None:
        yield traceback
        traceback = traceback.tb_next


def _with_call(frames: list[Frame], call: str) -> list[Frame]:
    return [*frames, Frame(call, "", 0, True)] if call else frames


def _describe(frame: FrameType, line: int | None) -> Frame:
    code, module = frame.f_code, str(frame.f_globals.get("__name__"))
    path = code.co_filename
    parts = PurePath(path).parts
    if (
        path.startswith(_STANDARD_LIBRARY)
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
