"""`runfold aggregate` as real processes, with the default settings."""

import subprocess
from contextlib import ExitStack, closing

import pytest

from runfold import Producer, Reader
from runfold.core.stored.keys import RunKeys
from runfold.reader.sources.opening import open_source
from support.delivery import flush_numbers, numbers, python
from support.servers import poll


@pytest.fixture
def start_aggregators(own_server, own_rig):
    """Returns the processes by their ids, once all have registered."""
    own_server.options = ["--appendonly", "yes", "--appendfsync", "no"]
    own_server.start()
    with ExitStack() as running, closing(open_source(own_rig.settings())) as source:

        def start(count):
            command = "-m", "runfold.cli", "aggregate"
            started = [
                running.enter_context(python(*command, stderr=subprocess.DEVNULL))
                for _ in range(count)
            ]
            poll(lambda: len(source.service_health().aggregators) == count, 60)
            ids = source.service_health().aggregators
            return {name: each for name in ids for each in started if f"-{each.pid}-" in name}

        yield start


def owner(rig, run):
    lease = RunKeys(rig.keys.prefix, run).lease
    return poll(lambda: rig.client.hget(lease, "owner")).decode()


def test_a_standby_takes_over_within_ten_seconds_of_a_kill(own_rig, start_aggregators):
    aggregators = start_aggregators(2)
    producer, reader = own_rig.producer(0, 1), own_rig.reader()
    flush_numbers(producer, range(3))
    reader.wait(2, 60)
    aggregators[owner(own_rig, own_rig.run)].kill()
    flush_numbers(producer, range(3, 6))
    reader.wait(5, timeout=10)
    assert numbers(reader) == list(range(1, 7))


def test_a_standby_finishes_a_run_whose_workers_have_gone(own_rig, start_aggregators):
    aggregators = start_aggregators(2)
    producer = own_rig.producer(0, 1)
    flush_numbers(producer, [0])
    own_rig.reader().wait(0, 60)
    aggregators[owner(own_rig, own_rig.run)].kill()
    flush_numbers(producer, [1])
    assert producer.close() == (2, 0, 0)
    assert own_rig.reader().wait(1, 60)["x"] == 2


def test_a_clean_stop_leaves_no_lease_to_wait_for(own_rig, start_aggregators, monkeypatch):
    monkeypatch.setenv("RUNFOLD_LEASE_S", "600")
    aggregators = start_aggregators(2)
    producer = own_rig.producer(0, 1)
    flush_numbers(producer, [0])
    own_rig.reader().wait(0, 60)
    stopped = aggregators[owner(own_rig, own_rig.run)]
    stopped.terminate()
    assert stopped.wait(60) == 0
    flush_numbers(producer, [1])
    assert own_rig.reader().wait(1, 60)["x"] == 2


def test_runs_spread_over_the_aggregators(own_rig, start_aggregators):
    aggregators = start_aggregators(2)
    runs = [f"run-{number}" for number in range(24)]
    with ExitStack() as producers:
        for run in runs:
            flush_numbers(producers.enter_context(Producer(run, worker=0, world_size=1)), [0])
        assert [Reader(run).wait(0, 60)["x"] for run in runs] == [1] * len(runs)
        assert {owner(own_rig, run) for run in runs} == aggregators.keys()


@pytest.mark.parametrize("keeps_data", [True, False])
def test_an_aggregator_outlives_a_restart_of_redis(
    own_server, own_rig, start_aggregators, keeps_data
):
    [aggregator] = start_aggregators(1).values()
    producer, reader = own_rig.producer(0, 1), own_rig.reader()
    flush_numbers(producer, range(3))
    reader.wait(2, 60)
    own_server.kill()
    flush_numbers(producer, range(3, 6))
    assert producer.drain(30)
    for file in () if keeps_data else own_server.folder.glob("appendonlydir/*"):
        file.unlink()
    own_server.start()
    reader.wait(5, 60)
    assert numbers(reader) == list(range(1, 7))
    assert aggregator.poll() is None
