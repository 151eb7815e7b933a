"""Whatever a script logs, turned into what runfold keeps. The rest gets a warning for each kind."""

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from runfold.core.limits import MAX_ITEM_BYTES, MAX_WHOLE
from runfold.core.numbers import to_floats
from runfold.core.reducers.base import Floats
from runfold.core.reducers.items import item_text
from runfold.core.stored.text import parse
from runfold.producer.recording.entries import quick
from runfold.producer.recording.tensors import host_floats, is_tensor, plain_tensor
from runfold.producer.warner import log

_LONGEST_ARRAY = 32  # As in W&B, a longer one is logged as its histogram.
_WARNED: dict[str, object] = {}


class Samples(NamedTuple):
    """Values for a histogram."""

    values: Floats


class Binned(NamedTuple):
    """A histogram that came as counts, and what else is known of its values."""

    counts: Floats
    edges: Floats
    total: float | None = None
    low: float | None = None
    high: float | None = None


class Unkept:
    """The base of objects, such as images, that a script may make and log, but that are dropped."""

    kind = "objects"


Value = float | str | list[Any] | Samples | Binned
Row = dict[str, Value | None]  # None is what is not kept.


def warn_once(topic: str, message: str) -> None:
    first = object()
    if _WARNED.setdefault(topic, first) is first:
        log.warning("runfold: %s", message)


def drop(kind: str) -> None:
    warn_once(kind, f"{kind} are not kept; the calls are taken, and do nothing")


def dropping(kind: str) -> Callable[..., Any]:
    """A function or method that takes any arguments."""

    def call(*_: Any, **__: Any) -> None:
        drop(kind)

    return call


def ignore(*_: Any, **__: Any) -> None:
    """For a call that leaves nothing to keep."""


def refuse(key: object, what: str, error: Exception) -> None:
    why = str(error).partition("; ")[0]  # What follows is advice for a Producer's caller.
    warn_once(f"{what} {type(error)}", f"{key!r} is left out, as is any such {what}: {why}")


def lacking(owner: str, name: str) -> AttributeError:
    return AttributeError(f"runfold's stand-in for {owner} has no {name!r}", name=name)


def as_step(step: Any) -> int | None:
    """None if no iteration can have that number."""
    try:
        if 0 <= (number := int(step)) <= MAX_WHOLE:
            return number
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    warn_once("step", f"step {step!r} is no number from 0 to 2**53; values at such are left out")
    return None


def text_of(given: object) -> str:
    """`str` would give the name of an enum's member that is text, where the originals have that."""
    return str.__str__(given) if isinstance(given, str) else str(given)


def as_floats(values: Any) -> Floats:
    """A copy, since the script may change its own before the channel's thread reads it."""
    if is_tensor(values):
        return host_floats(plain_tensor(values))
    return to_floats(values.compressed() if isinstance(values, np.ma.MaskedArray) else values)


def as_number(value: Any) -> float:
    """Raises unless it is one number. A tensor is read at once, as the originals do."""
    number = quick(value)
    return number if type(number) is float else float(as_floats(value).item())


def as_text(key: object, text: str) -> str:
    """Cut until it fits in an item."""
    text = text.encode(errors="backslashreplace").decode()
    while len(text) > MAX_ITEM_BYTES // 8:  # No character takes 8 bytes in JSON.
        try:
            item_text(text)
            break
        except ValueError:
            warn_once("cut", f"the text of {key!r} is cut to fit 64 KiB, as is any so long")
            text = text[: min(MAX_ITEM_BYTES, len(text) * 9 // 10)]
    return text


def add_leaves(row: Row, data: Mapping[Any, Any], prefix: str = "") -> Row:
    """Puts each leaf of a nested mapping in `row`, under its path, and returns that."""
    for name, value in data.items():
        key = prefix + (name if type(name) is str else text_of(name))
        if type(number := quick(value)) is float:
            row[key] = number
            continue
        try:
            if isinstance(value, Mapping):
                add_leaves(row, value, f"{key}/")
            else:
                row[key] = _as_value(key, value)
        except Exception as error:  # A script's own objects may raise anything.
            refuse(key, type(value).__name__, error)
    return row


def _as_value(key: str, value: Any) -> Value | None:
    if value is None:
        return None
    if isinstance(value, str | os.PathLike):
        return as_text(key, str(value))
    if hasattr(value, "as_binned"):
        return Binned(*value.as_binned())
    first = value[0] if isinstance(value, list | tuple) and value else value
    if isinstance(first, Unkept):
        drop(first.kind)
        return None
    if isinstance(value, list | tuple | set | frozenset):
        return list(parse(item_text(list(value))))
    floats = as_floats(value)
    if floats.size == 1:
        return float(floats.item())
    return Samples(floats.ravel()) if floats.size > _LONGEST_ARRAY else list(floats.tolist())
