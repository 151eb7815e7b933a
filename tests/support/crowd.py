"""Thousands of workers in one thread, each with a connection of its own, and their ledger.

They talk to Redis through the sender's own `Link` and `Seat`, so they run the real scripts. Only
the threads, the spool and the client library are left out. Memory is one socket for each worker,
and one row of the ledger for each iteration. Any fault ends the run.
"""

import math
import re
import resource
import socket
import struct
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import islice

import hiredis
import msgpack
import numpy as np

from runfold.config.settings import load_settings
from runfold.core.reducers import REDUCERS
from runfold.core.stored.keys import RunKeys
from runfold.core.stored.reports import REPORT_EVERY_S
from runfold.core.stored.system import READ_EVERY_S, GpuReading, Reading, pack_series, series_length
from runfold.core.wire.snapshot import FORMAT_VERSION, Body
from runfold.core.wire.table import pack_table
from runfold.producer.delivery.link import Link, Reply
from runfold.producer.delivery.seat import Seat
from runfold.producer.delivery.spool import Parcel
from support import situations

_REDUCERS = ("lifetime_sum", "max", "mean", "min", "sum")
_WORKERS_OF_A_HOST = 8
_YOUNG_S = 5.0  # A worker reports with every heartbeat at first.
_GRACE_S = 60.0  # How far behind its schedule a generator may fall, past half of its time so far.
_TIMEOUT = struct.pack("ll", int(_GRACE_S), 0)  # Python's own costs a system call for each read.
_FIGURES = re.compile(rb"(\w+):(\d+)\r")
_PLACEHOLDERS = {1: (0, b""), 5: Reply(0, 0, 0, False, b"")}  # By the number of a script's keys.


@dataclass(frozen=True)
class Crowd:
    """A job whose ranks flush once a tick, and whose last is `lag` ticks behind until the end."""

    url: str
    run: str
    workers: int
    iterations: int
    keys: int = 100  # A multiple of five.
    tick_s: float = 1.0
    lag: int = 0
    at_once: int = 100  # Of a generator's workers, how many wait for Redis together.

    @property
    def names(self):
        """By reducer."""
        each = self.keys // len(_REDUCERS)
        return {name: [f"train/{name}_{n}" for n in range(each)] for name in _REDUCERS}


class Ledger:
    """What Redis has acknowledged, by iteration and key."""

    def __init__(self, crowd):
        self.crowd = crowd
        self.counts = np.zeros(crowd.iterations, int)
        self.sums = np.zeros((crowd.iterations, crowd.keys))
        self.least, self.most = self.sums + math.inf, self.sums - math.inf
        self.connections = 0
        self.behind_s = 0.0  # The latest that a tick began.

    def note(self, iteration, values):
        self.counts[iteration] += len(values)
        self.sums[iteration] += values.sum(0)
        self.least[iteration] = np.minimum(self.least[iteration], values.min(0))
        self.most[iteration] = np.maximum(self.most[iteration], values.max(0))

    def absorb(self, other):
        self.counts += other.counts
        self.sums += other.sums
        self.least = np.minimum(self.least, other.least)
        self.most = np.maximum(self.most, other.most)
        self.connections += other.connections
        self.behind_s = max(self.behind_s, other.behind_s)

    def mistakes(self, results):
        """Of one result for each iteration. Sums of these values are exact in any order."""
        means = self.sums / self.counts[:, None]
        right = self.sums.cumsum(0), self.most, means, self.least, self.sums
        by_reducer = dict(zip(_REDUCERS, right, strict=True))
        keys = [(key, name) for name, own in self.crowd.names.items() for key in own]
        found = []
        for n, result in zip(range(self.crowd.iterations), results, strict=True):
            pairs = [("workers", result.workers, self.crowd.workers)]
            pairs += [(k, result[k], by_reducer[name][n, at]) for at, (k, name) in enumerate(keys)]
            found += [(n, *each) for each in pairs if each[1] != each[2]]
        return found


class _Wire:
    """As much of a `Server` as `Link` and `Seat` use, for a tenth of redis-py's time.

    A script's call is only queued, so that many workers can be on their way at once.
    """

    def __init__(self, address, ledger, scripts):
        self._address, self._ledger = address, ledger
        self._scripts = scripts  # Those that the server has answered.
        self._socket = None
        self._queued, self._unread = [], 0
        self._called = set()
        self.client = self

    def node(self, key):
        return self

    def hang_up(self, but_for=None):
        if self._socket and not but_for:
            self._socket.close()
            self._socket = None

    close = hang_up

    def call(self, script, keys, args):
        head = ("EVALSHA", script.sha) if script in self._scripts else ("EVAL", script.source)
        self._queued.append(hiredis.pack_command((*head, len(keys), *keys, *args)))
        self._called.add(script)
        return _PLACEHOLDERS.get(len(keys))

    def info(self, section):
        self._queued.append(hiredis.pack_command(("INFO", section)))
        self.send()
        return {name.decode(): int(n) for name, n in _FIGURES.findall(self.receive()[-1])}

    def send(self):
        if self._socket is None:
            self._socket = socket.socket()
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _TIMEOUT)
            self._socket.connect(self._address)
            self._ledger.connections += 1
            self._queued.insert(0, b"PING\r\n")
        self._socket.sendall(b"".join(self._queued))
        self._queued, self._unread = [], len(self._queued)

    def receive(self):
        reader, replies = hiredis.Reader(), []
        while len(replies) < self._unread:
            if (reply := reader.gets()) is False:
                data = self._socket.recv(4_096)
                assert data, "Redis has hung up"
                reader.feed(data)
            elif isinstance(reply, Exception):
                raise reply
            else:
                replies.append(reply)
        self._scripts |= self._called
        return replies


class _Worker:
    """What a Producer's sender does. Each errand yields while Redis has yet to answer."""

    def __init__(self, rank, crowd, settings, wire, bulletins):
        self._host = f"node{rank // _WORKERS_OF_A_HOST}"
        process = f"{rank // _WORKERS_OF_A_HOST:08x}-{10_000 + rank}-{rank:012x}000000"
        self._header = {"worker": str(rank), "process": process, "started": time.time()}
        self._header |= {"world_size": crowd.workers, "launch": "4815162/0/0"}
        keys = RunKeys(settings.prefix, crowd.run)
        self._link = Link(settings, keys, process, wire)
        self._seat = Seat(wire, keys.snapshots, settings.heartbeat_s)
        self._wire = wire
        report, self._series = bulletins
        report.process, report.host = process, self._host
        self._report = report.pack()
        self._seq = 0
        self._began = self._report_due = time.monotonic()
        self._duty_due = self._began + 1

    def join(self):
        self._link.announce()
        header = self._next_header(kind="join")
        return self.exchange([Body().encode(header, statement={"host": self._host})])

    def flush(self, iteration, table, columns):
        parts = {"header": self._next_header(iteration=iteration), "table": table}
        return self.exchange([msgpack.packb({"v": FORMAT_VERSION, **parts, "columns": columns})])

    def close(self):
        yield from self.exchange([Body().encode(self._next_header(kind="close"))], "closed")
        self._link.announce()
        self._link.append(self._seq, [], "closed")
        yield from self._round_trip()
        self._link.wait_for_replica(1.0)
        self._wire.close()

    def exchange(self, snapshots, origin="live"):
        """With no snapshot, it is a heartbeat."""
        link, now = self._link, time.monotonic()
        if now >= self._report_due:
            self._report_due = now + (0.9 if now < self._began + _YOUNG_S else REPORT_EVERY_S)
            link.post("reports", self._header["worker"], self._report)
        parcels = [Parcel(self._seq, time.time(), True, data) for data in snapshots]
        link.append(self._seq - len(parcels), parcels, origin)
        reply = Reply(*(yield from self._round_trip()))
        assert reply.mark == self._seq, "Redis has lost snapshots"
        if not reply.served:
            link.announce()
            yield from self._round_trip()
        if now >= self._duty_due and origin == "live":
            link.claim_host(self._host, READ_EVERY_S + 6, False)
            taken_ms, _ = yield from self._round_trip()
            self._duty_due = now + (taken_ms / 1000 or READ_EVERY_S)
            if not taken_ms:  # It goes with the next heartbeat.
                link.post("hosts", self._host, self._series)
        self._seat.look_if_due()
        self._seat.make_room()

    def _round_trip(self):
        self._wire.send()
        yield
        return self._wire.receive()[-1]

    def _next_header(self, **fields):
        self._seq += 1
        return {**self._header, "seq": self._seq, "time": time.time(), **fields}


def _run(errands, at_once):
    errands = iter(errands)
    while going := list(islice(errands, at_once)):
        while going:
            going = [each for each in going if next(each, True) is None]


def _bulletins(crowd):
    """A report and a host's readings, each as large as a real job's."""
    gpus = [GpuReading(n, 97, 70 * 2**30, 80 * 2**30, 61, 650, [], 0) for n in range(8)]
    readings = [Reading(time.time(), 40, *[2**37] * 8, gpus)] * series_length(crowd.workers)
    return situations.full_report("", "", situations.BACKWARD), pack_series(readings)


def _columns(values):
    """Each worker's states as a snapshot has them, given its one value of each key."""
    blocks = []
    for name, own in zip(_REDUCERS, np.hsplit(values, len(_REDUCERS)), strict=True):
        blocks += [np.ones_like(own), own, np.zeros_like(own)][: len(REDUCERS[name].columns)]
    return np.hstack(blocks).astype("<f8")


def generate(crowd, ranks, begins_at):
    """Plays these ranks from a time in Unix seconds, and returns their ledger."""
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    settings, ledger = load_settings(url=crowd.url), Ledger(crowd)
    address, scripts, bulletins = settings.address.hosts[0], set(), _bulletins(crowd)
    table, random = pack_table(crowd.names, {}), np.random.default_rng(ranks[0])

    def flush(workers, iteration):
        if workers:
            values = random.integers(-(2**20), 2**20, (len(workers), crowd.keys)) / 1024
            rows = zip(workers, _columns(values), strict=True)
            _run((each.flush(iteration, table, row.tobytes()) for each, row in rows), crowd.at_once)
            ledger.note(iteration, values)

    def wait_for(tick):
        early_s = begins_at + tick * crowd.tick_s - time.time()
        assert -early_s < _GRACE_S + tick * crowd.tick_s / 2, (
            "the machine can't keep up with this crowd"
        )
        ledger.behind_s = max(ledger.behind_s, -early_s)
        time.sleep(max(early_s, 0.0))

    with ExitStack() as sockets:
        wait_for(0)
        everyone = []
        for rank in ranks:
            wire = sockets.enter_context(closing(_Wire(address, ledger, scripts)))
            everyone.append(_Worker(rank, crowd, settings, wire, bulletins))
        _run((each.join() for each in everyone), crowd.at_once)
        prompt = len(ranks) - (crowd.lag > 0 and ranks[-1] == crowd.workers - 1)
        for iteration in range(crowd.iterations):
            wait_for(iteration + 1)
            flush(everyone[:prompt], iteration)
            if iteration >= crowd.lag:
                flush(everyone[prompt:], iteration - crowd.lag)
            else:
                _run((each.exchange([]) for each in everyone[prompt:]), 1)
        for iteration in range(max(crowd.iterations - crowd.lag, 0), crowd.iterations):
            flush(everyone[prompt:], iteration)
        _run((each.close() for each in everyone), crowd.at_once)
    return ledger
