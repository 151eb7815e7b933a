"""Each fault takes the job, the servers and a seeded generator, and ends with the servers well."""

import os
import signal
import time

from chaos.roles import RANKS
from runfold.aggregator.run.schedule import REVISE_EVERY_S
from support.proxy import Proxy
from support.servers import RedisServer

_MAXMEMORY_BYTES = 24 << 20


class Single:
    """One server with an append-only file, which every process reaches through a proxy."""

    def __init__(self, folder, binary):
        options = "--appendonly", "yes", "--appendfsync", "no", "--maxmemory", _MAXMEMORY_BYTES
        self.server = RedisServer(folder, *options, binary=binary)

    def __enter__(self):
        self.server.start()
        self.proxy = Proxy(self.server.port)
        self.url = self.proxy.url
        return self

    def __exit__(self, *_):
        self.proxy.__exit__()
        self.server.kill()


def kill_aggregator(job, servers, draw):
    victim = job.owner()
    time.sleep(draw.uniform(0, 0.1))
    victim.kill()
    victim.join()
    job.aggregators.remove(victim)
    job.owner()


def pause_aggregator(job, servers, draw):
    """Until its standby has taken over."""
    paused = job.owner()
    os.kill(paused.pid, signal.SIGSTOP)
    job.until(lambda: job.owner() is not paused)
    time.sleep(draw.uniform(0, 0.3))
    os.kill(paused.pid, signal.SIGCONT)


def pause_aggregator_before_a_read(job, servers, draw):
    """The worst moment: its read reaches Redis after the takeover, and takes the heir's entry."""
    trap = servers.proxy.delay(b"XREADGROUP", b">")
    job.until(trap.sprung.is_set)
    paused = job.owner()
    os.kill(paused.pid, signal.SIGSTOP)
    job.until(lambda: job.owner() is not paused)
    time.sleep(0.3)
    trap.released.set()
    job.until(trap.answered.is_set)
    job.settle()  # Once it wakes, it gets the run back and loads it again, which would hide a loss.
    os.kill(paused.pid, signal.SIGCONT)


def kill_worker(job, servers, draw):
    time.sleep(draw.uniform(0, 0.5))
    job.kill_worker(draw.randrange(RANKS))


def swallow_replies(job, servers, draw):
    """To appends, commits and reads, all of which Redis has carried out."""
    kinds = (b":marks", b"world_size"), (b"XACK",), (b"XREADGROUP",)
    traps = [servers.proxy.swallow(*kind) for kind in kinds for _ in range(draw.randint(1, 3))]
    job.until(lambda: all(trap.sprung.is_set() for trap in traps))


def add_an_entry_twice(job, servers, draw):
    client = servers.server.client
    entries = job.until(lambda: client.xrevrange(job.keys.snapshots, count=20))
    job.added_twice += 1
    client.xadd(job.keys.snapshots, draw.choice(entries)[1])
    time.sleep(REVISE_EVERY_S)  # Only after this could it show, and the next fault may erase it.


def restart_redis(job, servers, draw):
    servers.server.kill()
    outage(job, draw)
    servers.server.start()


def restart_redis_empty(job, servers, draw):
    servers.server.kill()
    job.forget_the_dead()
    outage(job, draw, loses_writes=True)
    for file in servers.server.folder.glob("appendonlydir/*"):
        file.unlink()
    servers.server.start()


def fill_memory(job, servers, draw):
    servers.server.client.setrange("ballast", _MAXMEMORY_BYTES, "x")
    if ledger := outage(job, draw):
        ledger.may_be_refused = True
    servers.server.client.delete("ballast")


def fail_over(job, servers, draw):
    """The primary dies with about half a second of writes that its replica never saw."""
    job.expect_a_replay()  # If a save is among those writes, the run goes on from that.
    primary, replica = servers.cut_replica(job.keys.snapshots)
    time.sleep(draw.uniform(0.3, 0.7))
    with servers.failing_over(primary, replica):
        outage(job, draw, loses_writes=True)


def move_slot(job, servers, draw):
    servers.move_slot(job.keys.snapshots)


def outage(job, draw, loses_writes=False):
    """Lasts a while. Half the time a worker is killed in it, once it has spooled something."""
    began = job.iteration
    rank, kills = draw.randrange(RANKS), draw.random() < 0.5
    time.sleep(draw.uniform(0.2, 1.5))
    if not kills:
        return None
    job.until(lambda: job.workers[rank][1].refresh().drained > began)
    ledger = job.kill_worker(rank)
    if loses_writes:
        ledger.forfeits_through = began
    return ledger
