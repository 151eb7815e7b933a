"""The aggregator: finds runs, takes its share of them, and gives each a thread."""

import hashlib
import logging
import os
import random
import socket
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from typing import Self

from runfold.aggregator.service.runner import Runner, drain_run
from runfold.aggregator.store.registry import Registry
from runfold.aggregator.store.run_store import Store
from runfold.aggregator.tiers import job
from runfold.aggregator.tiers.audit import outdated_runs
from runfold.aggregator.tiers.room import needs_keeping
from runfold.config.redis.backoff import Backoff
from runfold.config.redis.client import Server
from runfold.config.redis.faults import FAULTS, Fault, fault_of
from runfold.config.redis.safety import unsafe_settings
from runfold.config.settings import Settings
from runfold.core.stored.keys import RunKeys
from runfold.core.stored.records import Presence

_TICK_S = 0.1
_RECENT_S = 3  # A worker whose run has no aggregator asks again with every heartbeat.
_LOOK_AT_PEERS_EVERY_S = 0.5
_SCAN_EVERY_S = 10.0
_SCANS_SHARE = 0.02  # Of a core. Very many runs are scanned less often.
_KEPT_AT_ONCE = 8  # After an upgrade every run needs saving, and each save takes memory.


log = logging.getLogger("runfold.aggregator")


def owner_of(run: str, aggregators: Mapping[str, Presence], now: float) -> str | None:
    """Rendezvous hashing: all agree, and one that comes or goes moves only its own share.

    This only spreads the work. Were two to disagree, the lease would still let only one commit.
    """
    able = [name for name, presence in aggregators.items() if presence.serves(run, now)]
    if len(able) < 2:
        return able[0] if able else None
    return max(able, key=lambda name: hashlib.sha256(f"{name} {run}".encode()).digest())


class Aggregator:
    """Serves every run, or `only_run`, between `start` and `stop`.

    Args:
        launch: A promise to its workers that `also_serve` will be called for any run they name.
    """

    def __init__(
        self, settings: Settings, only_run: str | None = None, launch: str | None = None
    ) -> None:
        settings.address  # noqa: B018  It raises for a history's URL, before any thread does.
        self.id = f"{socket.gethostname()}-{os.getpid()}-{os.urandom(3).hex()}"
        self._settings = settings
        self._only_run = only_run
        self._more_runs: list[str] = []
        self._launch = launch
        self._stopping = threading.Event()
        self._scan_now = threading.Event()
        self._threads = [
            threading.Thread(target=self._supervise, name="runfold-supervisor", daemon=True),
            threading.Thread(target=self._scan, name="runfold-scanner", daemon=True),
        ]
        self._runners: dict[str, Runner] = {}
        self._found: set[str] = set()  # Runs with work, from the scanner to the supervisor.
        self._kept: set[str] = set()  # Those that the scanner has found only for their history.
        self._outdated: set[str] = set()  # Those whose history has more than Redis.
        self._peers: dict[str, Presence] = {}
        self._server_now = 0.0
        self._present_at: float | None = None
        self._lost = 0.0
        self._returned: float | None = 0.0  # None during a fault.
        self._counts: Counter[str] = Counter()
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def announce(self) -> None:
        """Enters the list of aggregators now, where `start` would do so in a moment."""
        with Server(self._settings) as server:
            self._renew_presence(Registry(server, self._settings.prefix))

    def start(self) -> None:
        for thread in reversed(self._threads):  # Once the supervisor logs, `is_running` is true.
            thread.start()

    def stop(self) -> None:
        """Lets each run finish its commit, and hands it over. Open windows stay in Redis."""
        self._stopping.set()
        self._scan_now.set()
        self._threads[0].join()

    def also_serve(self, run: str) -> None:
        """Adds a run to `only_run`."""
        self._more_runs = [*self._more_runs, run]  # A new list, since other threads read it.

    def drain(self) -> list[str]:
        """Publishes all that is waiting, deadlines aside; needs no `start`. Returns those runs.

        If a run fails, the others are still drained, and then its error is raised.
        """
        drained, errors = [], []
        with Server(self._settings) as server:
            wait([self._audit(server)], self._settings.timeout_s)
            for run in self._all_runs(server):
                try:
                    store = self._store(server, run)
                    if store.has_work() or self._needs_keeping(store):
                        self._outdated.discard(run)
                        drain_run(self._settings, run, f"{self.id}-drain", self._count)
                        drained.append(run)
                except Exception as error:
                    error.add_note(f"while draining run {run!r}")
                    errors.append(error)
        if errors:
            raise errors[0]
        return drained

    def counts(self) -> Counter[str]:
        """What it has done since it was made, and under "runs" how many it holds now."""
        holding = sum(runner.holds_lease for runner in list(self._runners.values()))
        with self._lock:
            return self._counts + Counter(runs=holding)

    def is_running(self) -> bool:
        return all(thread.is_alive() for thread in self._threads)

    def is_connected(self) -> bool:
        at = self._present_at
        return at is not None and time.monotonic() - at < self._settings.lease_s

    def _count(self, counts: Counter[str]) -> None:
        with self._lock:
            self._counts.update(counts)

    def _supervise(self) -> None:
        backoff = Backoff(longest_s=1.0)
        problem: Fault | None = None
        look_at, more_runs = 0.0, self._more_runs
        with Server(self._settings) as server:
            registry = Registry(server, self._settings.prefix)
            while not self._stopping.is_set():
                pause_s = _TICK_S
                try:
                    if problem or time.monotonic() >= look_at or more_runs is not self._more_runs:
                        every_s = min(_LOOK_AT_PEERS_EVERY_S, self._settings.lease_s / 10)
                        look_at, more_runs = time.monotonic() + every_s, self._more_runs
                        self._renew_presence(registry)
                        self._hand_over()
                    if problem or not self._counts["connections"]:
                        self._greet(server)
                    self._assign(registry.runs(since=self._server_now - _RECENT_S))
                    problem = None
                    backoff.reset()
                # redis-py lets more than its own errors out when a connection breaks.
                except Exception as error:
                    if problem != (problem := fault_of(error)):
                        log.error("%s; trying again", server.explain(error))
                    server.close()
                    self._lost, self._returned = self._server_now, None
                    self._assign(set())
                    pause_s = backoff.next_s()
                self._stopping.wait(pause_s)
            # Leases first: a peer that sees us gone then finds our runs free.
            for runner in self._runners.values():
                runner.stopping.set()
            for runner in self._runners.values():
                runner.join()
            with suppress(*FAULTS):
                registry.leave(self.id)
        log.info("aggregator %s stopped", self.id)

    def _greet(self, server: Server) -> None:
        self._count(Counter(connections=1))
        self._scan_now.set()
        self._audit(server)
        log.info("aggregator %s is connected to %s", self.id, server.address)
        for warning in unsafe_settings(server):
            log.warning("%s", warning)

    def _renew_presence(self, registry: Registry) -> None:
        lease_s = self._settings.lease_s
        before = {name for name, peer in self._peers.items() if peer.until > self._server_now}
        now = self._server_now = registry.now()
        is_due = self._present_at is None or time.monotonic() - self._present_at > lease_s / 5
        if is_due or (self.id in self._peers and self._peers[self.id].more_runs != self._more_runs):
            expired = [name for name, peer in self._peers.items() if peer.until < now - lease_s]
            url = history.url if (history := self._settings.history_address) else ""
            own = Presence(now + lease_s, self._only_run, self._more_runs, self._launch, url)
            self._returned = now if self._returned is None else self._returned
            own.lost, own.returned = self._lost, self._returned
            registry.enter(self.id, own, expired)
            self._present_at = time.monotonic()
        self._peers = registry.aggregators()
        if before != {name for name, peer in self._peers.items() if peer.until > now}:
            self._scan_now.set()

    def _all_runs(self, server: Server) -> list[str]:
        if self._only_run:
            return [self._only_run, *self._more_runs]
        return sorted(Registry(server, self._settings.prefix).runs())

    def _is_mine(self, run: str) -> bool:
        return owner_of(run, self._peers, self._server_now) == self.id

    def _hand_over(self) -> None:
        for run, runner in self._runners.items():
            if self.id in self._peers and not self._is_mine(run):
                runner.stopping.set()

    def _assign(self, wanted: set[str]) -> None:
        with self._lock:
            wanted, self._found = wanted | self._found, set()
        for run, runner in list(self._runners.items()):
            if not runner.is_alive():
                del self._runners[run]
        for run in wanted - self._runners.keys():
            if self._is_mine(run):
                runner = self._runners[run] = Runner(self._settings, run, self.id, self._count)
                runner.start()

    def _scan(self) -> None:
        """Finds work that no worker is asking about: a backlog, a deadline, a seal, a save."""
        with Server(self._settings) as server:
            began = time.thread_time()
            while not self._stopping.is_set():
                self._scan_now.wait(max(_SCAN_EVERY_S, (time.thread_time() - began) / _SCANS_SHARE))
                self._scan_now.clear()
                began = time.thread_time()
                with _forgiving(server):
                    runs = [] if self._stopping.is_set() else self._all_runs(server)
                    self._kept = {run for run in self._kept if run in self._runners}
                    for run in random.sample(runs, len(runs)):  # So none keeps another waiting.
                        with _forgiving(server):
                            self._look_at(server, run)

    def _look_at(self, server: Server, run: str) -> None:
        if self._stopping.is_set() or run in self._runners or not self._is_mine(run):
            return
        store = self._store(server, run)
        # A run that has ended keeps its snapshots for an hour, unless others need the room.
        if not (store.has_work() or (store.first_published() is not None and store.is_full())):
            if len(self._kept) >= _KEPT_AT_ONCE or not self._needs_keeping(store):
                return
            self._kept.add(run)
        self._outdated.discard(run)
        with self._lock:
            self._found.add(run)

    def _audit(self, server: Server) -> Future[None]:
        runs = self._all_runs(server) if self._settings.history_address else []
        return job.start(partial(self._find_outdated, runs))

    def _find_outdated(self, runs: list[str]) -> None:
        if runs and (found := outdated_runs(self._settings, runs)):
            self._outdated.update(found)
            self._scan_now.set()

    def _needs_keeping(self, store: Store) -> bool:
        return store.keys.run in self._outdated or needs_keeping(store, self._settings)

    def _store(self, server: Server, run: str) -> Store:
        return Store(server, RunKeys(self._settings.prefix, run), self._settings.lease_s)


@contextmanager
def _forgiving(server: Server) -> Iterator[None]:
    """For the scanner, which will come by again. The supervisor reports an outage."""
    try:
        yield
    except Exception as error:
        log.debug("scanning for work: %s", server.explain(error))
        server.close()
