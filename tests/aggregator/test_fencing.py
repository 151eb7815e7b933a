"""Aggregators that die, pause, race and meet broken runs."""

import itertools
import time
from collections import Counter
from types import SimpleNamespace

import pytest
from redis.exceptions import ResponseError

from runfold import Producer, Reader
from runfold.aggregator.run.full_server import grant_passes
from runfold.aggregator.service.daemon import Aggregator, owner_of
from runfold.aggregator.service.runner import StreamReader
from runfold.aggregator.store import run_store
from runfold.aggregator.store.run_store import FencedError, Store
from runfold.config.redis.client import Server
from runfold.config.redis.faults import FAULTS
from runfold.config.redis.safety import unsafe_settings
from runfold.config.settings import load_settings
from runfold.core.stored.keys import RunKeys, runs_key
from runfold.core.stored.records import Presence, Process
from support.delivery import close_at_once, complaints, fill, flush_numbers, numbers
from support.proxy import Proxy
from support.servers import poll


@pytest.fixture
def take_over(rig):
    """Makes an owner of the run that moves only when the test says so."""
    servers = []

    def take_over(name, url=None):
        settings = load_settings(url=url or rig.url, lease_s=600)
        servers.append(server := Server(settings))
        store = Store(server, rig.keys, settings.lease_s)
        assert store.claim(name, steal=True) == "claimed"
        return store, StreamReader(store, settings, lambda counts: None)

    yield take_over
    for server in servers:
        server.close()


@pytest.fixture
def send(rig):
    """Returns once a lone worker's flushes are in the stream."""
    producer = rig.producer(0, 1)

    def send(*iterations):
        flush_numbers(producer, iterations)
        rig.send()

    return send


def test_an_entry_added_twice_counts_once_though_the_aggregator_dies_midway(rig, send, take_over):
    send(0, 1)
    _, fields = rig.client.xrevrange(rig.keys.snapshots, count=1)[0]
    store, feed = take_over("doomed")
    feed.advance(0)
    rig.client.xadd(rig.keys.snapshots, fields)
    send(2)
    assert len(store.read_new(100, 0)) == 2  # And it never commits them.
    assert numbers(rig.drain()) == [1, 2, 3]
    assert rig.state().duplicates == 1


def test_a_lease_keeps_others_out_until_it_is_released_or_runs_out(rig, send):
    send(0)
    with Server(rig.settings()) as server:
        long, brief = Store(server, rig.keys, 600), Store(server, rig.keys, 0.05)
        assert long.claim("long") == "claimed"
        assert brief.claim("brief") == "busy"
        brief.release()
        assert brief.claim("brief") == "busy"
        long.release()
        assert brief.claim("brief") == "claimed"
        poll(lambda: long.claim("long") == "claimed")


def test_a_paused_owner_commits_nothing_once_it_wakes(rig, send, take_over):
    send(0)
    store, paused = take_over("paused")
    entries = store.read_new(100, 0)
    take_over("heir")
    before = rig.hash(0)
    with pytest.raises(FencedError, match="taken the lease"):
        paused.run.step(entries, store.now())
    assert rig.hash(0) == before and before["x"] == "1"


def test_an_entry_that_a_former_owner_takes_is_not_lost(rig, send, take_over):
    send(0)
    former, _ = take_over("former")
    _, heir = take_over("heir")
    heir.advance(0)
    send(1)
    assert len(former.read_new(100, 0)) == 1
    send(2)
    with pytest.raises(FencedError, match="delivered elsewhere"):
        heir.advance(0)
    take_over("heir")
    assert numbers(rig.reader()) == [1, 2, 3]


def test_a_commit_whose_reply_is_lost_is_not_applied_again(rig, shared_server, send, take_over):
    send(0)
    with Proxy(shared_server.port) as proxy:
        _, feed = take_over("owner", proxy.url)
        feed.advance(0)
        send(1)
        proxy.swallow(b"XACK")
        with pytest.raises(FAULTS):
            feed.advance(0)
        with pytest.raises(FencedError):
            feed.tend()
    send(2)
    assert [(r["x"], r.revision) for r in rig.drain().history()] == [(1, 0), (2, 0), (3, 0)]
    assert rig.client.xlen(rig.keys.notices) == 3


def test_an_owner_whose_server_has_lost_a_commit_loads_again(rig, send, take_over):
    send(0)
    _, feed = take_over("owner")
    feed.advance(0)
    rig.client.hincrby(rig.keys.meta, "commit", -1)
    with pytest.raises(FencedError, match="lost a commit"):
        feed.tend()


def test_a_commit_that_cannot_be_applied_whole_writes_nothing(rig, send):
    send(0, 1)
    rig.client.set(rig.keys.current.result(1), "someone else's")
    with pytest.raises(ResponseError, match="iter:1 is a string; delete that key"):
        rig.drain()
    assert rig.hash(0) == {}
    rig.client.delete(rig.keys.current.result(1))
    assert numbers(rig.drain()) == [1, 2]


def test_an_owner_commits_part_of_a_backlog_before_its_lease_can_run_out(simulate, monkeypatch):
    sim, seconds = simulate(), itertools.count(time.monotonic(), 10)  # For each look at it.
    worker = sim.join(0, 1)
    sim.step()
    for iteration in range(20):
        worker.flush(iteration, x=1)
    monkeypatch.setattr(run_store, "time", SimpleNamespace(monotonic=lambda: next(seconds)))
    before = int(sim.client.hget(sim.keys.meta, "commit"))
    sim.step()
    assert len(sim.column("x")) == 20
    assert int(sim.client.hget(sim.keys.meta, "commit")) - before >= 20 * 10 / 60


def test_owners_are_spread_evenly_and_one_that_leaves_moves_only_its_own_runs():
    runs = [f"run-{number}" for number in range(600)]
    peers = {name: Presence(until=10.0) for name in "abc"}
    before = {run: owner_of(run, peers, now=0.0) for run in runs}
    assert all(150 < share < 250 for share in Counter(before.values()).values())
    peers["c"] = Presence(until=-1.0)
    moved = {run for run in runs if owner_of(run, peers, now=0.0) != before[run]}
    assert moved == {run for run in runs if before[run] == "c"}


def test_a_standby_takes_over_from_a_clean_stop_without_waiting_for_the_lease(rig, send):
    aggregators = {each.id: each for each in (rig.serve(lease_s=600), rig.serve(lease_s=600))}
    poll(lambda: all(each.is_connected() for each in aggregators.values()))
    send(0)
    rig.reader().wait(0, 30)
    owner = poll(lambda: rig.client.hget(rig.keys.lease, "owner")).decode()
    aggregators[owner].stop()
    send(1)
    assert rig.reader().wait(1, 30)["x"] == 2


def test_broken_runs_stall_no_other_and_go_on_once_mended(rig, send, caplog):
    damage = {
        "wrong type": lambda keys: rig.client.set(keys.current.latest, "text"),
        "from the future": lambda keys: rig.client.hset(keys.meta, "layout", 99),
        "corrupt": lambda keys: rig.client.hset(keys.meta, "state", b"\xc1junk"),
    }
    for run, spoil in damage.items():
        spoil(RunKeys(rig.keys.prefix, run))
        with Producer(run, worker=0, world_size=1) as producer:
            flush_numbers(producer, [0])
    send(0)
    with pytest.raises(ValueError):
        Aggregator(rig.settings()).drain()
    assert numbers(rig.reader()) == [1]
    caplog.clear()
    aggregator = rig.serve()
    poll(lambda: aggregator.counts()["reloads"] > 9 and len(complaints(caplog)) >= 3)
    send(1)
    assert rig.reader().wait(1, 30)["x"] == 2
    said = [each for each in complaints(caplog) if "no aggregator" not in each]
    assert sorted(each.split("'")[1] for each in said) == sorted(damage)
    assert "delete that key" in caplog.text and "upgrade runfold" in caplog.text
    for run in damage:
        keys = RunKeys(rig.keys.prefix, run)
        rig.client.delete(keys.current.latest, keys.meta)
        assert Reader(run).wait(0, 30)["x"] == 1


def test_only_the_live_workers_furthest_behind_get_a_pass_and_only_to_the_front():
    def process(iteration, **fields):
        known = {"worker": "w", "guest": False, "start": 1, "started": 0, "joined": 0} | fields
        unknown = dict.fromkeys(["launch", "resume_from", "parent"])
        return Process(**known, **unknown, iteration=iteration, seq=iteration + 2)

    processes = {
        "front": process(9),
        "middle": process(7),
        "behind": process(5),
        "silent": process(1),
        "closed": process(1, left=1.0),
        "guest": process(1, guest=True),
        "superseded": process(50, start=0),
    }
    heard = processes.keys() - {"silent"} | {"joining"}
    assert grant_passes(processes, heard) == {"behind": (7, 4), "joining": (0, 1)}
    assert grant_passes(processes, {"front"}) == {}


def test_a_full_server_lets_a_laggard_catch_up_and_go_no_further(own_server, own_rig):
    own_server.start()
    ahead, behind = own_rig.ranks(2)
    flush_numbers(ahead, range(5))
    poll(lambda: own_server.client.xlen(own_rig.keys.snapshots) == 7)
    fill(own_server)
    own_rig.serve(lease_s=0.4)
    flush_numbers(behind, range(8))
    own_rig.reader().wait(4, 60, complete=True)
    assert behind.drain(30) and close_at_once(behind) == (5, 3, 0)
    assert numbers(own_rig.reader()) == [2, 4, 6, 8, 10]


def test_a_run_that_has_ended_gives_up_its_snapshots_to_a_full_server(own_server, own_rig):
    own_server.start()
    with own_rig.producer(0, 1) as producer:
        flush_numbers(producer, range(3))
    own_rig.drain()
    assert own_server.client.xlen(own_rig.keys.snapshots) == 3
    own_server.client.zadd(runs_key(own_rig.keys.prefix), {own_rig.run: 0})  # Long ago.
    fill(own_server)
    own_rig.serve(lease_s=0.4)
    poll(lambda: own_server.client.xlen(own_rig.keys.snapshots) == 0)
    assert numbers(own_rig.reader()) == [1, 2, 3]


def test_settings_that_break_the_promise_are_named(own_server, own_rig):
    own_server.options = ["--maxmemory-policy", "allkeys-lru"]
    own_server.start()
    with Server(own_rig.settings()) as server:
        evicts, forgets = map(str, unsafe_settings(server))
        assert "allkeys-lru" in evicts and "appendonly" in forgets
        own_server.client.config_set("maxmemory-policy", "noeviction")
        own_server.client.config_set("appendonly", "yes")
        assert unsafe_settings(server) == []
