"""A setting's value, from what a user gave. Each check raises a ValueError that never repeats it.

pydantic takes longer to import than the rest of a worker's code, and most workers are given only
text. So it is imported by the checks that need it: its core for a number, and all of it for a size.
"""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from runfold.config.history import HistoryAddress, is_history_url
from runfold.config.redis.address import Address
from runfold.config.secret import Secret
from runfold.core.stored.run_record import checked_tags

Check = Callable[[Any], Any]

_PREFIX = r"^[\w.:-]{1,100}$"


def not_a_bool(given: Any) -> Any:
    """For a setting that is no switch, where pydantic would take `true` for 1."""
    if isinstance(given, bool):
        raise ValueError("it takes a value, not true or false")
    return given


def switch(given: Any) -> Any:
    return _converted(given, {"type": "bool"})


def number(**bounds: float) -> Check:
    return lambda given: _converted(not_a_bool(given), {"type": "float", **bounds})


def count(given: Any) -> Any:
    return _converted(not_a_bool(given), {"type": "int", "ge": 1})


def size(given: Any) -> int:
    from pydantic import ByteSize, TypeAdapter

    # pydantic stops at the first character that it doesn't know: "1,5 GiB" would be one byte.
    if isinstance(given, str) and not re.fullmatch(r"\s*\d*\.?\d+\s*[A-Za-z]*\s*", given):
        raise ValueError('write a size as 1000000, "512 MiB" or "1.5 GB"')
    return int(_converted(not_a_bool(given), TypeAdapter(ByteSize).core_schema))


def text(given: Any) -> Any:
    if type(given) is str:
        return given
    return _converted(not_a_bool(given), {"type": "str"})


def prefix(given: str) -> str:
    if not re.fullmatch(_PREFIX, given):
        raise ValueError(f"String should match pattern '{_PREFIX}'")
    return given


def tags(given: Any) -> tuple[str, ...]:
    """A variable may hold them as a JSON list, as it does the alerts."""
    if isinstance(given, str) and given.lstrip().startswith("["):
        with suppress(ValueError):
            given = json.loads(given)
    try:
        return tuple(checked_tags(not_a_bool(given)))
    except TypeError as error:
        raise ValueError(str(error)) from None


def folder(given: Any) -> Path:
    """Made absolute at once, because training scripts change directory."""
    if not isinstance(not_a_bool(given), str | os.PathLike):
        raise ValueError(f"Input is not a valid path for {Path}")
    return expanded(Path(given)).absolute()


def expanded(path: Path) -> Path:
    try:
        return path.expanduser()
    except RuntimeError:
        raise ValueError(f"{path} starts with ~ but names no user's home; write ~/") from None


def url(given: Any) -> Secret:
    url = _revealed(given)
    (HistoryAddress if is_history_url(url) else Address).parse(url)
    return Secret(url)


def history(given: Any) -> Secret:
    place = _revealed(os.fspath(given) if isinstance(given, os.PathLike) else given)
    address = HistoryAddress.parse(place)
    return Secret(address.path if address.scheme == "file" else place)


def webhook(given: Any) -> Secret:
    url = _revealed(given).strip()
    try:
        parts = urlsplit(url)
        is_sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_sound = False
    if not is_sound:
        raise ValueError("it must be an http:// or https:// URL")
    if not (url.isascii() and url.isprintable()) or " " in url:
        raise ValueError("percent-encode the spaces and other special characters in the URL")
    if parts.username is not None:
        raise ValueError("a user name and password in the URL are not supported")
    return Secret(url)


def _revealed(given: Any) -> str:
    return str(text(given.get_secret_value() if hasattr(given, "get_secret_value") else given))


def _converted(given: Any, schema: Any) -> Any:
    from pydantic_core import SchemaValidator, ValidationError

    try:
        return SchemaValidator(schema, {"coerce_numbers_to_str": True}).validate_python(given)
    except ValidationError as error:
        raise ValueError(error.errors(include_input=False)[0]["msg"]) from None
