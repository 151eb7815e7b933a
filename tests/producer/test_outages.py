"""A Producer whose server or disk fails: it neither waits nor raises, and it accounts for all."""

import errno
import os
import socket
import threading
import time
import tracemalloc

import numpy as np
import pytest

from runfold import Producer
from runfold.config.redis.backoff import Backoff
from runfold.producer.delivery import link
from runfold.producer.delivery.link import Link
from support.delivery import (
    close_at_once,
    complaints,
    fill,
    flush_numbers,
    numbers,
    published,
    spool_files,
    sync_spools,
)
from support.ports import free_port
from support.proxy import Proxy
from support.servers import poll


@pytest.fixture
def attempts(monkeypatch):
    """A list that grows each time a sender backs off, which it does only briefly."""
    made = []
    monkeypatch.setattr(Backoff, "next_s", lambda self: made.append(None) or 0.02)
    return made


@pytest.fixture
def silent_url():
    """A server that accepts connections and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"redis://127.0.0.1:{listener.getsockname()[1]}"


def test_flushes_made_before_redis_starts_all_arrive(own_server, own_rig):
    producer = own_rig.producer(0, 1)
    flush_numbers(producer, range(3))
    assert producer.drain(30) and spool_files(own_rig)
    own_server.start()
    assert producer.close(30) == (3, 0, 0)
    assert numbers(own_rig.drain()) == [1, 2, 3]
    assert not spool_files(own_rig)


def test_a_server_that_never_answers_holds_up_no_call_and_no_close(rig, silent_url, monkeypatch):
    monkeypatch.setenv("RUNFOLD_TIMEOUT_S", "1000")  # One wait for it would outlast the test.
    producer = Producer(rig.run, url=silent_url, worker=0, world_size=1)
    flush_numbers(producer, range(1000))
    assert producer.drain(60)
    began = time.monotonic()
    assert producer.close(timeout=1) == (0, 1000, 0)
    assert time.monotonic() - began < 8  # Under the default timeout, however slow the machine.
    poll(lambda: not any(each.in_use for each in sync_spools(rig)))
    assert numbers(rig.reader()) == list(range(1, 1001))


def full(server):
    fill(server)
    return lambda: server.client.delete("ballast")


def read_only(server):
    with socket.create_server(("127.0.0.1", 0)) as primary:
        server.client.replicaof("127.0.0.1", primary.getsockname()[1])
    return lambda: server.client.replicaof("NO", "ONE")


def with_another_password(server):
    server.client.execute_command("ACL", "SETUSER", "trainer", "resetpass", ">another")
    return lambda: server.client.execute_command("ACL", "SETUSER", "trainer", ">s3cret")


def without_rights(server):
    server.client.execute_command("ACL", "SETUSER", "trainer", "-xadd")
    return lambda: server.client.execute_command("ACL", "SETUSER", "trainer", "+xadd")


def unable_to_save(server):
    (server.folder / "dump.rdb").mkdir()
    server.client.config_set("save", "3600 1")
    server.client.bgsave()
    poll(lambda: server.client.info("persistence")["rdb_last_bgsave_status"] == "err")
    return lambda: server.client.config_set("save", "")


def short_of_replicas(server):
    server.client.config_set("min-replicas-to-write", 1)
    return lambda: server.client.config_set("min-replicas-to-write", 0)


def down(server):
    server.kill()
    return server.start


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (down, "can't be reached"),
        (full, "is out of memory"),
        (read_only, "is read-only"),
        (with_another_password, "refuses the user name or password"),
        (without_rights, "denies this user a command or key"),
        (short_of_replicas, "Not enough good replicas"),
        (unable_to_save, "can't write to its disk"),
    ],
)
def test_a_fault_of_the_server_gets_one_warning_and_loses_nothing(
    own_server, own_rig, attempts, caplog, fault, cause
):
    own_server.options = ["--user", "trainer", "on", ">s3cret", "~*", "+@all"]
    mend = fault(own_server.start())
    url = own_server.url.replace("//", "//trainer:s3cret@")
    with Producer(own_rig.run, url=url, worker=0, world_size=1) as producer:
        flush_numbers(producer, range(3))
        poll(lambda: len(attempts) > 5)
        [warning] = [each for each in complaints(caplog) if "no aggregator" not in each]
        assert cause in warning and "s3cret" not in warning
        mend()
        poll(lambda: own_server.client.xlen(own_rig.keys.snapshots) == 4)
        assert producer.close(30) == (3, 0, 0)
    assert numbers(own_rig.drain()) == [1, 2, 3]


def test_a_hung_server_gets_one_warning(silent_url, attempts, caplog, monkeypatch):
    monkeypatch.setenv("RUNFOLD_TIMEOUT_S", "0.02")
    producer = Producer("run", url=silent_url)
    poll(lambda: len(attempts) > 3)
    producer.close(0)
    [warning] = complaints(caplog)
    assert "does not answer" in warning


def test_an_attempt_that_fails_after_the_close_has_ended_is_not_warned_of(caplog):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        before = set(threading.enumerate())
        producer = Producer("run", url=f"redis://127.0.0.1:{deaf.getsockname()[1]}")
        threads = set(threading.enumerate()) - before
        with deaf.accept()[0]:
            close_at_once(producer)
    poll(lambda: not any(thread.is_alive() for thread in threads))
    assert complaints(caplog) == []


def test_an_error_from_sentinel_shows_its_cause_and_no_password(caplog):
    url = f"redis+sentinel://:s3cret@127.0.0.1:{free_port()}/metrics?sentinel_password=hunter2"
    producer = Producer("run", url=url)
    [warning] = poll(lambda: complaints(caplog))
    producer.close(0)
    assert "No master found for 'metrics'" in warning and "Connection refused" in warning
    assert "s3cret" not in warning and "hunter2" not in warning


def break_disk(monkeypatch):
    def pwrite(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "pwrite", pwrite)


def test_with_a_full_disk_snapshots_wait_in_memory(own_server, own_rig, caplog, monkeypatch):
    break_disk(monkeypatch)
    producer = own_rig.producer(0, 1)
    flush_numbers(producer, range(3))
    poll(lambda: "No space left on device" in caplog.text)
    assert not producer.drain(0.3)
    own_server.start()
    assert producer.close(30) == (3, 0, 0)
    assert caplog.text.count("No space left on device") == 1
    assert numbers(own_rig.drain()) == [1, 2, 3]
    assert not list(own_rig.settings().spool_dir.iterdir())


def test_a_nearly_full_disk_takes_what_fits(own_rig, monkeypatch):
    pwrite = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda fd, data, at: pwrite(fd, data[: 85_000 - at], at))
    producer = own_rig.producer(0, 1)
    for iteration in range(20):
        producer.log_values("x", np.arange(1000.0), reduce="percentiles")
        producer.flush(iteration)
    assert close_at_once(producer) == (0, 10, 10)


def test_a_replay_leaves_a_guests_values_in_their_iterations(own_server, own_rig, monkeypatch):
    monkeypatch.setattr(link, "_LATE_AFTER_S", 0.0)
    own_server.start()
    learner, actor = own_rig.producer(0, 1), own_rig.producer(guest=True)
    for iteration in range(4):
        actor.log_value("x", iteration + 1, reduce="sum")
        actor.flush()
        learner.flush(iteration)
    own_rig.send()
    own_server.client.flushall()
    learner.close(30)
    actor.close(30)
    assert numbers(own_rig.drain()) == [1, 2, 3, 4]


def test_close_counts_what_neither_redis_nor_the_disk_took(own_rig, caplog, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("RUNFOLD_SPOOL_DIR", str(tmp_path / "file" / "spool"))
    producer = own_rig.producer(0, 1)
    flush_numbers(producer, range(3))
    assert producer.close(0.3) == (0, 0, 3)
    poll(lambda: "3 snapshots could not be kept" in caplog.text)
    assert "Not a directory" in caplog.text


def test_a_disk_that_hangs_holds_up_no_call_and_no_close(own_rig, monkeypatch):
    hanging, mended = threading.Event(), threading.Event()
    monkeypatch.setattr(os, "fsync", lambda _: hanging.set() or mended.wait(100))
    producer = own_rig.producer(0, 1)
    try:
        flush_numbers(producer, range(3))
        assert hanging.wait(30)
        flush_numbers(producer, range(3, 6))
        assert not producer.drain(0.05)
        assert producer.close(0.05) == (0, 0, 6)
    finally:
        mended.set()
    poll(lambda: producer.close(0) == (0, 6, 0))


def test_memory_and_spool_are_bounded_and_what_is_dropped_is_counted_at_both_ends(
    own_server, own_rig, caplog, monkeypatch
):
    monkeypatch.setenv("RUNFOLD_BUFFER_BYTES", "1MiB")
    monkeypatch.setenv("RUNFOLD_SPOOL_BYTES", "1MiB")
    producer, samples = own_rig.producer(0, 1), np.arange(10_000.0)

    def flush_samples(iterations):
        for iteration in iterations:
            producer.log_values("x", samples, reduce="percentiles")
            producer.flush(iteration)

    flush_samples(range(30))
    poll(lambda: "the spool is at its limit of 1 MiB" in caplog.text)
    tracemalloc.start()
    try:
        flush_samples(range(30, 530))  # 40 MB.
        producer.peek("x")  # It is answered once all before it is packed.
        held_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held_bytes < 3 << 20
    assert not producer.drain(0)
    assert 0 < sum(file.stat().st_size for file in spool_files(own_rig)) <= 1 << 20
    assert caplog.text.count("snapshots are being dropped") == 1
    own_server.start()
    sent, spooled, dropped = producer.close(30)
    assert (sent + dropped, spooled) == (530, 0) and dropped >= 500
    assert len(numbers(published(own_rig))) == sent
    assert own_rig.state().lost == dropped


def test_an_append_whose_reply_is_lost_is_stored_once(rig, shared_server):
    with Proxy(shared_server.port) as proxy:
        producer = Producer(rig.run, url=proxy.url, worker=0, world_size=1)
        poll(lambda: rig.client.xlen(rig.keys.snapshots) == 1)
        traps = [proxy.swallow(b":marks", b"world_size") for _ in range(2)]
        flush_numbers(producer, range(3))
        poll(lambda: all(trap.answered.is_set() for trap in traps))
        assert producer.close(30) == (3, 0, 0)
    assert numbers(rig.drain()) == [1, 2, 3]
    assert rig.state().duplicates == 0


def test_a_cell_run_again_joins_only_after_the_last_flush_of_the_one_before(rig, shared_server):
    with Proxy(shared_server.port) as proxy:
        old = Producer(rig.run, url=proxy.url)
        poll(lambda: rig.client.xlen(rig.keys.snapshots) == 1)
        trap = proxy.delay(b":marks", b"iteration")
        flush_numbers(old, range(3))
        assert trap.sprung.wait(30)
        new = Producer(rig.run, url=proxy.url)
        flush_numbers(new, range(2))
        assert new.drain(30)  # Spooled: it has had its chance to overtake.
        del old
        trap.released.set()
        assert new.close(30) == (2, 0, 0)
    assert numbers(rig.drain()) == [1, 2]


def test_an_idle_worker_replays_what_redis_has_lost(own_server, own_rig, monkeypatch):
    monkeypatch.setenv("RUNFOLD_HEARTBEAT_S", "0.05")
    own_server.start()
    producer = own_rig.producer(0, 1)
    flush_numbers(producer, range(3))
    poll(lambda: own_server.client.xlen(own_rig.keys.snapshots) == 4)
    assert numbers(own_rig.drain()) == [1, 2, 3]
    own_server.kill()
    own_server.start()
    poll(lambda: own_server.client.xlen(own_rig.keys.snapshots) == 4)
    assert producer.close(30) == (3, 0, 0)
    assert numbers(own_rig.drain()) == [1, 2, 3]
    assert own_rig.state().lost == 0


def test_what_is_too_old_to_replay_is_counted_and_wedges_nothing(
    own_server, own_rig, caplog, monkeypatch
):
    monkeypatch.setenv("RUNFOLD_REPLAY_BYTES", "4KiB")
    own_server.start()
    producer = own_rig.producer(0, 1)
    flush_numbers(producer, range(50))
    own_rig.send()
    own_server.client.flushall()
    flush_numbers(producer, [50])
    sent, spooled, dropped = producer.close(30)
    assert 1 < sent < 20 and (spooled, sent + dropped) == (0, 51)
    assert f"Redis lost {dropped} snapshots that are too old to replay" in caplog.text
    assert numbers(published(own_rig)) == list(range(dropped + 1, 52))
    assert own_rig.state().lost in (dropped, dropped + 1)


def test_a_replay_that_close_cuts_short_goes_to_the_spool(own_server, own_rig, caplog):
    own_server.start()
    producer = own_rig.producer(0, 1)
    flush_numbers(producer, range(3))
    own_rig.send()
    with own_server.client.pipeline() as lose_everything_and_fill:
        lose_everything_and_fill.flushall().setrange("ballast", 16 << 20, "x")
        lose_everything_and_fill.config_set("maxmemory", 16 << 20).execute()
    flush_numbers(producer, [3])
    poll(lambda: "is out of memory" in caplog.text)  # The replay has been tried.
    assert close_at_once(producer) == (0, 4, 0)
    assert len(spool_files(own_rig)) == 2
    own_server.client.delete("ballast")
    sync_spools(own_rig)
    assert numbers(own_rig.reader()) == [1, 2, 3, 4]


def test_a_run_that_no_aggregator_serves_gets_one_warning(rig, caplog, monkeypatch):
    monkeypatch.setenv("RUNFOLD_HEARTBEAT_S", "0.02")
    producer = rig.producer(0, 1)
    poll(lambda: complaints(caplog))
    producer.close()
    [warning] = complaints(caplog)
    assert "no aggregator is serving this run" in warning and "runfold aggregate" in warning


def test_a_run_that_is_served_gets_no_warning(rig, caplog, monkeypatch):
    monkeypatch.setenv("RUNFOLD_HEARTBEAT_S", "0.02")
    poll(rig.serve().is_connected)
    producer = rig.producer(0, 1)
    flush_numbers(producer, range(3))
    rig.reader().wait(2, 30)
    assert producer.close() == (3, 0, 0)
    assert complaints(caplog) == []


def test_no_call_of_the_training_thread_reaches_redis(rig, monkeypatch):
    threads, append = set(), Link.append

    def noting_append(*arguments):
        threads.add(threading.current_thread().name)
        return append(*arguments)

    monkeypatch.setattr(Link, "append", noting_append)
    with rig.producer(0, 1) as producer:
        flush_numbers(producer, range(3))
        producer.drain(30)
    assert threads == {"runfold-sender"}


def test_backoff_doubles_with_jitter_up_to_its_limit_and_starts_again():
    backoff = Backoff(longest_s=0.4)
    waits = [backoff.next_s() for _ in range(6)]
    for wait, ceiling in zip(waits, [0.05, 0.1, 0.2, 0.4, 0.4, 0.4], strict=True):
        assert ceiling / 2 <= wait <= ceiling
    assert len(set(waits[3:])) == 3
    backoff.reset()
    assert backoff.next_s() <= 0.05
