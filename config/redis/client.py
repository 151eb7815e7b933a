"""A connection to Redis, whatever its topology, that never repeats a command by itself.

A repeated XREADGROUP skips entries, so every retry is left to the caller, who knows what is safe.
"""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib.resources import files
from typing import Any

import redis
from redis import exceptions
from redis.backoff import NoBackoff
from redis.cluster import ClusterNode
from redis.retry import Retry

from runfold.config.redis.address import Address
from runfold.config.redis.faults import FAULTS, explain
from runfold.config.redis.handshake import Cluster, greet, introduce
from runfold.config.settings import Settings

_RANGE, _RANGE_SLACK = 100, 4  # So many entries are read as a range, among up to 4 times as many.


class Script:
    """A Lua file from a package's `lua` folder."""

    def __init__(self, package: str, name: str) -> None:
        self.source = files(package).joinpath("lua", f"{name}.lua").read_bytes()
        self.sha = hashlib.sha1(self.source, usedforsecurity=False).hexdigest()


class Server:
    """Connects on first use. After a fault, `close` makes the next use find the server anew."""

    def __init__(self, settings: Settings, extra_timeout_s: float = 0.0) -> None:
        self.address = settings.address
        self._timeout_s = settings.timeout_s + extra_timeout_s
        self._client: Any = None

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def client(self) -> Any:
        """A redis-py client that speaks RESP2 and returns bytes."""
        if self._client is None:
            self._client = _connect(self.address, self._timeout_s)
        return self._client

    def close(self) -> None:
        """Never raises. It leaves no socket to the garbage collector, which trainers turn off."""
        client, self._client = self._client, None
        if client is None:
            return
        for each in (client, *self._sentinels(client)):
            with suppress(*FAULTS):
                each.close()

    def hang_up(self, but_for: str | None = None) -> None:
        """Closes its sockets, but that to the holder of a key. It remembers where servers are."""
        if (client := self._client) is None:
            return
        with suppress(*FAULTS):
            if self.address.topology == "cluster":
                kept = but_for and client.get_node_from_key(but_for)
                others = [node.redis_connection for node in client.get_nodes() if node is not kept]
            else:
                others = [*self._sentinels(client), None if but_for else client]
            for each in filter(None, others):
                each.connection_pool.disconnect()

    def _sentinels(self, client: Any) -> list[Any]:
        is_watched = self.address.topology == "sentinel"
        return list(client.connection_pool.sentinel_manager.sentinels) if is_watched else []

    def explain(self, error: BaseException) -> str:
        return explain(self.address, error)

    def node(self, key: str) -> Any:
        """A client of the one primary that holds `key`, for commands that name no key."""
        client = self.client
        if self.address.topology == "cluster":
            return client.get_redis_connection(client.get_node_from_key(key))
        return client

    def primaries(self) -> list[Any]:
        client = self.client
        if self.address.topology == "cluster":
            return [client.get_redis_connection(node) for node in client.get_primaries()]
        return [client]

    def time(self, key: str) -> float:
        """The clock of the server that holds `key`."""
        seconds, microseconds = self.node(key).time()
        return float(seconds + microseconds / 1e6)

    def call(self, script: Script, keys: Sequence[str], args: Sequence[Any]) -> Any:
        try:
            return self.client.execute_command("EVALSHA", script.sha, len(keys), *keys, *args)
        except exceptions.NoScriptError:  # Scripts are neither replicated nor kept over a restart.
            return self.client.execute_command("EVAL", script.source, len(keys), *keys, *args)

    def payloads(self, stream: str, ids: Sequence[bytes]) -> list[bytes | None]:
        """The `data` of each stream entry, or None where the entry is gone."""
        found: dict[bytes, bytes | None] = {}
        ordered = sorted(ids, key=lambda each: tuple(map(int, each.split(b"-"))))
        # Many ids mostly lie close together, and a command costs more than a few other entries do.
        for start in range(0, len(ordered) - _RANGE + 1, _RANGE):
            page = ordered[start : start + _RANGE]
            entries = dict(self.client.xrange(stream, page[0], page[-1], _RANGE_SLACK * _RANGE))
            found |= {each: entries[each].get(b"data") for each in page if each in entries}
            if page[-1] not in entries:
                break
        pipe, rest = self.client.pipeline(transaction=False), [e for e in ids if e not in found]
        for entry_id in rest:
            pipe.xrange(stream, entry_id, entry_id)
        for entry_id, reply in zip(rest, pipe.execute(), strict=True):
            found[entry_id] = reply[0][1].get(b"data") if reply else None
        return [found[each] for each in ids]


def _connect(address: Address, timeout_s: float) -> Any:
    fixed: dict[str, Any] = {
        "protocol": 2,
        "retry": Retry(NoBackoff(), 0),
        "socket_timeout": timeout_s,
        "socket_connect_timeout": timeout_s,
    }
    own = {k: v for k, v in address.options.items() if not k.startswith("sentinel_")}
    name = own.pop("client_name", "")
    if address.topology == "cluster":
        nodes = [ClusterNode(host, port) for host, port in address.hosts]  # type: ignore[no-untyped-call]
        # Without full coverage, one shard that is down stalls only the runs that it holds.
        own["redis_connect_func"] = partial(introduce, name=name)
        return Cluster(startup_nodes=nodes, require_full_coverage=False, **fixed, **own)
    own["redis_connect_func"] = partial(greet, name=name)
    if address.topology == "sentinel":
        of_sentinels = {
            option.removeprefix("sentinel_"): value
            for option, value in address.options.items()
            if option.startswith(("ssl", "sentinel_"))
        }
        of_sentinels["redis_connect_func"] = greet
        sentinel = redis.Sentinel(address.hosts, sentinel_kwargs={**fixed, **of_sentinels})
        return sentinel.master_for(address.service, **fixed, **own)
    for host, port in address.hosts:
        own.update(host=host, port=port)
    return redis.Redis(**fixed, **own)
