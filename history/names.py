"""The names of a history's folders and files. Pure."""

import hashlib
import re
from urllib.parse import quote, unquote

DEFAULT_PREFIX = "runfold"
RUN_FILE = "run.json"

# A table is a folder of Parquet files, and goes by that folder's path within the run's.
RESULTS = "results"
WORKERS = "workers"
RECORDS = "private/records"

LOG = "private/log"  # Writers' claims, and manifests.
STAGED = "private/staged"  # Files that are not in their place yet.

# A file's name starts with its writer's, and of two writers the later has the higher name.
WRITER_CHARS = 20
OWN_FILE = re.compile(r"[0-9a-f]{20}(-\d+)?\.\w+")

_LONGEST = 200  # File systems allow 255 bytes.
_CUT = "~"
_PLAIN = re.compile(r"[A-Za-z0-9_.-]+")  # Encoding each character is much of a listing's time.
_READ_AS_NULL = ("NULL", "__HIVE_DEFAULT_PARTITION__")  # By tools that read Hive's folders.


def of_attempt(attempt: int, table: str) -> str:
    """The table of what an earlier attempt had of its own."""
    return f"attempts/{attempt}/{table}"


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
