"""One run under load: three workers, two aggregators, and their ledgers."""

import itertools
import json
import math
import multiprocessing
import os
import time
from contextlib import closing

from chaos import roles
from chaos.audit import CountedTwiceError, Ledger, Start, audit
from chaos.files import check_own_values, queried_attempts
from runfold.aggregator.service.runner import drain_run
from runfold.config.redis.client import Server
from runfold.config.redis.faults import FAULTS
from runfold.config.settings import load_settings
from runfold.core.stored.keys import RunKeys
from runfold.core.stored.records import stored_state
from runfold.core.stored.tiers import MARK_FIELD, HistoryMark
from runfold.producer.delivery.sync import sync
from runfold.reader.sources.opening import open_source
from support.histories import Mount
from support.servers import poll

_SETTINGS = {"lease_s": 1, "heartbeat_s": 0.25, "deadline_s": 1, "silence_s": 10, "timeout_s": 3}

# Real processes, without the second that each would spend on imports.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(
    [
        "runfold.producer.producer",
        "runfold.aggregator.service.daemon",
        "runfold.aggregator.tiers.saver",
        "pandas",
    ]
)


class Job:
    def __init__(self, url, run, folder, patience_s, draw, has_history):
        given = {**_SETTINGS, "url": url, "run": run, "spool_dir": folder / "spool"}
        self.mount = Mount(folder / "disk") if has_history else None
        given |= {"history": self.mount.history, "redis_iterations": 10} if has_history else {}
        self._environment = {f"RUNFOLD_{name.upper()}": str(given[name]) for name in given}
        self._folder = folder
        self._draw = draw
        self._numbers = itertools.count()
        self._began = time.monotonic()  # When this start would have flushed iteration 0.
        self._launch = None
        self.patience_s = patience_s
        self.settings = load_settings(**given)
        self.keys = RunKeys(self.settings.prefix, run)
        self.added_twice = 0
        self._settled_through = -1
        self._wiped_refusals = []
        self.starts = [Start()]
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

    @property
    def checkpoint(self):
        """The newest iteration up to which every worker has had its flushes sent or spooled."""
        newest = {each.rank: each for each in self.starts[-1].ledgers}
        return min(each.refresh().drained for each in newest.values())

    def restore(self):
        """Starts whatever is not running, as a scheduler would, and sends what was left behind."""
        while len(self.aggregators) < 2:
            trap = self._folder / "trap"
            self.aggregators.append(self._start(roles.aggregate, "aggregators.log", trap))
        for rank in sorted(set(range(roles.RANKS)) - self.workers.keys()):
            last = self.starts[-1].last(rank)
            self._start_worker(rank, last + 1, self._draw.choice([None, last]))
        self._patiently(lambda: sync(self.settings, self._drain))

    def start_again(self, kept, resumes):
        """All workers go on after iteration `kept`, and say so if the job `resumes`."""
        assert not self.workers
        parent = next(each for each in reversed(self.starts) if each.last() >= kept)
        self.starts.append(Start(parent, kept))
        self._began = time.monotonic() - kept * roles.ITERATION_S
        self._launch = self._draw.choice([None, self._launch, f"launch-{next(self._numbers)}"])
        for rank in self._draw.sample(range(roles.RANKS), roles.RANKS):
            self._start_worker(rank, kept + 1, kept if resumes else None)

    def kill_worker(self, rank):
        process, ledger = self.workers.pop(rank)
        process.kill()
        process.join()
        ledger.killed = ledger.has_ended = True
        return ledger.refresh()

    def terminate_workers(self, ranks):
        leaving = [self.workers[rank] for rank in ranks]
        for process, _ in leaving:
            process.terminate()
        for process, ledger in leaving:
            process.join(90)
            assert process.exitcode == 0, f"SIGTERM left rank {ledger.rank} at {process.exitcode}"
            del self.workers[ledger.rank]
            ledger.refresh().has_ended = True
            if ledger.closes:
                assert ledger.closed == [len(ledger.flushes), 0, 0], ledger.closed

    def forget_the_dead(self):
        """Redis has lost all, and only live workers will send theirs again."""
        self.starts = self.starts[-1:]
        self.starts[0].parent = None
        self.added_twice = 0
        for ledger in self.starts[0].ledgers:
            if ledger.has_ended:
                ledger.forfeits_through = math.inf

    def expect_a_replay(self):
        """It repeats what history has, and can add nothing to an iteration that was partial."""
        self.added_twice = math.inf
        for _, ledger in self.workers.values():
            ledger.may_be_refused = True

    def expect_a_wipe(self):
        """All that is settled is promised to outlast it, even of workers that are dead."""
        self.wait_for_a_save()
        self.expect_a_replay()
        self._wiped_refusals = self._patiently(self._refusals)
        for _, ledger in self.workers.values():
            ledger.saved_through = self._settled_through

    def wait_for_a_save(self):
        """Until history has all that is published now."""

        def mark():
            with Server(self.settings) as server:
                return HistoryMark.unpack(server.client.hget(self.keys.meta, MARK_FIELD))

        begun = self._patiently(mark).cuts
        self.until(lambda: self._patiently(mark).saved_cut > begun)

    def signal_in_a_save(self, number, steps):
        """Returns the aggregator that got the signal, so many file operations into a save."""
        (self._folder / "draft").write_text(json.dumps([number, steps]))
        (self._folder / "draft").rename(self._folder / "trap")
        [sprung] = self.until(lambda: list(self._folder.glob("sprung.*")))
        sprung.unlink()
        return next(each for each in self.aggregators if sprung.suffix == f".{each.pid}")

    def wait_until_published(self, iteration):
        with Server(self.settings) as server:
            latest = self.keys.current.latest
            self.until(lambda: int(server.client.hget(latest, ":iteration") or 0) >= iteration)

    def owner(self):
        """The aggregator that holds the run, once one does."""

        def find():
            with Server(self.settings) as server:
                owner = (server.client.hget(self.keys.lease, "owner") or b"").decode()
            return next((each for each in self.aggregators if f"-{each.pid}-" in owner), None)

        return self.until(lambda: self._patiently(find))

    def wait_until_flushed(self, iteration):
        def have_flushed():
            for process, ledger in self.workers.values():
                assert process.is_alive(), f"rank {ledger.rank} has exited"
            # One that has logged a later iteration has flushed this one, or has begun after it.
            logged = [each.refresh().flushes for _, each in self.workers.values()]
            return all(len(each) > 1 and max(each) > iteration for each in logged)

        self.until(have_flushed)

    def settle(self):
        """Waits until all that is due by now has been published as the ledgers say."""
        through = self.iteration
        self.wait_until_flushed(through)
        exits = [each.exitcode for each in self.aggregators if not each.is_alive()]
        assert not exits, f"an aggregator has exited, with {exits}"
        self._patiently(lambda: self._audit(through))
        self._settled_through = through

    def finish(self):
        """Ends the workers, and audits everything."""
        self.terminate_workers(range(roles.RANKS))
        tally = self._patiently(lambda: self._audit(math.inf))
        if self.mount:
            for process in self.aggregators:
                process.kill()
                process.join()
            self._drain(self.settings.prefix, self.keys.run)
            attempts = queried_attempts(self.settings, self.keys.run, self.starts)
            assert self._audit(math.inf, attempts) == tally
            check_own_values(self.settings, self.keys.run, self.starts, attempts)
        return tally

    def _audit(self, through, attempts=None):
        attempts = attempts or self._read_attempts()
        with Server(self.settings) as server:
            state = stored_state(*server.client.hmget(self.keys.meta, "layout", "state"))
        known = self._refusals(), state, through, self.added_twice, bool(self.mount)
        return audit(self.starts, attempts, *known)

    def _read_attempts(self):
        with closing(open_source(self.settings)) as source:
            earlier = range(source.run(self.keys.run).health().attempt)
            return [
                {result.iteration: result for result in source.run(self.keys.run, n).results()}
                for n in (*earlier, None)
            ]

    def _refusals(self):
        with Server(self.settings) as server:
            return self._wiped_refusals + [
                (int(letter[b"worker"]), int(letter[b"iteration"]), letter[b"reason"].decode())
                for _, letter in server.client.xrange(self.keys.dead)
            ]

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

    def _start_worker(self, rank, iteration, resume_from):
        file = self._folder / f"ledger-{next(self._numbers)}.jsonl"
        ledger = Ledger(file, rank, closes=self._draw.random() < 0.5)
        given = {"worker": rank, "resume_from": resume_from, "launch": self._launch}
        arguments = file, ledger.closes, given, iteration, self._began
        self.workers[rank] = self._start(roles.work, "workers.log", *arguments), ledger
        self.starts[-1].ledgers.append(ledger)

    def _start(self, role, log_name, *arguments):
        arguments = self._environment, self._folder / log_name, *arguments
        process = _PROCESSES.Process(target=role, args=arguments, daemon=True)
        process.start()
        return process
