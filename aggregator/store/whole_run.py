"""Deleting and copying all the keys of a run."""

import os
import re
from collections.abc import Iterator

from runfold.aggregator.store.run_store import Store
from runfold.config.redis.client import Server
from runfold.core.stored.keys import RunKeys, runs_key

_PAGE = 1_000
_LEASE_S = 60.0  # It is taken again for each page.


def fence(server: Server, keys: RunKeys) -> Store:
    """Takes the lease, which stops the run's aggregator."""
    store = Store(server, keys, _LEASE_S)
    store.claim(f"command-{os.getpid()}", steal=True)
    return store


def delete_keys(server: Server, keys: RunKeys) -> int:
    """Returns how many there were."""
    fence(server, keys)
    # Without the stream, no aggregator can take the lease back.
    removed: int = server.client.unlink(keys.snapshots)
    server.client.unlink(keys.lease)
    removed += sum(server.client.unlink(*page) for page in _pages(server, keys))
    # Last, so that a removal that was cut short can be asked for again.
    server.client.zrem(runs_key(keys.prefix), keys.run)
    return removed


def copy_keys(server: Server, old: RunKeys, new: RunKeys) -> None:
    """Through this process, as two runs may be on different shards. The copy is not listed yet."""
    client, start = server.client, len(old.base.encode())
    for page in _pages(server, old):
        fence(server, old)
        copied = [key for key in page if key != old.lease.encode()]
        dumps, copies = client.pipeline(transaction=False), client.pipeline(transaction=False)
        for key in copied:
            dumps.dump(key)
        for key, data in zip(copied, dumps.execute(), strict=True):
            if data is not None:
                copies.restore(new.base.encode() + key[start:], 0, data, replace=True)
        copies.execute()


def _pages(server: Server, keys: RunKeys) -> Iterator[list[bytes]]:
    # The hash tag puts all of them on one node.
    node, cursor = server.node(keys.snapshots), None
    pattern = re.sub(r"([\\*?\[\]])", r"\\\1", keys.base) + ":*"
    while cursor != 0:
        cursor, found = node.scan(cursor or 0, match=pattern, count=_PAGE)
        if found:
            yield found
