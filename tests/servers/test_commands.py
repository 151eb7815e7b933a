"""The commands as real processes: terminals, signals, kills, outages and a Cluster."""

import json
import os
import re
import signal
import socket
import subprocess
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

from runfold import Producer, Reader
from runfold.aggregator.local.server import local_server
from runfold.config.settings import load_settings
from support.commands import Command, as_process, in_process, on_terminal, python, read_until
from support.ports import free_port
from support.servers import poll
from support.topologies import Cluster

ONE_FLUSH = """
    import runfold
    with runfold.Producer(worker=0, world_size=1) as metrics:
        metrics.log_value("loss", 0.25)
        metrics.flush(0)
    raise SystemExit(3)
"""


@pytest.fixture
def no_url(redis_binary, monkeypatch):
    """The folder has data already, so no command falls back to the default address."""
    monkeypatch.delenv("RUNFOLD_URL")
    with local_server(load_settings().data_dir):
        pass


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def fetch(url):
    with build_opener(ProxyHandler({})).open(url, timeout=30) as response:
        return response.read().decode()


def test_ctrl_c_reaches_the_command_once_and_spares_the_server_for_the_drain(no_url, capsys):
    job = python("""
        import os, signal, runfold
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGUSR1])
        print("ready", flush=True)
        signal.sigwait([signal.SIGINT])
        print("interrupted", flush=True)
        # Sent after the Ctrl-C, this comes back after any copy of it.
        os.kill(os.getppid(), signal.SIGUSR1)
        signal.sigwait([signal.SIGUSR1])
        with runfold.Producer(worker=0, world_size=2) as metrics:
            metrics.log_value("interrupts", 1 + (signal.SIGINT in signal.sigpending()))
        raise SystemExit(130)
    """)
    with on_terminal("run", "--run", "r", "--", *job) as (command, screen):
        read_until(screen, "ready")
        # Held still, so that a copy could not merge with the terminal's own signal.
        command.process.send_signal(signal.SIGSTOP)
        screen.write(b"\x03")
        read_until(screen, "interrupted")
        command.process.send_signal(signal.SIGCONT)
        read_until(screen, "runfold dashboard")
        assert command.finish().status == 130
    assert in_process(capsys)("show", "r", "--json").json()["interrupts"] == 1


def test_the_command_keeps_the_terminal_and_results_come_while_it_runs(rig):
    job = python("""
        import sys, runfold
        metrics = runfold.Producer(worker=0, world_size=1)
        print("half a line", end="", flush=True)
        metrics.log_value("terminals", sys.stdin.isatty() + sys.stdout.isatty())
        metrics.flush(0)
        raise SystemExit(int(input()))
    """)
    with on_terminal("run", "--", *job) as (command, screen):
        read_until(screen, "half a line")
        assert "terminals 2" in re.sub(r"\x1b\[[\d;]*m", "", read_until(screen, "\n"))
        screen.write(b"7\n")
        read_until(screen, "runfold dashboard")
        assert command.finish().status == 7


def test_killing_run_stops_its_server_and_not_the_training(no_url):
    job = python("""
        import os, pathlib, time
        print("ready", flush=True)
        while not pathlib.Path("go").exists():
            time.sleep(0.01)
        pathlib.Path("trained").touch()
    """)
    with Command("run", "--", *job) as command:
        port = int(re.search(r":(\d+)/0", command.wait_for("ready"))[1])
        assert is_listening(port)
        command.finish(signal.SIGKILL)
        poll(lambda: not is_listening(port))
        Path("go").touch()
        poll(Path("trained").exists)


def test_run_trains_through_an_outage_and_sync_then_delivers(own_server, own_rig, capsys):
    ran = as_process("run", "--run", "run", "--", *python(ONE_FLUSH))
    assert ran.status == 3 and "`runfold sync`" in ran.err and "Traceback" not in ran.err
    own_server.start()
    assert in_process(capsys)("sync").status == 0
    assert own_rig.reader().get(0)["loss"] == 0.25


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_a_closed_pipe_changes_neither_the_results_nor_the_status(rig, stream):
    reading, writing = os.pipe()
    os.close(reading)
    flags = ["--json"] if stream == "stdout" else []
    ran = as_process("run", "--run", "run", *flags, *python(ONE_FLUSH), **{stream: writing})
    shown = as_process("show", "run", stdout=writing)
    os.close(writing)
    assert ran.status == 3 and rig.reader().get(0)["loss"] == 0.25
    assert shown.err == ""


def test_a_worker_that_crashed_under_run_does_not_count_as_live(rig, capsys):
    job = python("""
        import os, runfold
        metrics = runfold.Producer()
        metrics.flush(0)
        metrics.drain(30)
        os.kill(os.getpid(), 9)
    """)
    assert as_process("run", "--run", "run", *job).status == 137
    runfold = in_process(capsys)
    assert runfold("runs").row("run")[1] == "failed" and runfold("rm", "run").status == 0


@pytest.mark.parametrize(
    ("command", "status", "remedy"),
    [
        ("absent", 127, "goes last"),
        ("./train.py", 126, "python ./train.py"),
        ("sh x", 127, "quotes"),
    ],
)
def test_a_command_that_cannot_start_gets_the_shells_status(rig, command, status, remedy):
    Path("train.py").touch()
    ran = as_process("run", "--", command)
    assert ran.status == status and remedy in ran.err.splitlines()[-1]


def test_up_serves_a_dashboard_shares_its_server_and_drains_when_stopped(no_url, capsys):
    runfold, port = in_process(capsys), free_port()
    url = f"redis://127.0.0.1:{port}/0"
    with Command("up", "--redis-port", port, "--port", 0, "--json") as up:
        said = up.wait_for('"dashboard"')
        assert f"export RUNFOLD_URL={url}" in said
        assert "<html" in fetch(json.loads(said.partition("\n")[0])["dashboard"])
        assert url in as_process("run", "--run", "whole", *python(ONE_FLUSH)).err
        with Producer("half", url=url, worker=0, world_size=2) as metrics:
            metrics.log_value("loss", 2)
        assert runfold("status", "--json").json()["server"] == url
        stopped = up.finish(signal.SIGTERM)
    assert stopped.status == 0 and "Traceback" not in stopped.err and not is_listening(port)
    assert runfold("show", "half", "--json").json()["loss"] == 2
    assert runfold("show", "whole", "--json").json()["loss"] == 0.25


def test_up_without_the_dashboards_extra_serves_the_rest(rig, monkeypatch):
    Path("sitecustomize.py").write_text("import sys; sys.modules['uvicorn'] = None")
    monkeypatch.setenv("PYTHONPATH", os.getcwd())
    with Command("up", "--port", 0) as up:
        up.wait_for("pip install 'runfold[dashboard]'")
        rig.producer(0, 1).flush(0)
        assert rig.reader().wait(0, 30).status == "complete"
        assert up.finish(signal.SIGHUP).status == 0


def test_aggregate_outwaits_a_server_that_is_down_and_stops_on_ctrl_c(own_server, own_rig):
    port = free_port()
    url = own_server.url.replace("//", "//default:hunter2@")
    with on_terminal("aggregate", "--url", url, "--metrics-port", port) as (command, screen):
        said = read_until(screen, "trying again")
        assert fetch(f"http://127.0.0.1:{port}/healthz") == "ok\n"
        own_server.start()
        own_rig.producer(0, 1).flush(0)
        own_rig.reader().wait(0, 30)
        screen.write(b"\x03")
        said += read_until(screen, "stopped")
        assert command.finish().status == 0 and "hunter2" not in said


@pytest.mark.parametrize(("answer", "status"), [("n", 1), ("y", 0)])
def test_rm_asks_on_a_terminal(rig, answer, status):
    with rig.producer(0, 1) as producer:
        producer.flush(0)
    reader = rig.drain()
    with on_terminal("rm", "run") as (command, screen):
        read_until(screen, "and its 1 iteration")
        screen.write(f"{answer}\n".encode())
        assert command.finish().status == status
    assert (reader.get(0) is None) == (answer == "y")


def test_any_key_prints_in_an_ascii_locale(rig, monkeypatch):
    with rig.producer(0, 1) as producer:
        producer.log_value("损失", 1)
    rig.drain()
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    shown = as_process("show", "run", stdin=subprocess.DEVNULL)
    assert shown.status == 0 and r"\u635f\u5931" in shown.out


def test_the_commands_work_on_a_cluster(redis_binary, tmp_path, monkeypatch, capsys):
    runfold, names = in_process(capsys), ["a", "b", "c*"]
    with Cluster(tmp_path) as cluster:
        monkeypatch.setenv("RUNFOLD_URL", cluster.url)
        for name in names:
            assert as_process("run", "--run", name, *python(ONE_FLUSH)).status == 3
            assert Reader(name).get(0)["loss"] == 0.25
        status = runfold("status", "--json").json()
        assert (len(status["memory"]), len(status["runs"])) == (3, 3)
        assert [run["state"] for run in status["runs"]] == ["failed"] * 3  # By their status of 3.
        for name in names:
            assert runfold("rm", name).status == 0
        assert [key for node in cluster.nodes[:3] for key in node.client.keys("*{*")] == []
