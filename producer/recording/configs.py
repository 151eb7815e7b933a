"""A run's hyperparameters, from whatever kind of object holds them."""

import dataclasses
import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from contextlib import suppress
from enum import Enum
from functools import partial
from inspect import ismodule, isroutine
from types import SimpleNamespace
from typing import Any

from runfold.core.limits import MAX_CONFIG_BYTES, MAX_ITEM_DEPTH
from runfold.core.reducers.base import require
from runfold.core.stored.text import render_within

# Inside a config, an object of any other class is a model, a data set or the like, and stays text.
_CONFIG_CLASS = re.compile(
    r"(conf(ig|iguration)?|cfg|args|arguments|params|parameters|settings|opts|options)(dict)?$",
    re.I,
)
_SINGLE = (int, float, str, bytes, bytearray, type, Enum)


def config_text(config: Any) -> str:
    """The config as JSON. What JSON has no form for, such as a path, becomes text."""
    try:
        try:
            return _render(plain_config(config))
        except ValueError:  # An object inside it may hold data, and yet have a short text.
            return _render(_Walk(opens_objects=False).root(config))
    except ValueError as error:
        raise ValueError(f"config: {error}") from None


def plain_config(config: Any) -> dict[Any, Any]:
    """Nested dicts and lists, from mappings, namespaces, dataclasses, models and their like.

    A field that its class withholds stays out, and one that can't be read becomes text.
    """
    return _Walk(opens_objects=True).root(config)


def _render(plain: dict[Any, Any]) -> str:
    return render_within(plain, MAX_CONFIG_BYTES, "it", unknown=_text)


class _Walk:
    """One pass over a config, which stops as soon as that is sure to be too large."""

    def __init__(self, opens_objects: bool) -> None:
        self._opens_objects = opens_objects
        self._values_left = MAX_CONFIG_BYTES // 2  # Each takes a character and a comma.

    def root(self, config: Any) -> dict[Any, Any]:
        fields = _fields(config, is_config=True)
        if fields is None:
            kind = type(config).__name__
            raise TypeError(f"config must be a mapping or an object with fields, not {kind}")
        return self._mapping(config, *fields, ())

    def _plain(self, value: Any, around: tuple[int, ...]) -> Any:
        """`around` has the ids of the containers that the value is in."""
        if isinstance(value, _SINGLE):
            return value
        if isinstance(value, Mapping) or (self._opens_objects and id(value) not in around):
            is_config = _CONFIG_CLASS.search(type(value).__name__) is not None
            if fields := _fields(value, is_config):
                return self._mapping(value, *fields, around)
        if isinstance(value, Set):
            value = sorted(value, key=_text)
        if isinstance(value, Sequence):
            places = range(len(value))
            return list(self._mapping(value, places, value.__getitem__, around).values())
        return value

    def _mapping(
        self,
        holder: Any,
        names: Collection[Any],
        read: Callable[[Any], Any],
        around: tuple[int, ...],
    ) -> dict[Any, Any]:
        require(
            len(around) <= MAX_ITEM_DEPTH, f"the value is nested more than {MAX_ITEM_DEPTH} deep"
        )
        self._values_left -= len(names)
        require(self._values_left > 0, f"it is over the limit of {MAX_CONFIG_BYTES} bytes")
        plain, around = {}, (*around, id(holder))
        for name in names:
            try:
                value = read(name)
            except Exception as error:  # Each library has its own, for a value that is not set.
                value = _unreadable(holder, name, error)
            plain[name] = self._plain(value, around)
        return plain


def _fields(value: Any, is_config: bool) -> tuple[Collection[Any], Callable[[Any], Any]] | None:
    """The names of an object's fields, and what reads one. None if it is a single value."""
    if isinstance(value, Mapping):
        return list(value.keys()), value.__getitem__
    is_dataclass = dataclasses.is_dataclass(value)
    if is_config or is_dataclass:
        with suppress(Exception):  # It comes first, since it may mask tokens and passwords.
            own = value.to_dict()
            return own.keys(), own.__getitem__
    kind, attribute = type(value), partial(getattr, value)
    if is_dataclass:
        return [each.name for each in dataclasses.fields(value) if each.repr], attribute
    if hasattr(kind, "__attrs_attrs__"):
        return [each.name for each in kind.__attrs_attrs__ if each.repr], attribute
    if _is_instance(value, "pydantic.main", "BaseModel"):
        hidden = {name for name, f in kind.model_fields.items() if f.exclude or not f.repr}
        return [name for name, _ in value if name not in hidden], attribute
    if _is_instance(value, "pydantic.v1", "BaseModel"):
        fields = {name: each.field_info for name, each in kind.__fields__.items()}
        return [name for name, f in fields.items() if f.repr and not f.exclude], attribute
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return kind._fields, attribute
    if isinstance(value, SimpleNamespace) or _is_instance(value, "argparse", "Namespace"):
        return list(vars(value)), attribute
    if isinstance(value, Sequence):
        return None
    if is_config and hasattr(kind, "keys") and hasattr(kind, "__getitem__"):
        return list(value.keys()), value.__getitem__
    if is_config and (hasattr(value, "__dict__") or hasattr(value, "__slots__")):
        return _public_attributes(value), attribute
    return None


def _public_attributes(value: Any) -> list[str]:
    """Those of its class too, since `class Config: lr = 0.1` is a common way to write one."""
    classes = (value if isinstance(value, type) else type(value)).__mro__[:-1]
    defined: dict[str, Any] = {}
    for holder in (*reversed(classes), value):
        defined |= getattr(holder, "__dict__", {})
    return [
        name
        for name, each in defined.items()
        if name[0] != "_" and not isroutine(each) and not ismodule(each)
    ]


def _unreadable(holder: Any, name: Any, error: Exception) -> str:
    omegaconf = getattr(sys.modules.get("omegaconf"), "OmegaConf", None)
    if omegaconf and omegaconf.is_config(holder):
        return str(omegaconf.to_container(holder)[name])  # As it was written: "???" or "${path}".
    return f"<unreadable: {type(error).__name__}>"


def _text(value: object) -> str:
    try:
        return str(value)
    except Exception:
        return f"<{type(value).__name__}>"


def _is_instance(value: Any, module: str, name: str) -> bool:
    """Imports nothing: a class whose module is not loaded has no instances."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
