"""A signal handler may exit, flush or close between any two bytecodes, and nothing is lost."""

import gc
import itertools
import os
import random
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import runfold.producer
from runfold.producer.recording import recorder
from support.delivery import python
from support.offline import Offline, fields_of

OURS = str(Path(runfold.producer.__file__).parent)


@contextmanager
def interrupted_at(position, handler):
    """Calls `handler` before that bytecode of the Producer's code. Yields whether it got there."""
    counter, reached = itertools.count(), []

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(OURS):
            return None
        frame.f_trace_opcodes = True
        if event == "opcode" and next(counter) == position:
            reached.append(True)
            handler()
        return trace

    sys._getframe().f_trace_opcodes = True  # Or Python 3.12 reports no bytecodes at all.
    gc.disable()  # Python ignores an exit from a finaliser.
    sys.settrace(trace)
    try:
        with suppress(SystemExit):
            yield reached
    finally:
        sys.settrace(None)
        gc.enable()


def calls_of(producer):
    """Each adds a power of two of its own to "x", or none, so a total shows which ones counted."""
    handle = producer.metric("x", reduce="sum")
    return [
        (1, lambda: producer.log_value("x", 1.0)),
        (2, lambda: handle(2.0)),
        (4, lambda: producer.log_value("x", 4.0)),  # It fills the track.
        (8, lambda: producer.log_values("x", [8])),
        (16, lambda: producer.log_dict({"x": 16})),
        (0, lambda: producer.flush(0)),
        (32, lambda: producer.log_dict({"x": 32.0})),  # As a row, since it is like the last.
        (64, lambda: handle(64)),
    ]


def exit_now(_):
    sys.exit()


def close_now(producer):
    assert producer.close(30).dropped == 0


def log_and_flush(producer):
    producer.log_value("x", 1024.0)
    producer.flush(0)


def save_and_exit(producer):
    producer.peek("x", 0)
    sys.exit()


def run_interrupted(producer, calls, position, handler):
    """What the calls that ended before the handler ran had logged, and the one that it met."""

    def run():
        logged = met = 0
        with interrupted_at(position, lambda: handler(producer)) as reached:
            for met, call in calls:
                call()
                if reached:
                    break
                logged += met
        yield (logged, met) if reached else None

    # An exit from the midst of an `except` leaves `sys.exception()` set. A generator has its own.
    return next(run())


@pytest.fixture(autouse=True)
def small_tracks(monkeypatch):
    for module in (recorder, sys.modules["runfold.producer.producer"]):
        monkeypatch.setattr(module, "FOLD_AT", 3)


@pytest.mark.parametrize("handler", [exit_now, log_and_flush])
def test_each_value_counts_once_wherever_a_handler_exits_or_flushes(handler):
    for position in itertools.count():
        producer = Offline()
        if not (outcome := run_interrupted(producer, calls_of(producer), position, handler)):
            break
        logged, met = outcome
        producer.flush(0)
        total = fields_of(producer.packed()).get("x", 0)
        if handler is exit_now:
            assert total in (logged, logged + met), position
        else:
            assert total == logged + met + 1024, position
    assert position > 500


@pytest.mark.parametrize("handler", [exit_now, close_now, save_and_exit])
def test_all_reaches_redis_wherever_a_handler_exits_or_closes(rig, monkeypatch, handler):
    """With real threads, and through the calls that wait for them. BYTECODE_STEP=1 tries all."""
    monkeypatch.setattr("runfold.producer.delivery.sender._VERDICT_WAIT_S", 0)
    for position in itertools.count(step=int(os.environ.get("BYTECODE_STEP", 7))):
        producer = runfold.Producer(rig.run, worker=0, world_size=1)
        producer.log_value("x", 64.0, reduce="sum")
        calls = [
            (0, lambda producer=producer: producer.flush(0)),
            (1, lambda producer=producer: producer.log_value("x", 1.0)),
            (0, lambda producer=producer: producer.close(30)),
        ]
        outcome = run_interrupted(producer, calls, position, handler)
        closer = threading.Thread(
            target=close_now, args=(producer,)
        )  # A leaked lock would stop it.
        closer.start()
        closer.join(20)
        assert not closer.is_alive(), position
        sent = [fields[b"data"] for _, fields in rig.client.xrange(rig.keys.snapshots)]
        rig.client.delete(rig.keys.snapshots)
        if not outcome:
            break
        assert fields_of(sent)["x"] - 64 in (outcome[0], sum(outcome)), position
    assert position > 500


SCRIPT = """
import signal, sys
import numpy as np
from runfold import Producer

def handle(*_):
    print(steps, flush=True)
    if sys.argv[1] == "close":
        assert metrics.close(60).dropped == 0
    sys.exit()

metrics, values, steps = Producer(sys.argv[2], worker=0, world_size=1), np.ones(100_000), 0
signal.signal(signal.SIGTERM, handle)
while True:
    metrics.log_values("n", values, reduce="lifetime_sum")
    steps += 1
    if steps % 25 == 0:
        metrics.flush()
    if steps == 1:
        print(flush=True)
"""


@pytest.mark.parametrize("handler", ["exit", "close"])
@pytest.mark.parametrize("seed", range(2))
def test_sigterm_at_a_random_moment_loses_nothing(rig, handler, seed):
    with python("-c", SCRIPT, handler, rig.run, stdout=subprocess.PIPE) as worker:
        worker.stdout.readline()
        with suppress(subprocess.TimeoutExpired):
            worker.wait(random.Random(seed).uniform(0, 0.1))
        worker.send_signal(signal.SIGTERM)
        steps = int(worker.stdout.readline())
        assert worker.wait(30) == 0
    assert rig.drain().latest()["n"] / 100_000 in (steps, steps + 1)
