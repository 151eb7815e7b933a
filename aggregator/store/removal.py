"""Deleting a run."""

import os
import re

from runfold.aggregator.store.run_store import Store
from runfold.config.redis.client import Server
from runfold.config.settings import Settings
from runfold.core.stored.keys import RunKeys, runs_key

_PAGE = 1_000


def remove_run(settings: Settings, run: str) -> int:
    """Deletes every key of a run, archives included, and returns how many there were."""
    with Server(settings) as server:
        return _remove(server, settings, run)


def _remove(server: Server, settings: Settings, run: str) -> int:
    keys = RunKeys(settings.prefix, run)
    # Taking the lease fences the run's aggregator, and without the stream none can take it back.
    Store(server, keys, settings.lease_s).claim(f"rm-{os.getpid()}", steal=True)
    removed: int = server.client.unlink(keys.snapshots)
    server.client.unlink(keys.lease)
    # The hash tag puts all of them on one node.
    node, cursor = server.node(keys.snapshots), None
    pattern = re.sub(r"([\\*?\[\]])", r"\\\1", keys.base) + ":*"
    while cursor != 0:
        cursor, found = node.scan(cursor or 0, match=pattern, count=_PAGE)
        removed += server.client.unlink(*found) if found else 0
    # Last, so that a removal that was cut short can be asked for again.
    server.client.zrem(runs_key(settings.prefix), run)
    return removed
