"""What `runfold status` shows, and what it counts as unhealthy."""

from dataclasses import replace

import pytest

from runfold import Producer
from runfold.aggregator.local.server import local_server
from runfold.core.stored.records import Presence
from runfold.reader.findings.checkup import RECENT_S, Report, RunReport, findings
from runfold.reader.sources.health import (
    DeadLetter,
    HistoryHealth,
    Memory,
    RunHealth,
    ServiceHealth,
    WorkerHealth,
)
from support.commands import in_process
from support.servers import poll

NOW = 10_000.0
LONG_AGO_S = RECENT_S + 1
SILENT = WorkerHealth("3", False, "silent", 20.0, 5, 0, "")
LIVE = replace(SILENT, state="live")
QUIET_RUN = RunHealth("r", NOW, 0, [None], 5, 6, 4, [], None, 0, 0, 0, 0, 0, active_s=1.0)
SAVED = HistoryHealth("file:///history", 5.0, "")


@pytest.fixture
def runfold(capsys):
    return in_process(capsys)


def verdicts(serving=None, age_s=0.0, letters=(), memory=(), **changes):
    """For each finding, whether it is a problem."""
    aggregators = {"a": Presence(NOW + 5, serving)} if serving else {}
    run = RunReport(replace(QUIET_RUN, **{"history": SAVED} | changes), age_s, list(letters))
    return [
        each.is_problem
        for each in findings(Report(ServiceHealth(aggregators, memory, []), [run], {}, []))
    ]


@pytest.mark.parametrize(
    ("situation", "expected"),
    [
        ({}, []),
        ({"backlog": 1}, [True]),
        ({"unpublished": 1}, [True]),
        ({"workers": [LIVE]}, [True]),
        ({"backlog": 1, "serving": "r"}, []),
        ({"backlog": 1, "serving": "another"}, [True]),
        ({"backlog": 1, "serving": "r", "age_s": 61}, [True]),
        ({"workers": [SILENT]}, [True]),
        ({"workers": [SILENT], "backlog": 1}, [True]),  # Its close may be in the backlog.
        ({"workers": [SILENT], "active_s": LONG_AGO_S}, []),
        ({"workers": [replace(SILENT, guest=True)]}, []),
        ({"refused": 1, "letters": [DeadLetter(NOW - 5, "0", "why")]}, [True]),
        ({"refused": 1, "letters": [DeadLetter(NOW - LONG_AGO_S, "0", "why")]}, [False]),
        ({"history": None}, [False]),
        ({"history": None, "iterations": 0}, []),
        ({"history": replace(SAVED, lag_s=121)}, [True]),
        ({"history": replace(SAVED, fault="the disk is full")}, [True]),
        ({"lost": 1}, [True]),
        ({"lost": 1, "active_s": LONG_AGO_S}, [False]),
        ({"memory": [Memory(89, 100)]}, []),
        ({"memory": [Memory(90, 100)]}, [True]),
        ({"memory": [Memory(90, None)]}, []),
    ],
)
def test_only_what_is_wrong_now_or_lately_is_a_problem(situation, expected):
    assert verdicts(**situation) == expected


def test_a_backlog_is_unhealthy_until_an_aggregator_comes(rig, runfold):
    rig.producer(0, 1).flush(0)
    rig.send()
    status = runfold("status")
    assert status.status == 1 and "no aggregator is serving it" in status.out
    assert runfold("status", "--json").json()["runs"][0]["backlog"] == 2  # A join and a flush.

    aggregator = rig.serve()
    rig.reader().wait(0, 30)
    status = runfold("status", "run")
    assert (status.status, status.out.splitlines()[-1]) == (0, "healthy")
    assert status.row("aggregators")[1] == aggregator.id
    assert status.row("0")[1:3] == ["live", "0"]


def test_dead_letters_are_counted_and_shown_with_their_reasons(rig, runfold):
    with Producer("run", worker=0, world_size=1) as producer:
        producer.flush(0)
    for _ in range(5):
        rig.client.xadd(rig.keys.snapshots, {"data": b"junk"})
    rig.drain()
    reason = rig.dead_letters()[0]
    status = runfold("status")
    assert status.status == 1 and reason in status.out and "and 2 earlier ones" in status.out
    (run,) = runfold("status", "run", "--json").json()["runs"]
    assert (run["refused"], [each["reason"] for each in run["dead_letters"]]) == (5, [reason] * 5)


def test_a_worker_that_stops_beating_is_named(rig, runfold, monkeypatch):
    monkeypatch.setenv("RUNFOLD_HEARTBEAT_S", "1000")
    rig.producer(7).flush(0)
    rig.drain()
    monkeypatch.setenv("RUNFOLD_SILENCE_S", "0.01")
    poll(lambda: "worker 7 went silent" in runfold("status").out)
    assert runfold("runs").row("run")[1] == "stopped"


def test_eviction_is_a_problem_and_no_persistence_is_a_warning(own_server, own_rig, runfold):
    own_server.start()
    status = runfold("status", "--json")
    assert (status.status, status.json()["problems"]) == (0, [])
    assert "appendonly" in status.json()["warnings"][0]

    own_server.client.config_set("maxmemory-policy", "allkeys-lru")
    own_server.client.config_set("maxmemory", 2**30)
    status = runfold("status")
    assert status.status == 1 and "problem: maxmemory-policy is allkeys-lru" in status.out
    assert status.row("memory")[-3:] == ["of", "1.0", "GiB"]


def test_status_works_on_the_server_in_memory(runfold, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with local_server(tmp_path) as server:
        with Producer("run", url=server.url, worker=0, world_size=1) as producer:
            producer.flush(0)
        assert "no aggregator is serving it" in runfold("status", "--url", server.url).out
        runfold("aggregate", "--drain", "--url", server.url)
        status = runfold("status", "--url", server.url)
    assert (status.status, status.row("memory")[1:]) == (0, ["not", "reported"])
