"""Real servers under Sentinel and as a Cluster, and the ways in which they fail over."""

import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import redis
from redis.crc import key_slot

from support.ports import free_port
from support.servers import RedisServer, poll

PATIENCE_S = 90.0

_QUICK_REPLICATION = "--repl-diskless-sync-delay", 0
_SLOTS = 16384


def eventually(condition):
    """Polls through the errors of servers that are starting or changing roles."""

    def attempt():
        try:
            return condition()
        except redis.RedisError:
            return None

    return poll(attempt, PATIENCE_S, every_s=0.05)


def _is_primary(server):
    return server.process and server.client.info("replication")["role"] == "master"


class _Replicated:
    """Primaries with one replica each. `start` and `primary_of` are the subclass's."""

    def __init__(self, folder, binary=None):
        self._folder = Path(folder)
        self._binary = binary
        self._running = ExitStack()
        self.nodes = []

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self._running.close()
            raise
        return self

    def __exit__(self, *_):
        self._running.close()

    def _add_node(self, *options):
        folder = self._folder / f"node-{len(self.nodes)}"
        node = RedisServer(folder, *_QUICK_REPLICATION, *options, binary=self._binary)
        self.nodes.append(self._running.enter_context(node))
        return node

    def replica_of(self, primary):
        """Once it has all that the primary has now."""

        def caught_up():
            offset = primary.client.info("replication")["master_repl_offset"]
            time.sleep(0.02)
            for node in self.nodes:
                info = node.client.info("replication") if node.process else {}
                is_linked = info.get("master_link_status") == "up"
                if is_linked and info["master_port"] == primary.port:
                    # The link is up a little before the primary starts to stream to it.
                    primary.client.publish("replication-probe", "")
                    return info["slave_repl_offset"] >= max(offset, 1) and node
            return None

        return eventually(caught_up)

    def cut_replica(self, key):
        """From now on, what the primary of `key` acknowledges would be lost in a failover."""
        primary = self.primary_of(key)
        replica = self.replica_of(primary)
        replica.client.config_set("masterauth", "wrong")
        primary.client.client_kill_filter(_type="slave")
        return primary, replica

    @contextmanager
    def failing_over(self, primary, replica):
        """Kills the primary. On leaving, the replica has its place, and it is the replica."""
        primary.kill()
        yield
        eventually(lambda: _is_primary(replica))
        replica.client.config_set("masterauth", "")
        self._rejoin(primary, replica)


class SentinelServer(RedisServer):
    def __init__(self, folder, lines, *options, binary=None):
        super().__init__(folder, *options, binary=binary)
        self.folder.mkdir(parents=True)
        (self.folder / "sentinel.conf").write_text("\n".join([*lines, ""]))

    def command(self):
        mode = str(self.folder / "sentinel.conf"), "--sentinel"
        return [self.binary, *mode, "--bind", "127.0.0.1", "--port", str(self.port), *self.options]


class Sentinel(_Replicated):
    """A primary, a replica and three sentinels."""

    def __init__(self, folder, binary=None):
        super().__init__(folder, binary)
        self.sentinels = []

    def start(self):
        primary = self._add_node()
        self._add_node("--replicaof", "127.0.0.1", primary.port)
        self.replica_of(primary)
        lines = [
            f"sentinel monitor metrics 127.0.0.1 {primary.port} 2",
            "sentinel down-after-milliseconds metrics 1500",
            "sentinel failover-timeout metrics 4000",
        ]
        for number in range(3):
            sentinel = SentinelServer(
                self._folder / f"sentinel-{number}", lines, binary=self._binary
            )
            self.sentinels.append(self._running.enter_context(sentinel))
        eventually(lambda: all(view["num-other-sentinels"] == 2 for view in self._views()))
        hosts = ",".join(f"127.0.0.1:{sentinel.port}" for sentinel in self.sentinels)
        self.url = f"redis+sentinel://{hosts}/metrics"

    def primary_of(self, key):
        def agreed():
            ports = {view["port"] for view in self._views()}
            return next((n for n in self.nodes if {n.port} == ports and _is_primary(n)), None)

        return eventually(agreed)

    def _views(self):
        return [sentinel.client.sentinel_masters()["metrics"] for sentinel in self.sentinels]

    def _rejoin(self, old, new):
        self.primary_of("")
        old.options = [*map(str, _QUICK_REPLICATION), "--replicaof", "127.0.0.1", str(new.port)]
        old.start()


class Cluster(_Replicated):
    """Three shards, each a primary and a replica."""

    def start(self):
        buses = [free_port() for _ in range(6)]
        for bus in buses:
            options = "--cluster-port", bus, "--cluster-node-timeout", 2000
            self._add_node("--cluster-enabled", "yes", *options)
        primaries, replicas = self.nodes[:3], self.nodes[3:]
        for shard, node in enumerate(primaries):
            _cluster(node, "SET-CONFIG-EPOCH", shard + 1)
            _cluster(node, "ADDSLOTSRANGE", shard * _SLOTS // 3, (shard + 1) * _SLOTS // 3 - 1)
        for number, node in enumerate(self.nodes):
            for other, bus in zip(self.nodes[:number], buses, strict=False):
                _cluster(node, "MEET", "127.0.0.1", other.port, bus)
        for primary, replica in zip(primaries, replicas, strict=True):
            name = _cluster(primary, "MYID")
            eventually(lambda: _cluster(replica, "REPLICATE", name))  # noqa: B023
        self.primary_of("")
        hosts = ",".join(f"127.0.0.1:{node.port}" for node in self.nodes)
        self.url = f"redis+cluster://{hosts}"

    def primary_of(self, key):
        """Once every node is well and they all agree."""
        slot = key_slot(key.encode())

        def owner_according_to(node):
            if b"cluster_state:ok" in _cluster(node, "INFO"):
                ranges = _cluster(node, "SLOTS")
                return next(owner[1] for low, high, owner, *_ in ranges if low <= slot <= high)
            return None

        def agreed():
            ports = {owner_according_to(node) for node in self.nodes if node.process}
            return next((n for n in self.nodes if {n.port} == ports and _is_primary(n)), None)

        return eventually(agreed)

    def move_slot(self, key, pause_s=0.02):
        """Moves the slot of `key` to another shard, a few keys at a time."""
        slot, source = key_slot(key.encode()), self.primary_of(key)
        others = [node for node in self.nodes if node is not source and _is_primary(node)]
        target = others[0]
        _cluster(target, "SETSLOT", slot, "IMPORTING", _cluster(source, "MYID"))
        _cluster(source, "SETSLOT", slot, "MIGRATING", name := _cluster(target, "MYID"))
        while keys := _cluster(source, "GETKEYSINSLOT", slot, 40):
            source.client.migrate("127.0.0.1", target.port, keys, 0, 10_000)
            time.sleep(pause_s)
        for node in (target, source, *others[1:]):
            _cluster(node, "SETSLOT", slot, "NODE", name)
        assert self.primary_of(key) is target

    def _rejoin(self, old, new):
        old.start()
        self.replica_of(new)


def _cluster(node, *words):
    return node.client.execute_command("CLUSTER", *words)
