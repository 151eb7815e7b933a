"""The processes under test."""

import json
import logging
import multiprocessing
import os
import random
import signal
import threading
import time

from runfold import Producer
from runfold.aggregator.service.daemon import Aggregator
from runfold.config.settings import load_settings

RANKS = 3
ITERATION_S = 0.1

_DRAIN_EVERY = 5


def _begin(environment, log_file):
    """Returns a function that waits, and says whether it is time to stop."""
    os.environ.update(environment)
    logging.basicConfig(
        filename=log_file, level=logging.INFO, format="%(asctime)s %(process)d %(message)s"
    )
    asked = []
    signal.signal(signal.SIGTERM, lambda *_: asked.append(True))

    def should_stop(after_s):
        threading.Event().wait(max(after_s, 0))
        return asked or not multiprocessing.parent_process().is_alive()

    return should_stop


def work(environment, log_file, ledger_file, rank, iteration, began):
    """Flushes on a schedule that all ranks share, writing each flush to its ledger first."""
    should_stop = _begin(environment, log_file)
    draw = random.Random(f"{environment['RUNFOLD_RUN']} {rank} {iteration}")
    with open(ledger_file, "a", buffering=1) as ledger:
        metrics = Producer(worker=rank, world_size=RANKS)
        while not should_stop(began + iteration * ITERATION_S - time.monotonic()):
            values = [draw.randint(1, 10**6) for _ in range(draw.randint(1, 20))]
            ledger.write(json.dumps({"iteration": iteration, "values": values}) + "\n")
            # One decimal digit for each rank: a result tells how often it counts each snapshot.
            metrics.log_value("who", 10**rank, reduce="sum")
            for reduce in ("sum", "mean", "lifetime_sum", "percentiles"):
                metrics.log_values(reduce, values, reduce=reduce)
            metrics.flush(iteration)
            if iteration % _DRAIN_EVERY == 0 and metrics.drain(30):
                ledger.write(json.dumps({"drained": iteration}) + "\n")
            iteration += 1
        ledger.write(json.dumps({"closed": metrics.close(timeout=60)}) + "\n")


def aggregate(environment, log_file):
    should_stop = _begin(environment, log_file)
    with Aggregator(load_settings()):
        while not should_stop(0.1):
            pass
