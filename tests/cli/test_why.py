"""`runfold why` and `Reader.findings()`, from real Producers."""

import socket
import threading
import time
from contextlib import ExitStack

import pytest

from runfold import Producer
from runfold.aggregator.service.daemon import Aggregator
from runfold.core.stored.keys import aggregators_key, runs_key
from runfold.core.stored.records import Presence
from runfold.core.stored.reports import stamped
from runfold.reader.findings import hung
from support.commands import in_process
from support.servers import poll
from support.situations import BACKWARD, LOADER, full_report


@pytest.fixture
def runfold(capsys):
    return in_process(capsys)


def log_times(producers, iterations, seconds):
    """`seconds(rank, iteration)` gives each timer's value."""
    for iteration in iterations:
        for rank, producer in enumerate(producers):
            for key, value in seconds(rank, iteration).items():
                producer.log_time(key)
                producer.log_value(key, value)
            producer.flush(iteration)


def in_brief(findings):
    return [(each.kind, each.workers, each.since) for each in findings]


def test_a_rank_that_blocks_in_a_timer_is_hung_there(rig, runfold, monkeypatch):
    monkeypatch.setattr(hung, "SHORTEST_HANG_S", 1.0)
    monkeypatch.setenv("RUNFOLD_HEARTBEAT_S", "0.1")
    barrier, mended = threading.Barrier(2), threading.Event()

    def read_shard(is_stuck):
        if is_stuck:
            mended.wait()

    def train(rank, metrics):
        for step in range(15):
            with metrics.log_time("time/data"):
                read_shard((rank, step) == (1, 14))
            barrier.wait()
            metrics.flush(step)

    rig.serve()
    threads = [threading.Thread(target=train, args=each) for each in enumerate(rig.ranks(2))]
    with ExitStack() as stack:
        for thread in threads:
            thread.start()
            stack.callback(thread.join)
        stack.callback(mended.set)
        poll(rig.reader().findings, every_s=0.2)
        said, as_json, in_full = (
            runfold("why", "run", *more) for more in ([], ["--json"], ["--all"])
        )
    [finding] = as_json.json()["findings"]
    line = read_shard.__code__.co_firstlineno + 2
    assert finding.pop("where").endswith(f"test_why.py:{line}), inside time/data")
    assert said.out.split()[:3] == ["hung", "rank", "1"] and "rank 0 waits in wait (" in said.out
    assert "read_shard" in finding.pop("detail") and "  Barrier.wait (threading.py:" in in_full.out
    assert finding == {
        "kind": "hung",
        "workers": ["1"],
        "hosts": [socket.gethostname()],
        "since": 14,
    }
    assert (said.status, as_json.status, as_json.json()["run"]) == (1, 1, "run")


def test_a_healthy_run_has_no_finding_and_a_mistyped_one_is_an_error(rig, runfold):
    log_times(rig.ranks(2), range(10), lambda rank, iteration: {"time/data": 0.1})
    rig.drain()
    assert runfold("why", "run")[:2] == (0, "Nothing is found wrong with run 'run'.\n")
    assert runfold("why", "run", "--json").json() == {"run": "run", "findings": []}
    assert "did you mean 'run'" in runfold("why", "rnu").error()


def test_an_exception_inside_with_is_a_failure_whose_text_stays_text(rig, runfold):
    with pytest.raises(ValueError), Producer("run", worker=0, world_size=1) as metrics:
        for step in range(4):
            metrics.log_value("loss", 1.0)
            if step == 3:
                raise ValueError("[red]\x1b[2J\ud800" + "x" * 100_000 + " the end")
            metrics.flush(step)
    [failed] = rig.drain().findings()
    assert (failed.kind, failed.workers, failed.since) == ("failed", ["0"], 3)
    assert failed.detail.endswith("x the end") and len(failed.detail) < 1_500
    assert "ValueError: [red]\\x1b[2J?xx" in runfold("why", "run", "--all").out
    assert len(runfold("why", "run").out) < 400

    assert runfold("rm", "run", "--yes").status == 0
    assert rig.client.keys(f"{rig.keys.base}*") == []


def test_a_failure_is_of_its_own_attempt_only(rig):
    with pytest.raises(ZeroDivisionError), rig.producer(0, 1) as metrics:
        metrics.flush(0)
        metrics.flush(1 // 0)
    assert in_brief(rig.drain().findings()) == [("failed", ["0"], 1)]
    with rig.producer("other", 1, resume_from=0) as metrics:
        metrics.flush(1)
    assert rig.drain().findings() == []


def test_a_failure_does_not_come_back_when_a_smaller_resume_has_a_backlog(rig):
    with pytest.raises(KeyError), rig.producer(0, 2) as first, rig.producer(1, 2) as second:
        log_times([first, second], range(2), lambda *_: {"time/data": 0.1})
        raise KeyError("lr")
    rig.drain()
    resumed = rig.producer(0, 1, resume_from=0)
    resumed.flush(1)
    reader = rig.drain()
    resumed.flush(2)
    rig.send()
    assert reader.findings() == []


def test_of_two_ranks_the_one_with_the_slow_loader_is_named_and_the_other_waits(rig):
    def seconds(rank, iteration):
        return {"time/data": (0.005, 0.085)[rank], "time/allreduce": (0.081, 0.001)[rank]}

    log_times(rig.ranks(2), range(12), seconds)
    [slow] = rig.drain().findings()
    assert (slow.kind, slow.workers, slow.since, slow.where) == ("slow", ["1"], 0, "time/data")
    assert "17× " in slow.detail and slow.detail.endswith("rank 0 waits in time/allreduce")


def test_a_host_with_half_of_the_ranks_is_named_as_one(rig, monkeypatch):
    producers = []
    for rank in range(8):
        monkeypatch.setattr(socket, "gethostname", lambda rank=rank: f"node{rank // 4}")
        producers.append(rig.producer(rank, 8))
    log_times(producers, range(12), lambda rank, _: {"time/step": 0.25 if rank >= 4 else 0.1})
    [slow] = rig.drain().findings()
    assert (slow.workers, slow.hosts) == (["4", "5", "6", "7"], ["node1"])
    assert slow.detail.startswith("host node1 (ranks 4-7), since iteration 0: 2.5× ")


@pytest.mark.parametrize(("onset", "last"), [(20, 284), (333, 1300)])
def test_slowness_is_dated_and_an_earlier_view_has_the_findings_of_its_time(rig, onset, last):
    def seconds(rank, iteration):
        return {"time/data": 0.1 + rank / 1000 + 0.2 * (rank == 2 and iteration >= onset)}

    log_times(rig.ranks(3), range(last + 1), seconds)
    reader = rig.drain()
    assert in_brief(reader.findings()) == [("slow", ["2"], onset)]
    assert in_brief(reader.findings(50, onset + 60)) == [("slow", ["2"], onset)]
    assert reader.findings(0, 11) == []


def test_the_rank_that_was_killed_first_comes_first(sim):
    senders = sim.ranks(8)
    for iteration in range(284):
        for sender in senders:
            if iteration < 61 or sender is not senders[6]:
                sender.flush(iteration, loss=1.0)
    sim.drain()
    reader, rest = sim.reader(), ["0", "1", "2", "3", "4", "5", "7"]
    assert in_brief(reader.findings()) == [("silent", ["6"], 61), ("silent", rest, 284)]
    assert in_brief(reader.findings(0, 100)) == [("silent", ["6"], 61)]
    assert reader.findings(0, 11) == []


def test_workers_whose_closes_wait_in_a_backlog_are_not_silent(rig, monkeypatch):
    monkeypatch.setenv("RUNFOLD_SILENCE_S", "0.2")
    producers = rig.ranks(2)
    log_times(producers, range(3), lambda *_: {"time/data": 0.1})
    rig.drain()
    for producer in producers:
        producer.close()
    reader, closed_at = rig.reader(), time.monotonic()
    poll(lambda: reader.findings() or time.monotonic() > closed_at + 0.5, every_s=0.1)
    assert reader.findings() == []


def test_a_failure_is_known_before_any_aggregator_has_read_the_run(rig):
    with pytest.raises(KeyError), rig.producer(0, 1):
        raise KeyError("lr")
    assert in_brief(rig.reader().findings()) == [("failed", ["0"], 0)]


def test_workers_are_not_silent_just_after_redis_returns(own_rig, own_server, monkeypatch):
    monkeypatch.setenv("RUNFOLD_SILENCE_S", "1.5")
    monkeypatch.setenv("RUNFOLD_HEARTBEAT_S", "0.1")
    own_server.options += ["--appendonly", "yes", "--appendfsync", "always"]
    own_server.start()
    log_times(own_rig.ranks(4), range(3), lambda *_: {"time/data": 0.1})
    own_rig.send()
    Aggregator(own_rig.settings()).drain()
    own_server.kill()
    time.sleep(2)  # The outage itself.
    own_server.start()
    assert own_rig.reader().findings() == []


def test_an_outage_that_an_aggregator_saw_excuses_only_those_whom_it_cut_off(sim):
    sim.skip(time.time() - 100 - sim.now)
    early, cut_off = sim.ranks(2)
    early.die()
    sim.wait(60)
    cut_off.flush(50, loss=1.0)
    sim.drain()
    for returned_s, expected in ((5, [["0"]]), (20, [["0"], ["1"]])):
        presence = Presence(time.time() + 60, lost=sim.now, returned=time.time() - returned_s)
        sim.client.hset(aggregators_key(sim.keys.prefix), "aggregator", presence.pack())
        assert [each.workers for each in sim.reader().findings()] == expected


def test_many_workers_in_many_places_fit_one_screen(sim, rig, runfold):
    sim.skip(time.time() - sim.now)
    for rank, sender in enumerate(sim.ranks(300)):
        sender.flush(13, loss=1.0)
        frames = BACKWARD if rank % 2 else (LOADER[1]._replace(line=rank),)
        report = full_report(sender.name, f"node{rank}", frames, iteration=13, idle_s=66.0)
        sim.client.hset(sim.keys.reports, rank, stamped(time.time(), report.pack()))
    sim.client.hset(sim.keys.reports, mapping={"junk": b"\xc1", "3": stamped(0, b"\x90")})
    sim.drain()
    sim.client.zadd(runs_key(sim.keys.prefix), {sim.keys.run: 0})
    lines = runfold("why", sim.keys.run).out.splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 120
    assert lines[0].startswith("hung  rank 0 on node0") and lines[-1].endswith("see --all")
