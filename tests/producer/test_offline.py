"""A Producer that only spools, and `sync` and `sync --follow` on a folder that has no locks."""

import errno
import fcntl
import os
import socket
import time

import pytest

from runfold import Producer
from runfold.producer.delivery import spool
from runfold.producer.delivery.follow import SpoolFollower
from support.delivery import (
    complaints,
    flush_numbers,
    numbers,
    run_script,
    spool_files,
    sync_spools,
)
from support.servers import poll


@pytest.fixture(autouse=True)
def offline(isolated, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setenv("RUNFOLD_OFFLINE", "true")
    monkeypatch.setenv("RUNFOLD_HEARTBEAT_S", "0.05")
    monkeypatch.setattr(fcntl, "flock", flock)


def spooled(producer, iterations):
    flush_numbers(producer, iterations)
    assert producer.drain(30)


def age(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


def test_it_opens_no_connection_warns_of_nothing_and_loads_no_pyarrow(rig):
    with socket.create_server(("127.0.0.1", 0)) as server:
        script = f"""
            import sys
            from runfold import Producer

            url = "redis://user:hunter2@127.0.0.1:{server.getsockname()[1]}"
            metrics = Producer("run", url=url)
            for step in range(3):
                metrics.log_value("x", step + 1)
                metrics.flush(step)
            assert "pyarrow" not in sys.modules
            """
        assert run_script(script).stderr == ""
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert b"hunter2" not in spool_files(rig)[0].read_bytes()
    (outcome,) = sync_spools(rig)
    assert (outcome.sent, outcome.meant_for, spool_files(rig)) == (3, None, [])
    assert numbers(rig.reader()) == [1, 2, 3]


def test_sync_sends_a_growing_file_and_leaves_it_until_its_close(rig, caplog):
    producer = Producer("run", worker=0, world_size=1)
    spooled(producer, range(2))
    (outcome,) = sync_spools(rig)
    assert (outcome.sent, outcome.is_ongoing, outcome.kept_because) == (2, True, None)
    flush_numbers(producer, [2])
    assert producer.close() == (0, 3, 0)
    (outcome,) = sync_spools(rig)
    assert (outcome.sent, outcome.already_there, spool_files(rig)) == (1, 2, [])
    assert (numbers(rig.reader()), complaints(caplog)) == ([1, 2, 3], [])


def test_a_paused_process_whose_file_was_taken_for_abandoned_loses_nothing(rig, monkeypatch):
    monkeypatch.setenv("RUNFOLD_HEARTBEAT_S", "600")
    producer = Producer("run", worker=0, world_size=1)
    spooled(producer, [0])
    spooled(producer, [1])
    age(*spool_files(rig), spool.ABANDONED_S + 5)
    sync_spools(rig)
    assert spool_files(rig) == []
    flush_numbers(producer, [2])
    producer.close()
    sync_spools(rig)
    assert numbers(rig.reader()) == [1, 2, 3]


def test_files_roll_so_that_a_follower_keeps_a_long_job_within_spool_bytes(rig, monkeypatch):
    monkeypatch.setenv("RUNFOLD_SPOOL_BYTES", "8000")
    rig.serve()
    producer = Producer("run", worker=0, world_size=1)
    with SpoolFollower(rig.settings()) as follower:
        for start in range(0, 100, 5):
            spooled(producer, range(start, start + 5))
            poll(lambda: follower.send_new() or len(spool_files(rig)) == 1)
        assert producer.close() == (0, 100, 0)
        poll(lambda: follower.send_new() or not spool_files(rig))
        assert sum(each.sent for each in follower.outcomes()) == 100
    rig.reader().wait(99, 30)
    assert numbers(rig.reader()) == list(range(1, 101))


@pytest.mark.parametrize("unseen", [b"", b"\0" * 30])
def test_a_record_that_this_host_sees_only_in_part_waits_for_the_rest(rig, unseen):
    with Producer("run", worker=0, world_size=1) as producer:
        flush_numbers(producer, range(3))
    (path,), _ = spool_files(rig), rig.serve()
    whole = path.read_bytes()
    with SpoolFollower(rig.settings()) as follower:
        for end in range(len(whole) // 2, len(whole) - 30, 37):
            path.write_bytes(whole[:end] + unseen)
            follower.send_new()
            assert path.exists() and not any(e.kept_because for e in follower.outcomes())
        path.write_bytes(whole)
        poll(lambda: follower.send_new() or not path.exists())
    rig.reader().wait(2, 30)
    assert (numbers(rig.reader()), rig.state().duplicates) == ([1, 2, 3], 0)


def test_a_follower_sends_again_what_a_restarted_server_has_lost(own_server, own_rig, caplog):
    own_server.start()
    producer = Producer("run", worker=0, world_size=1)
    with SpoolFollower(own_rig.settings()) as follower:
        spooled(producer, range(2))
        follower.send_new()
        own_server.kill()
        spooled(producer, [2])
        follower.send_new()
        assert "trying again" in complaints(caplog)[0]
        own_server.start()
        producer.close()
        own_rig.serve()
        poll(lambda: follower.send_new() or not spool_files(own_rig))
    own_rig.reader().wait(2, 30)
    assert numbers(own_rig.reader()) == [1, 2, 3]


def test_followed_ranks_are_waited_for_and_show_as_live(rig):
    rig.serve()
    ranks = [Producer("run", worker=rank, world_size=2) for rank in range(2)]
    with SpoolFollower(rig.settings()) as follower:
        for iteration in range(3):
            for producer in ranks:
                spooled(producer, [iteration])
                assert all(each.drain(30) for each in ranks)
                poll(lambda: len(spool_files(rig)) == 2)
                follower.send_new()
                poll(lambda: rig.client.xlen(rig.keys.snapshots) == rig.state().held_entries)
            result = rig.reader().wait(iteration, 30)
            assert (result.status, result.revision) == ("complete", 0)
        assert len(rig.client.hgetall(rig.keys.beats)) == 2
    for producer in ranks:
        producer.close()
