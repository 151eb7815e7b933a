"""The processes under test."""

import json
import logging
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
from contextlib import contextmanager, suppress

from runfold import Producer
from runfold.aggregator.service.daemon import Aggregator
from runfold.config.settings import load_settings
from runfold.history.store import HistoryStore

RANKS = 3
ITERATION_S = 0.1
CHECKPOINT_EVERY = 5


def _begin(environment, log_file):
    os.environ.update(environment)
    logging.basicConfig(
        filename=log_file, level=logging.INFO, format="%(asctime)s %(process)d %(message)s"
    )


def _is_wanted_after(wait_s):
    threading.Event().wait(max(wait_s, 0))
    return multiprocessing.parent_process().is_alive()


@contextmanager
def _sigterm_put_off():
    came = []
    handler = signal.signal(signal.SIGTERM, lambda *_: came.append(True))
    yield
    signal.signal(signal.SIGTERM, handler)
    if came:
        handler()


def work(environment, log_file, ledger_file, closes, arguments, iteration, began):
    """Flushes on a schedule that all ranks share, writing what it logs to its ledger first.

    It waits between logging and flushing, so SIGTERM mostly finds values that are not flushed.
    Its handler exits, after a `close` of its own if it `closes`.
    """
    _begin(environment, log_file)
    rank, ledger = arguments["worker"], os.open(ledger_file, os.O_WRONLY | os.O_CREAT)
    draw = random.Random(f"{environment['RUNFOLD_RUN']} {ledger_file.name}")
    metrics = Producer(world_size=RANKS, **arguments)

    def note(**line):
        os.write(ledger, f"{json.dumps(line)}\n".encode())

    def on_sigterm(*_):
        if closes:
            note(closed=metrics.close(timeout=60))
        sys.exit()

    signal.signal(signal.SIGTERM, on_sigterm)
    while True:
        values = [draw.randint(1, 10**6) for _ in range(draw.randint(1, 20))]
        with _sigterm_put_off():  # Or the ledger could not say which of these calls were made.
            note(iteration=iteration, values=values)
            # One decimal digit for each rank: a result tells how often it counts each snapshot.
            metrics.log_value("who", 10**rank, reduce="sum")
            for reduce in ("sum", "mean", "lifetime_sum", "percentiles"):
                metrics.log_values(reduce, values, reduce=reduce)
        if not _is_wanted_after(began + iteration * ITERATION_S - time.monotonic()):
            return
        metrics.flush(iteration)
        if iteration % CHECKPOINT_EVERY == 0 and metrics.drain(30):
            note(drained=iteration)
        iteration += 1


def _spring_traps(trap):
    """The file `trap` names a signal, and after how many more file operations it is to come."""
    armed, taken = [], trap.with_name(f"armed.{os.getpid()}")

    def trapped(operation):
        def operate(*arguments):
            operation(*arguments)
            with suppress(FileNotFoundError):
                number, steps = json.loads(trap.rename(taken).read_text())
                armed[:] = [number] + [None] * steps
            if armed and (number := armed.pop()):
                taken.rename(trap.with_name(f"sprung.{os.getpid()}"))
                os.kill(os.getpid(), number)

        return operate

    for name in ("write", "move", "delete"):
        setattr(HistoryStore, name, trapped(getattr(HistoryStore, name)))


def aggregate(environment, log_file, trap):
    _begin(environment, log_file)
    _spring_traps(trap)
    with Aggregator(load_settings()):
        while _is_wanted_after(0.1):
            pass
