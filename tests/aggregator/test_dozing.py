"""A run whose workers live and send nothing costs little, and still notices all that it must."""

import pytest

from runfold.core.stored.tiers import MARK_FIELD, HistoryMark
from support.servers import poll


@pytest.fixture
def quiet(own_server, own_rig, monkeypatch):
    """Two ranks that have flushed twice, and a function that waits until their run dozes."""
    own_server.start()
    monkeypatch.setattr("runfold.aggregator.service.runner._DOZE_AFTER_S", 0.0)
    monkeypatch.setattr("runfold.aggregator.service.runner._DOZING_BLOCK_S", 0.02)
    monkeypatch.setenv("RUNFOLD_HEARTBEAT_S", "0.1")
    ranks = own_rig.ranks(2)

    def calls(command):
        return own_server.client.info("commandstats").get(f"cmdstat_{command}", {}).get("calls", 0)

    def until_it_dozes(**settings):
        own_rig.serve(**settings)
        for rank in ranks:
            rank.log_value("x", 1, reduce="sum")
            rank.flush(0)
            rank.flush(1)
        own_rig.reader().wait(1, 60, complete=True)
        own_server.client.config_resetstat()
        poll(lambda: calls("eval") > 10, 60)  # Other scripts go by their digests.

    return ranks, until_it_dozes


def test_it_keeps_its_lease_and_wakes_for_snapshots(quiet, own_rig):
    ranks, until_it_dozes = quiet
    until_it_dozes()
    until = own_rig.client.hget(own_rig.keys.lease, "until")
    poll(lambda: own_rig.client.hget(own_rig.keys.lease, "until") > until)
    for rank in ranks:
        rank.log_value("x", 2, reduce="sum")
        rank.flush(2)
    assert own_rig.reader().wait(2, 60, complete=True)["x"] == 4


def test_a_worker_that_was_heard_from_meanwhile_is_still_waited_for(quiet, own_rig):
    (first, second), until_it_dozes = quiet
    until_it_dozes(silence_s=3)
    began = own_rig.client.time()[0]
    poll(lambda: own_rig.client.time()[0] > began + 3)
    first.flush(2)
    poll(lambda: own_rig.client.sismember(own_rig.keys.waiting, 2))
    second.flush(2)
    assert own_rig.reader().wait(2, 60, complete=True).revision == 0


def test_it_seals_when_the_server_fills(quiet, own_rig):
    quiet[1]()
    own_rig.client.config_set("maxmemory", 1)
    poll(lambda: own_rig.state().held_entries < 4)
    own_rig.client.config_set("maxmemory", 0)


def test_it_takes_the_run_again_after_its_lease_was_lost(quiet, own_rig):
    quiet[1]()
    own_rig.client.delete(own_rig.keys.lease)
    poll(lambda: own_rig.client.hget(own_rig.keys.lease, "token"))


def test_history_learns_of_a_worker_that_dies(quiet, own_rig, tmp_path):
    def mark():
        return HistoryMark.unpack(own_rig.client.hget(own_rig.keys.meta, MARK_FIELD))

    own_rig.client.hset(own_rig.keys.beats, "another", 1000 * (own_rig.client.time()[0] + 100))
    quiet[1](history=tmp_path / "history", lease_s=1)
    poll(lambda: mark().beating == 3)
    own_rig.client.hset(own_rig.keys.beats, "another", 0)
    poll(lambda: mark().beating == 2, 15)
