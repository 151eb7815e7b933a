"""The same verdicts in every command, a run's state, and both of them a week later."""

import json
import math
import signal
import socket
import time

import pytest

from runfold import Reader
from runfold.reader.alerts.monitor import Monitor
from runfold.reader.alerts.webhook import payload
from runfold.reader.patterns import Patterns
from runfold.reader.sources.opening import open_source
from support.commands import Command, as_process, in_process, on_terminal, python, read_until
from support.mishaps import HOSTILE, fail, post_readings
from support.servers import poll

WEEK_S = 7 * 86_400
LOGS = """
    import os, sys, time, runfold
    metrics = runfold.Producer(worker=0, world_size=1)
    metrics.log_value("loss", 1)
    metrics.flush(0)
"""


@pytest.fixture
def runfold(capsys):
    return in_process(capsys)


def state(runfold, *flags):
    return runfold("runs", "--json", *flags).json()[0]["state"]


def test_status_has_the_findings_of_why_and_is_unhealthy_for_them(rig, runfold):
    fail(rig, ValueError("no such shard"))
    rig.drain()
    why, status = runfold("why", "run", "--json").json(), runfold("status", "--json")
    (run,) = status.json()["runs"]
    assert run["findings"] == why["findings"] != [] and run["state"] == "failed"
    assert status.status == 1 and "ValueError: no such shard" in status.json()["problems"][0]


def test_a_nan_that_is_over_is_only_a_warning(rig, runfold):
    with rig.producer(0, 1) as producer:
        for iteration, loss in enumerate([1, math.nan, 1]):
            producer.log_value("loss", loss)
            producer.flush(iteration)
    rig.drain()
    status = runfold("status")
    assert status.status == 0 and "warning: run 'run': nonfinite: rank 0" in status.out


def test_the_state_is_that_of_the_first_ending_and_of_the_latest_start(rig, runfold):
    fail(rig, KeyboardInterrupt(), 0, 2)
    fail(rig, RuntimeError("Connection closed by peer"), 1, 2)
    rig.drain()
    assert state(runfold) == "stopped"
    fail(rig, ValueError(), resume_from=-1)
    rig.drain()
    assert state(runfold) == "failed"
    with rig.producer(0, 1, resume_from=0) as producer:
        producer.flush(1)
    rig.drain()
    assert state(runfold) == "finished"


@pytest.mark.parametrize(
    ("ending", "status", "expected", "said"),
    [
        ("raise OSError('no such shard')", 1, "failed", "OSError: no such shard"),
        ("metrics.close(); os._exit(3)", 3, "failed", "the command ended with status 3"),
        ("metrics.close()", 0, "finished", "has 1 iteration"),
    ],
)
def test_run_ends_with_the_findings_and_leaves_the_state(
    rig, runfold, ending, status, expected, said
):
    ran = as_process("run", "--run", "run", "--", *python(f"{LOGS}    {ending}"))
    assert (ran.status, state(runfold)) == (status, expected)
    assert any(said in line for line in ran.err.splitlines() if line.startswith("runfold: "))
    assert runfold("why", "run").status == bool(status)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_command_that_is_told_to_stop_has_not_failed(rig, runfold, number):
    script = python(f"{LOGS}    metrics.drain(); print('ready', flush=True); time.sleep(60)")
    with Command("run", "--run", "run", "--", *script) as command:
        command.wait_for("iteration 0")
        command.finish(number)
    assert state(runfold) == "stopped"


def test_a_failed_command_does_not_count_against_a_rerun_with_its_launch_id(
    rig, runfold, monkeypatch
):
    monkeypatch.setenv("RUNFOLD_LAUNCH", "job")
    as_process("run", "--run", "run", "--", *python(f"{LOGS}    sys.exit(3)"))
    assert state(runfold) == "failed"
    with rig.producer(0, 1, resume_from=0) as producer:
        producer.flush(1)
    rig.drain()
    assert state(runfold) == "finished"


def test_run_says_nothing_of_an_earlier_starts_failure(rig):
    fail(rig, ValueError("of yesterday"))
    rig.drain()
    assert "yesterday" not in as_process("run", "--run", "run", "--", *python(LOGS)).err


def test_tail_names_a_finding_on_a_terminal_and_beside_a_pipe(rig):
    fail(rig, ValueError("no such shard"))
    rig.drain()
    with Command("tail", "run", "--json") as command:
        command.wait_for("runfold: failed  rank 0")
        assert json.loads(command.finish(signal.SIGTERM).out)["loss"] == 1
    with on_terminal("tail", "run") as (_, screen):
        read_until(screen, "failed: rank 0")


def test_an_alert_fires_again_for_each_new_finding(rig):
    rules = rig.settings(alerts=[{"when": "failed"}, {"when": "diverged"}]).alerts
    monitor = Monitor(open_source(rig.settings()), rules, Patterns([]))

    def fired():
        rig.drain()
        (alert,) = poll(lambda: [each for each in monitor.check() if each.state == "firing"])
        return f"{alert.rule} {alert.detail}"

    assert monitor.check() == []
    fail(rig, ValueError("the first"))
    assert "ValueError: the first" in fired()
    fail(rig, OSError("the second"), resume_from=-1)
    assert "OSError: the second" in fired()
    for rank, producer in enumerate(rig.ranks(3, resume_from=0)):
        for iteration in (1, 2):  # It is over before any check.
            producer.log_value("w", (rank, iteration) == (2, 1), reduce="same")
            producer.flush(iteration)
    assert fired().startswith("diverged rank 2 on ")


def test_a_traceback_and_a_host_stay_text(rig, runfold, monkeypatch):
    monitor = Monitor(open_source(rig.settings()), (), Patterns([]))
    monitor.check()
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: HOSTILE)
        fail(rig, ValueError(HOSTILE))
    post_readings(rig, HOSTILE)
    rig.drain()
    shown = HOSTILE.replace("\x1b", "\\x1b")
    for command in (["why", "run"], ["status"], ["status", "run", "--system"]):
        out = runfold(*command).out
        assert shown in out and "\x1b" not in out
    (alert,) = monitor.check()
    text = json.loads(payload(str(alert)))["text"]
    assert "&lt;img src=x&gt;" in text and not {"<", "\x1b"} & set(text)


def test_status_shows_the_hosts_with_the_troubled_one_first(rig, runfold):
    fail(rig, ValueError())
    assert "no system readings" in runfold("status", "run", "--system").out
    post_readings(rig, "a")
    post_readings(rig, "b", throttled=["heat"])
    rig.client.hset(rig.keys.hosts, "junk", b"\xc1")
    out = runfold("status", "run", "--system").out
    assert [line.split()[0] for line in out.splitlines()[2:]] == ["b", "a"]
    assert "GPU 0 is throttled (heat)" in out and "42%" in out
    rows = runfold("status", "run", "--system", "--json").json()["system"]
    assert rows == rig.reader().system() and len(rows) == 6
    assert "needs a run" in runfold("status", "--system").error(2)


def test_a_dead_job_reads_the_same_from_its_history_a_week_later(
    rig, runfold, tmp_path, monkeypatch
):
    history = tmp_path / "history"
    post_readings(rig, "node7")
    with rig.producer(0, 2) as producer:
        producer.log_value("norm", math.nan)
        producer.flush(0)
    fail(rig, ValueError("no such shard"), 1, 2)
    reader = rig.drain(history=history)
    found, readings = reader.findings(), reader.system()
    assert [each.kind for each in found] == ["failed", "nonfinite"] and readings

    assert runfold("mv", "run", "renamed").status == 0
    renamed = Reader("renamed")
    assert (renamed.findings(), renamed.system()) == (found, readings)
    live = runfold("why", "renamed")
    with monkeypatch.context() as patch:
        later = time.time() + WEEK_S
        patch.setattr("time.time", lambda: later)
        saved = Reader("renamed", url=history.as_uri())
        assert (saved.findings(), saved.system()) == (found, readings)
        assert runfold("why", "renamed", "--url", history.as_uri()) == live
        assert state(runfold, "--url", history.as_uri()) == "failed"

    assert runfold("rm", "renamed", "--yes").status == 0
    assert rig.client.keys(f"{rig.keys.prefix}:{{*") == [] and not list(history.glob("run=*"))


def test_history_gets_what_workers_report_after_the_last_result(rig, tmp_path, monkeypatch):
    monkeypatch.setattr("runfold.aggregator.loop._SAVE_REPORTS_EVERY_S", 0.1)
    history = tmp_path / "history"
    rig.serve(history=history, lease_s=0.5, silence_s=2)
    rig.producer(0, 1).flush(0)
    saved = Reader("run", url=history.as_uri())
    poll(lambda: history.exists() and saved.get(0) is not None)
    post_readings(rig, "node7")
    poll(lambda: any(row["host"] == "node7" for row in saved.system()))


def test_readings_come_back_when_redis_has_lost_the_run(rig, tmp_path):
    history = tmp_path / "history"
    post_readings(rig, "node7")
    fail(rig, ValueError())
    rig.drain(history=history)
    rig.close()
    rig.client.delete(*rig.client.keys(f"{rig.keys.prefix}:*"))
    rig = type(rig)(rig.url, rig.client)
    with rig.producer(0, 1, resume_from=0) as producer:
        producer.flush(1)
    for reader in (rig.drain(history=history), Reader("run", url=history.as_uri())):
        assert "node7" in {row["host"] for row in reader.system()} and reader.findings() == []
