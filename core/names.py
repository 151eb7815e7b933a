"""What may name a metric, a run or a worker, and how workers are ordered."""

from collections.abc import Iterable
from enum import Enum
from numbers import Integral

from runfold.core.limits import MAX_KEY_CHARS, MAX_NAME_CHARS

Key = str | tuple[object, ...]

GUEST_PREFIX = "guest/"


def metric_key(key: object) -> str:
    """`key` as text: a tuple is joined with `/`."""
    try:
        text = key if type(key) is str else "/".join(_key_parts(key))
    except TypeError:
        raise TypeError(f"key {key!r} is neither text nor a tuple of text and ints") from None
    _check_text(text, "key", MAX_KEY_CHARS)
    if text.startswith(":"):
        raise ValueError(f"key {text!r} starts with ':', which marks fields about the iteration")
    return text


def _key_parts(key: object, inside_tuple: bool = False) -> Iterable[str]:
    if isinstance(key, Enum):
        return _key_parts(key.value, inside_tuple)
    if isinstance(key, tuple):
        return [text for part in key for text in _key_parts(part, inside_tuple=True)]
    if isinstance(key, str):
        return [str.__str__(key)]
    if inside_tuple and isinstance(key, Integral):
        return [str(key)]
    raise TypeError


def run_name(run: object) -> str:
    name = identifier(run, "run")
    if "{" in name or "}" in name:
        raise ValueError(f"run {name!r} contains a brace, which Redis keeps for hash tags")
    return name


def identifier(value: object, what: str) -> str:
    """A worker id, launch id or run name as text; an int is turned into text."""
    if not isinstance(value, str | Integral):
        raise TypeError(f"{what} must be text or an int, not {type(value).__name__}")
    text = str.__str__(value) if isinstance(value, str) else str(value)
    _check_text(text, what, MAX_NAME_CHARS)
    return text


def _check_text(text: str, what: str, limit: int) -> None:
    if not text:
        raise ValueError(f"{what} is empty")
    if len(text) > limit:
        raise ValueError(f"{what} {text[:40]!r}… has {len(text)} characters; the limit is {limit}")
    if not text.isprintable():
        raise ValueError(f"{what} {text!r} contains a character that is not printable")


def worker_order(worker: str) -> tuple[int, int, str]:
    """A sort key: ranks as numbers, then named workers, then guests."""
    if worker.isdecimal():
        return 0, int(worker), worker
    return 1 + worker.startswith(GUEST_PREFIX), 0, worker


def is_launch_of(job: str, launch: str | None) -> bool:
    """Whether a worker's launch id was made from `job`: restart counts follow, and may cut it."""
    return launch is not None and f"{launch}/".startswith(f"{job}/"[: MAX_NAME_CHARS - 20])
