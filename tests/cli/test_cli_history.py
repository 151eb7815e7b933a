"""The reading commands on a history, and with no URL after the local server has stopped."""

import json
import signal
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import pyarrow.parquet as pq
import pytest

from runfold import Producer, Reader, local, runs
from runfold.aggregator.local import server as local_servers
from support.commands import Command, as_process, in_process, python
from support.delivery import flush_numbers
from support.histories import Mount, folder_of
from support.ports import free_port
from support.saved_runs import play_two_attempts
from support.servers import poll
from support.watchers import log_items


@pytest.fixture
def runfold(capsys):
    return in_process(capsys)


@pytest.fixture
def history(tmp_path):
    return tmp_path / "my history"


@pytest.fixture
def starts(monkeypatch):
    """The local servers that this process starts, with no URL set."""
    started, start = [], local_servers._start
    monkeypatch.delenv("RUNFOLD_URL")
    monkeypatch.setattr(local_servers, "_start", lambda *a: started.append(a) or start(*a))
    return started


def finish(run, url, iterations=2):
    with Producer(run, url=url, worker=0, world_size=1) as producer:
        flush_numbers(producer, range(iterations))


def test_each_command_prints_the_same_from_files_as_from_redis(rig, runfold, history):
    play_two_attempts(rig, history=history)
    commands = [
        ("runs", "--json"),
        ("show", "run"),
        ("show", "run", 3, "--json"),
        ("show", "run", 11, "--attempt", 0, "--by-worker"),
        ("show", "run", 6, "--by-worker", "--json"),
        ("show", "run", 99),
        ("show", "run", "--attempt", 2),
    ]
    for words in commands:
        assert runfold(*words, "--url", history.as_uri()) == runfold(*words)
    for form, attempt in [("csv", 0), ("jsonl", 1), ("parquet", 0), ("parquet", 1)]:
        words = "export", "run", "--to", form, "--attempt", attempt, "--out"
        assert not runfold(*words, "a").status
        assert not runfold(*words, "b", "--url", history.as_uri()).status
        read = (
            Path.read_bytes if form != "parquet" else lambda p: repr(pq.read_table(p).to_pydict())
        )
        assert read(Path("a")) == read(Path("b"))


def test_a_url_that_leads_to_no_history_is_an_error_and_no_empty_run(rig, runfold, history):
    flush_numbers(rig.producer(0, 1), [0])
    rig.drain(history=history)
    own = folder_of(rig.settings(history=history), "run")
    for folder, cause in ((own, "is one run's folder"), (history / "typo", "is missing")):
        assert cause in runfold("runs", "--url", folder.as_uri()).err
        with pytest.raises(OSError, match=cause):
            list(Reader("run", url=folder.as_uri()).history())


@pytest.mark.parametrize("to", ["csv", "parquet"])
def test_an_export_of_a_cut_history_leaves_the_last_one_alone(rig, runfold, history, to):
    flush_numbers(rig.producer(0, 1), range(3))
    rig.drain(history=history)
    words = "export", "run", "--to", to, "--out", "out", "--url", history.as_uri()
    assert not runfold(*words).status
    before = Path("out").read_bytes()
    next(history.rglob("results/*.parquet")).write_bytes(b"PAR1")
    assert "is cut or damaged" in runfold(*words).error()
    assert Path("out").read_bytes() == before


def test_show_by_worker_has_a_column_for_each_worker(rig, runfold):
    for rank, producer in enumerate(rig.ranks(2)):
        producer.log_value("loss", rank + 0.5)
        log_items(producer, [{"[b]note": "hi"} if rank else {}])
    rig.drain()
    shown = runfold("show", "run", "--by-worker")
    assert shown.row("metric") == ["metric", "value", "worker", "0", "worker", "1"]
    assert (shown.row("loss"), shown.row("[b]note")[1:]) == (
        ["loss", "1", "0.5", "1.5"],
        ["hi"] * 2,
    )
    assert runfold("show", "run", 0, "--by-worker", "--json").json() == {
        "run": "run",
        "iteration": 0,
        "by_worker": {"[b]note": {"1": "hi"}, "loss": {"0": 0.5, "1": 1.5}},
        "only_extremes": [],
    }
    log_items(producer, [{"x": 1}], start=1)
    rig.drain(seal_bytes=1)
    assert "is sealed, and no history has" in runfold("show", "run", 0, "--by-worker").error()


def test_show_by_worker_says_when_it_has_only_the_extremes(simulate, runfold, history):
    sim = simulate(history=history)
    for rank, sender in enumerate(sim.ranks(70)):
        sender.flush(0, loss=rank)
    sim.drain()
    assert sim.save() is None
    words = "show", sim.keys.run, "--by-worker", "--url"
    shown = runfold(*words, history.as_uri())
    assert "workers are left out of loss" in shown.out
    assert shown.row("loss")[8:12] == ["6=6", "7=7", "62=62", "63=63"]
    assert runfold(*words, history.as_uri(), "--json").json()["only_extremes"] == ["loss"]


def test_status_warns_of_no_history_and_shows_a_writers_fault(rig, runfold, tmp_path):
    mount, producer = Mount(tmp_path / "disk"), rig.producer(0, 1)
    flush_numbers(producer, [0])
    rig.drain()
    assert "there is no history" in runfold("status", "--json").json()["warnings"][0]
    rig.drain(history=mount.history)
    rig.serve(history=mount.history, lease_s=0.5)
    said = runfold("status", "--json").json()
    assert (said["healthy"], said["warnings"]) == (True, [])
    assert said["runs"][0]["history"]["url"] == mount.history.as_uri()
    with mount.away():
        flush_numbers(producer, [1])
        said = poll(lambda: (own := runfold("status", "--json").json())["problems"] and own)
    assert f"behind: {mount.history}" in said["problems"][0]
    assert 0 < said["runs"][0]["history"]["lag_s"] < 100


def test_status_of_files_asks_for_no_aggregator_and_calls_no_live_worker_silent(
    rig, runfold, history, monkeypatch
):
    flush_numbers(rig.producer(0, 1), [0])
    rig.drain(history=history)
    later = rig.reader().get(0).time + 60
    monkeypatch.setattr("time.time", lambda: later)
    said = runfold("status", "--url", history.as_uri())
    assert (said.status, said.row("run")[1]) == (0, "running")


def test_a_damaged_run_is_named_and_hides_no_other(rig, runfold, history):
    for name in ("good", "bad"):
        finish(name, rig.url)
    rig.drain(history=history)
    folder = folder_of(rig.settings(history=history), "bad")
    (file,), url = (folder / "results").iterdir(), history.as_uri()
    file.write_bytes(file.read_bytes()[:-1])
    for form in ("csv", "parquet"):
        said = runfold("export", "bad", "--to", form, "--out", "out", "--url", url).error()
        assert said.startswith(f"runfold: {file} is cut or damaged")
    (folder / "run.json").write_text("{")
    listed = {each["run"]: each for each in runfold("runs", "--json", "--url", url).json()}
    assert listed["good"]["state"] == "finished"
    assert f"{folder}/run.json is cut or damaged" in listed["bad"]["error"]
    assert "did you mean 'good'" in runfold("show", "god", "--url", url).error()
    assert f"{history}/typo is missing" in runfold("runs", "--url", f"{url}/typo").error()


@pytest.mark.parametrize(
    "words",
    [
        ("aggregate",),
        ("aggregate", "--drain"),
        ("up", "--port", 0),
        ("sync", "-f"),
        ("run", "true"),
    ],
)
def test_a_command_that_needs_a_server_refuses_a_history(runfold, tmp_path, words):
    said = runfold(words[0], "--url", tmp_path.as_uri(), *words[1:]).error()
    assert "can only be read; this needs a server" in said


def test_tail_alert_and_the_dashboard_follow_a_folder(rig, history):
    producer, url = rig.producer(0, 1), history.as_uri()
    flush_numbers(producer, [0])
    rig.drain(history=history)
    with (
        Command("tail", "run", "--url", url) as tail,
        Command("alert", "--url", url) as alert,
        Command("dashboard", "--port", 0, "--json", "--url", url) as dashboard,
    ):
        tail.wait_for("iteration 0 complete")
        alert.wait_for("watching all runs on the history in")
        page = json.loads(dashboard.wait_for("}\n"))["url"]
        producer.log_value("loss", float("nan"))
        producer.flush(1)
        rig.drain(history=history)
        tail.wait_for("iteration 1 complete")
        alert.wait_for("NaN")
        assert 'latest_iteration{run="run"} 1' in httpx.get(f"{page}metrics", trust_env=False).text
        assert tail.finish(signal.SIGTERM).out.count("iteration 0") == 1


def test_reading_a_finished_local_run_starts_no_server(redis_binary, runfold, starts, tmp_path):
    with local(tmp_path / "state/runfold/server") as url:
        finish("run", url)
    starts.clear()
    assert runfold("show", "run", "--json").json()["x"] == 2
    assert [each["state"] for each in runfold("runs", "--json").json()] == ["finished"]
    assert not runfold("export", "run", "--to", "csv", "--out", "out.csv").status
    assert not runfold("status").status
    assert "did you mean 'run'" in runfold("show", "rum").error()
    assert starts == []


def test_an_edit_of_a_local_run_shows_with_no_server_in_commands_and_in_python(
    redis_binary, runfold, starts, tmp_path, monkeypatch
):
    monkeypatch.setattr("runfold.config.settings.DEFAULT_URL", f"redis://127.0.0.1:{free_port()}")
    with local(tmp_path / "state/runfold/server") as url:
        finish("run", url)
    assert not runfold("edit", "run", "--tag", "kept").status
    starts.clear()
    ranked = runfold("compare", "*", "--tag", "kept", "--key", "x", "--max", "--json").json()
    assert (ranked["rows"][0]["mean"], starts) == (2, [])
    assert [run.name for run in runs(tag="kept")] == ["run"]


def test_a_local_run_whose_folder_was_moved_away_is_read_from_the_server(
    redis_binary, runfold, starts, tmp_path
):
    folder = tmp_path / "state/runfold/server"
    with local(folder) as url:
        finish("run", url)
    next(folder.rglob("run=run")).rename(tmp_path / "to mail")
    assert runfold("show", "run", "--json").json()["x"] == 2
    assert len(runfold("runs", "--json").json()) == 1


def test_tail_and_the_dashboard_start_no_server_and_the_dashboard_joins_one_that_starts(
    redis_binary, starts, tmp_path
):
    def place():
        with (
            suppress(httpx.TransportError),
            httpx.stream("GET", f"{page}api/events", trust_env=False) as events,
        ):
            lines = (each[5:] for each in events.iter_lines() if each.startswith("data:"))
            return json.loads(next(lines, "{}")).get("server")

    folder = tmp_path / "state/runfold/server"
    with local(folder) as url:
        finish("run", url)
    with Command("tail", "run") as tail, Command("dashboard", "--port", 0, "--json") as dashboard:
        tail.wait_for("iteration 1 complete")
        page = json.loads(dashboard.wait_for("}\n"))["url"]
        assert (place(), local_servers.is_running(folder)) == (str(folder / "history"), False)
        with local(folder) as url:
            poll(lambda: place() == url, 60)
            assert dashboard.finish(signal.SIGTERM).status == 0


def test_a_local_run_that_history_lacks_is_read_from_the_server(
    redis_binary, runfold, starts, tmp_path
):
    folder = tmp_path / "state/runfold/server"
    with local(folder) as url:
        finish("saved", url)
    with local_servers.local_server(folder) as server:  # With no aggregator.
        finish("waiting", server.url)
    starts.clear()
    assert (runfold("show", "saved").status, starts) == (0, [])
    listed = {each["run"]: each["state"] for each in runfold("runs", "--json").json()}
    assert (listed, len(starts)) == ({"saved": "finished", "waiting": "waiting"}, 1)


@pytest.mark.parametrize(("ending", "state"), [("", "finished"), ("os._exit(3)", "failed")])
def test_with_no_redis_installed_a_run_is_there_afterwards(
    runfold, starts, monkeypatch, ending, state
):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent))
    job = f"""
        import os, runfold
        metrics = runfold.Producer()
        metrics.log_value("return", 21.5)
        metrics.flush(0)
        runfold.Reader("demo").wait(0, 60)
        {ending}
        """
    ran = as_process("run", "--run", "demo", "--", *python(job))
    assert "stand-in" in ran.err and "runfold show demo" in ran.err
    assert runfold("show", "demo").row("return")[:2] == ["return", "21.5"]
    assert (runfold("runs").row("demo")[1], starts) == (state, [])
