"""The nearest valid name or key to one that was chosen for another tracker."""

from collections.abc import Container
from itertools import count

from runfold.core.fields import base_key
from runfold.core.limits import MAX_KEY_CHARS

_ROOM_FOR_SUFFIX = 20


def nearest_name(text: str) -> str:
    """For a run. It may still be empty, or too long."""
    return _printable(text).replace("{", "(").replace("}", ")")


def nearest_key(tag: str, taken: Container[str]) -> str:
    key = _printable(tag[: MAX_KEY_CHARS - _ROOM_FOR_SUFFIX])
    if not key or key.startswith(":"):
        key = f"_{key[1:]}"
    if (base := base_key(key)) != key:  # It would pass for another key's derived field.
        key = f"{base}_{key[len(base) + 1 :]}"
    keys = (key if number == 1 else f"{key}#{number}" for number in count(1))
    return next(each for each in keys if each not in taken)


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else "_" for char in text)
