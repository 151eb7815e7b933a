"""One run under load: three workers, two aggregators, and their ledgers."""

import multiprocessing
import os
import time
from contextlib import closing

from chaos import roles
from chaos.audit import CountedTwiceError, Ledger, audit
from runfold.aggregator.service.runner import drain_run
from runfold.config.redis.client import Server
from runfold.config.redis.faults import FAULTS
from runfold.config.settings import load_settings
from runfold.core.stored.keys import RunKeys
from runfold.core.stored.records import stored_state
from runfold.producer.delivery.sync import sync
from runfold.reader.sources.opening import open_source
from support.servers import poll

_SETTINGS = {"lease_s": 1, "heartbeat_s": 0.25, "deadline_s": 1, "silence_s": 10, "timeout_s": 3}

# Real processes, without the second that each would spend on imports.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(
    ["runfold.producer.producer", "runfold.aggregator.service.daemon"]
)


class Job:
    def __init__(self, url, run, folder, patience_s):
        given = {**_SETTINGS, "url": url, "run": run, "spool_dir": folder / "spool"}
        self._environment = {f"RUNFOLD_{name.upper()}": str(given[name]) for name in given}
        self._folder = folder
        self._began = time.monotonic()
        self.patience_s = patience_s
        self.settings = load_settings(**given)
        self.keys = RunKeys(self.settings.prefix, run)
        self.added_twice = 0
        self.ledgers = []
        self.workers = {}  # Rank → its process and ledger.
        self.aggregators = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in (*self.aggregators, *(process for process, _ in self.workers.values())):
            process.kill()
            process.join()

    @property
    def iteration(self):
        """The one that the workers are due to flush next."""
        return int((time.monotonic() - self._began) / roles.ITERATION_S) + 1

    def until(self, condition):
        return poll(condition, self.patience_s, every_s=0.05)

    def restore(self):
        """Starts whatever is not running, as a scheduler would, and sends what was left behind."""
        while len(self.aggregators) < 2:
            self.aggregators.append(self._start(roles.aggregate, "aggregators.log"))
        for rank in set(range(roles.RANKS)) - self.workers.keys():
            done = [n for each in self.ledgers if each.rank == rank for n in each.refresh().flushes]
            ledger = Ledger(self._folder / f"ledger-{len(self.ledgers)}.jsonl", rank)
            arguments = ledger.file, rank, max(done, default=-1) + 1, self._began
            self.workers[rank] = self._start(roles.work, "workers.log", *arguments), ledger
            self.ledgers.append(ledger)
        self._patiently(lambda: sync(self.settings, self._drain))

    def kill_worker(self, rank):
        process, ledger = self.workers.pop(rank)
        process.kill()
        process.join()
        ledger.killed = True
        return ledger.refresh()

    def owner(self):
        """The aggregator that holds the run, once one does."""

        def find():
            with Server(self.settings) as server:
                owner = (server.client.hget(self.keys.lease, "owner") or b"").decode()
            return next((each for each in self.aggregators if f"-{each.pid}-" in owner), None)

        return self.until(lambda: self._patiently(find))

    def settle(self):
        """Waits until all that is due by now has been published as the ledgers say."""
        through = self.iteration

        def have_flushed():
            for process, ledger in self.workers.values():
                assert process.is_alive(), f"rank {ledger.rank} has exited"
            return all(max(each.refresh().flushes, default=-1) >= through for _, each in workers)

        workers = self.workers.values()
        self.until(have_flushed)
        assert all(each.is_alive() for each in self.aggregators), "an aggregator has exited"
        self._patiently(lambda: self._audit(through))

    def finish(self):
        """Closes the workers, and audits everything."""
        for process, _ in self.workers.values():
            process.terminate()
        for process, ledger in self.workers.values():
            process.join(90)
            assert ledger.refresh().closed == [len(ledger.flushes), 0, 0], ledger.closed
        last = max(n for ledger in self.ledgers for n in ledger.flushes)
        return self._patiently(lambda: self._audit(last))

    def _audit(self, through):
        with closing(open_source(self.settings)) as source, Server(self.settings) as server:
            results = {result.iteration: result for result in source.run(self.keys.run).results()}
            refusals = {
                (int(letter[b"worker"]), int(letter[b"iteration"])): letter[b"reason"].decode()
                for _, letter in server.client.xrange(self.keys.dead)
            }
            state = stored_state(*server.client.hmget(self.keys.meta, "layout", "state"))
        return audit(self.ledgers, results, refusals, state, through, self.added_twice)

    def _patiently(self, action):
        give_up_at = time.monotonic() + self.patience_s
        while True:
            try:
                return action()
            except (AssertionError, *FAULTS) as error:
                if isinstance(error, CountedTwiceError) or time.monotonic() > give_up_at:
                    raise
            time.sleep(0.25)

    def _drain(self, prefix, run):
        drain_run(self.settings, run, f"sync-{os.getpid()}", lambda counts: None)

    def _start(self, role, log_name, *arguments):
        arguments = self._environment, self._folder / log_name, *arguments
        process = _PROCESSES.Process(target=role, args=arguments, daemon=True)
        process.start()
        return process
