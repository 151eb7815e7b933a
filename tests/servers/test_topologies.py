"""Sentinel and Cluster. The fault harness tries both under load."""

import gc
import os
from contextlib import suppress

import psutil
import pytest

from runfold import Producer, runs
from runfold.config.redis.client import Server
from runfold.config.redis.faults import FAULTS
from runfold.config.settings import load_settings
from runfold.core.stored.keys import RunKeys
from support.commands import in_process
from support.delivery import flush_numbers, numbers
from support.jobs import check_whole_job
from support.servers import poll
from support.topologies import PATIENCE_S, Cluster, Sentinel, eventually

pytestmark = pytest.mark.timeout(300)


@pytest.fixture(scope="module", params=[Sentinel, Cluster])
def servers(request, redis_binary, tmp_path_factory):
    with request.param(tmp_path_factory.mktemp("servers")) as servers:
        yield servers


def test_a_whole_job(servers):
    check_whole_job(servers.url)


def test_many_runs_are_summarised_and_edited_whichever_server_has_each(servers, capsys):
    for count in range(1, 7):
        with Producer(f"run-{count}", url=servers.url, worker=0, world_size=1) as producer:
            flush_numbers(producer, range(count))
    runfold = in_process(capsys)
    assert runfold("aggregate", "--drain", "--url", servers.url).status == 0
    assert runfold("edit", "run-3", "--tag", "a", "--url", servers.url).status == 0
    found = [(run.iteration, run.record.tags) for run in runs(url=servers.url)]
    assert found == [(n, ["a"] * (n == 2)) for n in range(6)]


def test_a_worker_stays_connected_only_to_the_server_that_has_its_run(servers):
    def sockets():
        return {
            each.raddr.port for each in psutil.Process().net_connections() if each not in before
        }

    port = servers.primary_of(RunKeys(load_settings().prefix, "run").snapshots).port
    before = psutil.Process().net_connections()
    with Producer("run", url=servers.url) as producer:
        flush_numbers(producer, range(1))
        assert producer.drain(30)
        poll(lambda: sockets() == {port})


def test_writes_lost_in_a_failover_are_sent_again(servers, rig_at):
    rig = rig_at(servers.url)
    rig.serve()
    producer, reader = rig.producer(0, 1), rig.reader()
    flush_numbers(producer, range(3))
    reader.wait(2, PATIENCE_S)
    primary, replica = servers.cut_replica(rig.keys.snapshots)
    flush_numbers(producer, range(3, 6))
    reader.wait(5, PATIENCE_S)
    assert replica.client.info("replication")["master_link_status"] == "down"
    with servers.failing_over(primary, replica):
        flush_numbers(producer, range(6, 9))
    reader.wait(8, PATIENCE_S)
    assert numbers(reader) == list(range(1, 10))
    assert producer.close(30) == (9, 0, 0)


def test_what_a_closed_worker_sent_outlives_the_primary(servers, rig_at):
    rig = rig_at(servers.url)
    primary = servers.primary_of(rig.keys.snapshots)
    replica = servers.replica_of(primary)
    primary.client.config_resetstat()
    producer = rig.producer(0, 1)
    flush_numbers(producer, range(3))
    assert producer.close(30) == (3, 0, 0)
    assert "cmdstat_wait" in primary.client.info("commandstats")
    with servers.failing_over(primary, replica):
        pass
    assert eventually(lambda: numbers(rig.drain())) == [1, 2, 3]


@pytest.mark.parametrize("credentials", ["", "nobody:s3cret@"])
def test_reconnecting_leaves_no_socket_to_the_garbage_collector(servers, credentials):
    server = Server(load_settings(url=servers.url.replace("//", f"//{credentials}")))
    gc.collect()
    gc.disable()
    try:
        before = len(os.listdir("/dev/fd"))
        for _ in range(20):
            with server, suppress(*FAULTS):
                server.client.exists("key")
        assert len(os.listdir("/dev/fd")) <= before + 2
    finally:
        gc.enable()


def test_a_wrong_password_is_named_and_not_shown(servers, rig_at, caplog):
    rig_at(servers.url.replace("//", "//nobody:s3cret@")).producer()
    poll(lambda: "refuses the user name or password" in caplog.text)
    assert "s3cret" not in caplog.text


def test_a_cluster_serves_runs_on_every_shard_and_follows_a_slot(binary, tmp_path, rig_at):
    with Cluster(tmp_path, binary) as cluster:
        prefix = load_settings().prefix
        by_shard = {cluster.primary_of(RunKeys(prefix, run).base): run for run in "abcdefgh"}
        rigs = [rig_at(cluster.url, run=run) for run in by_shard.values()]
        assert len(rigs) == 3
        aggregator = rigs[0].serve()
        producers = [rig.producer(0, 1) for rig in rigs]
        for rig, producer in zip(rigs, producers, strict=True):
            flush_numbers(producer, range(50))
            rig.reader().wait(49, PATIENCE_S)
        cluster.move_slot(rigs[0].keys.base)
        for rig, producer in zip(rigs, producers, strict=True):
            flush_numbers(producer, range(50, 60))
            rig.reader().wait(59, PATIENCE_S)
            assert numbers(rig.reader()) == list(range(1, 61))
            assert producer.close(30) == (60, 0, 0)
        aggregator.stop()


def test_a_planned_failover_whose_old_primary_goes_on_taking_writes(redis_binary, tmp_path, rig_at):
    with Sentinel(tmp_path) as servers:
        rig = rig_at(servers.url)
        aggregator, producer = rig.serve(), rig.producer(0, 1)
        flush_numbers(producer, range(3))
        rig.reader().wait(2, PATIENCE_S)
        old = servers.primary_of("")
        new = servers.replica_of(old)
        eventually(lambda: servers.sentinels[0].client.sentinel_failover("metrics"))
        eventually(lambda: servers.primary_of("") is new)
        flush_numbers(producer, range(3, 6))
        assert producer.close(60) == (6, 0, 0)
        rig.reader().wait(5, PATIENCE_S)
        assert numbers(rig.reader()) == list(range(1, 7))
        aggregator.stop()


def test_a_run_is_saved_renamed_to_another_slot_and_resumed(servers, rig_at, tmp_path, capsys):
    rig, given = rig_at(servers.url, run="old"), {"history": tmp_path, "redis_iterations": 2}
    with Producer("old", worker=0, world_size=1) as producer:
        flush_numbers(producer, range(6))
    eventually(lambda: rig.drain(**given))
    assert in_process(capsys)("mv", "old", "new").status == 0
    rig.run = "new"
    with Producer("new", worker=0, world_size=1, resume_from=1) as producer:
        flush_numbers(producer, range(2, 4))
    assert numbers(rig.drain(**given)) == [1, 2, 3, 4]
    assert numbers(rig.reader(attempt=0)) == [1, 2, 3, 4, 5, 6]
