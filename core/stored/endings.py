"""Who has failed, or was stopped. It is all that a run's state needs of the workers' reports.

A field of the run's hash of endings is a worker's id or `COMMAND`. Its value is a bulletin: a word
and then whose it is, which is a process or, for `runfold run`'s command, a launch id.
"""

from collections.abc import Mapping
from typing import NamedTuple

from runfold.core.stored.reports import unstamped

COMMAND = ":command"


class End(NamedTuple):
    """How a worker's process, or a command, has ended."""

    at: float  # By the server's clock.
    how: str  # "failed" or "stopped". Any other word takes back an earlier one.
    status: int  # A command's exit status.
    owner: str


def end_bytes(how: str, owner: str, status: int = 0) -> bytes:
    return f"{how} {status} {owner}".encode()


def stored_ends(stored: Mapping[bytes, bytes]) -> dict[str, End]:
    ends = {}
    for name, value in stored.items():
        try:
            at, data = unstamped(value)
            how, status, owner = data.decode().split(" ", 2)
            if how in ("failed", "stopped"):
                ends[name.decode()] = End(at, how, int(status), owner)
        except ValueError:
            continue
    return ends
