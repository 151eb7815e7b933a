"""Flushes with no pause, many threads at once, and threads that fail."""

import sys
import threading
import time

import pytest

from runfold.core.tally import Tally
from runfold.core.wire.snapshot import Body
from runfold.producer.delivery.outbox import Outbox
from runfold.producer.recording.recorder import Recorder
from support.delivery import (
    close_at_once,
    complaints,
    flush_numbers,
    numbers,
    published,
)
from support.servers import poll


def test_with_redis_down_all_of_a_flood_of_flushes_is_spooled(own_rig, caplog):
    producer, flushes = own_rig.producer(0, 1), 0
    stop_at = time.monotonic() + 1.5  # Long enough for the keeper to spool beside the flood.
    while time.monotonic() < stop_at:
        producer.log_dict({f"k{number}": 1.0 for number in range(10)})
        producer.flush()
        flushes += 1
    assert close_at_once(producer) == (0, flushes, 0)
    assert "thread failed" not in caplog.text


def test_a_flood_of_flushes_gets_only_so_far_ahead_of_the_packer(rig, monkeypatch):
    """So a kill loses little, and no one call has much to wait for."""
    (producer,), encode = rig.ranks(1), Body.encode
    flushed, leads = 0, []

    def slow_encode(*arguments):
        time.sleep(0.0002)
        leads.append(flushed - len(leads))
        return encode(*arguments)

    monkeypatch.setattr(Body, "encode", slow_encode)
    for flushed in range(2500):
        producer.flush(flushed)
    assert producer.close(30) == (2500, 0, 0)
    assert max(leads) < 600


def test_what_threads_log_and_flush_at_once_counts_once(rig):
    (producer,) = rig.ranks(1)

    def work(number):
        for step in range(20_000):
            producer.log_value("shared", 1.0, reduce="sum")
            if step % 200 == 0:
                producer.log_values(f"new/{step}", [number], reduce="sum")
                producer.flush(0) if number % 2 else producer.peek("shared")

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    interval_s = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval_s)
    producer.flush(0)
    new = {f"new/{step}": 6 for step in range(0, 20_000, 200)}
    assert rig.drain().get(0) == {"shared": 80_000, **new}


def fail_once(monkeypatch, owner, name):
    def fail(*_, **__):
        monkeypatch.setattr(owner, name, working)
        raise MemoryError

    working = getattr(owner, name)
    monkeypatch.setattr(owner, name, fail)


def failures(caplog):
    return [each.partition(": its ")[2] for each in complaints(caplog) if "failed with" in each]


@pytest.mark.parametrize(
    ("thread", "owner", "name"),
    [
        ("sender", Outbox, "next_batch"),
        ("keeper", Outbox, "spool_overdue"),
        ("timer", Recorder, "flush"),
    ],
)
def test_a_thread_that_fails_says_so_and_carries_on(rig, monkeypatch, caplog, thread, owner, name):
    fail_once(monkeypatch, owner, name)
    rig.serve()
    producer = rig.producer(0, 1, every_s=0.02)
    poll(lambda: failures(caplog))
    producer.log_value("x", 3, reduce="sum")
    poll(lambda: rig.hash().get("x") == "3")
    assert producer.close(30)[1:] == (0, 0)
    assert failures(caplog) == [f"{thread} thread failed with MemoryError(), and carries on"]


@pytest.mark.parametrize(("owner", "name"), [(Body, "encode"), (Tally, "state")])
def test_a_flush_that_fails_to_pack_is_counted_and_leaks_into_no_other(
    rig, monkeypatch, caplog, owner, name
):
    producer = rig.producer(0, 1)
    producer.metric("x", reduce="sum", window=10)
    flush_numbers(producer, [0])
    rig.send()
    fail_once(monkeypatch, owner, name)
    flush_numbers(producer, [1, 2])
    assert not producer.drain(30)
    assert producer.close(30) == (2, 0, 1)
    assert failures(caplog) == ["packer thread failed with MemoryError(), and carries on"]
    assert (numbers(published(rig)), rig.state().lost) == ([1, 3], 1)
