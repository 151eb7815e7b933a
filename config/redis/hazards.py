"""Settings of a server under which runfold's guarantees don't hold. Pure."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Hazard:
    """One such setting. As text, it is what may happen and the remedy."""

    text: str
    needs_no_fault: bool  # It destroys data in normal running, not only in a crash or restart.

    def __str__(self) -> str:
        return self.text


def hazards(info: Mapping[str, Any]) -> Iterator[Hazard]:
    """Those that a server's reply to INFO shows."""
    policy = info.get("maxmemory_policy", "noeviction")
    # The volatile policies evict only keys that are set to expire, and none of runfold's is.
    if policy != "noeviction" and not policy.startswith("volatile-"):
        yield Hazard(
            f"maxmemory-policy is {policy}, so Redis may evict snapshots and results; "
            "set it to noeviction",
            needs_no_fault=True,
        )
    if not info.get("aof_enabled", True) and not info.get("connected_slaves"):
        yield Hazard(
            "appendonly is off and there is no replica, so a restart of Redis loses "
            "results; set appendonly yes",
            needs_no_fault=False,
        )
