"""The name of a run's folder in a history."""

import hashlib
import re
from urllib.parse import quote, unquote

DEFAULT_PREFIX = "runfold"

_LONGEST = 200  # File systems allow 255 bytes.
_CUT = "~"
_PLAIN = re.compile(r"[A-Za-z0-9_.-]+")  # Encoding each character is much of a listing's time.
_READ_AS_NULL = ("NULL", "__HIVE_DEFAULT_PARTITION__")  # By tools that read Hive's folders.


def prefix_folder(prefix: str) -> str:
    """Empty for the default prefix, whose runs stand in the history's own folder."""
    return "" if prefix == DEFAULT_PREFIX else f"prefix={_safe(prefix)}"


def run_folder(run: str) -> str:
    return f"run={_safe(run)}"


def run_in(folder: str) -> str | None:
    """The run that a folder's name spells. None if it spells none, or only the start of one."""
    run = unquote(folder.removeprefix("run="))
    return run if run and run_folder(run) == folder else None


def _safe(name: str) -> str:
    """Percent-encoded, as Hive's folders are, so that it holds no slash and no wildcard."""
    if _PLAIN.fullmatch(name):
        parts = list(name)
    else:
        parts = ["%7E" if char == _CUT else quote(char, safe="") for char in name]
    if name.endswith(".") or name.upper() in _READ_AS_NULL:  # Windows shares drop a last dot.
        parts[-1] = f"%{ord(name[-1]):02X}"
    if sum(map(len, parts)) <= _LONGEST:
        return "".join(parts)
    digest = _CUT + hashlib.sha256(name.encode()).hexdigest()[:24]
    while sum(map(len, parts)) + len(digest) > _LONGEST:
        parts.pop()
    return "".join(parts) + digest
