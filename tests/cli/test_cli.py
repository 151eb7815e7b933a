"""The commands that look at runs, delete them and send spools, and how commands fail."""

import math
import socket
import sys
from importlib.metadata import version

import pytest

from runfold import EpochStats, InfoStats, Producer, Reader, TimingStats
from runfold.cli.connection import expect_run
from runfold.cli.display.format import number
from runfold.core.stored.keys import RunKeys, runs_key
from support.commands import in_process, on_terminal, read_until
from support.ports import free_port
from support.servers import poll


@pytest.fixture
def runfold(capsys):
    return in_process(capsys)


def finished_run(rig, name="run", iterations=3, **arguments):
    with Producer(name, worker=0, world_size=1, **arguments) as producer:
        first = arguments.get("resume_from", -1) + 1
        for iteration in range(first, first + iterations):
            producer.log_value("loss", iteration + 100 * first)
            producer.flush(iteration)
    rig.drain()


def keys_of(rig):
    return {key.decode() for key in rig.client.scan_iter(f"{rig.keys.prefix}:{{*")}


def test_show_prints_each_metric_with_its_derived_fields(rig, runfold):
    a, b = rig.ranks(2)
    a.log_values("return", [1, 2, 3, 4], percentiles=[90, 5])
    b.log_value("return", 100, percentiles=[90, 5])
    a.log_value("steps", 1_234_567, reduce="sum")
    a.flush(7), b.flush(7)
    rig.drain()
    shown = runfold("show", "run")
    assert shown.out.splitlines()[0] == "run, iteration 7, complete, 2 of 2 workers"
    assert shown.row("return") == ["return", "3", "p5=1.2", "p90=61.6", "count=5"]
    assert shown.row("steps") == ["steps", "1,234,567"]
    assert runfold("show", "run", 7).out == shown.out


def test_show_names_missing_workers_and_the_senders_of_nan(rig, runfold):
    a, b = rig.producer(0, 3), rig.producer(1, 3)
    a.log_value("loss", 1), b.log_value("loss", math.nan)
    b.log_value("bound", math.inf, reduce="item")
    a.flush(0), b.flush(0)
    rig.drain()
    assert runfold("show", "run").out.splitlines()[:3] == [
        "run, iteration 0, partial, 2 of 3 workers",
        "NaN or inf in bound, loss from worker 1",
        "missing worker 2",
    ]
    result = runfold("show", "run", "--json").json()
    assert [result[name] for name in ("loss", "loss:nan", "bound")] == [1, 1, "inf"]
    assert (result[":status"], result[":missing"]) == ("partial", ["2"])


def test_users_text_is_neither_markup_nor_an_escape_code(rig, runfold):
    rig.run = "[bold]:smile:[/x]"
    producer = rig.producer("[/w]", 1)
    producer.log_value("[red]key[/]", "\x1b[2Jtwo\nlines", reduce="item")
    producer.flush(0)
    rig.drain()
    assert runfold("show", rig.run).row("[red]key[/]")[1] == r"\x1b[2Jtwo\nlines"
    assert runfold("runs").row(rig.run)
    assert runfold("status", rig.run).row("[/w]")


def test_show_prints_an_epoch_report_beside_other_metrics(rig, runfold):
    timing = TimingStats(**dict.fromkeys(TimingStats.model_fields, 2.0))
    counters = ("gradient_step", "train_step", "train_episode", "test_step", "test_episode")
    info = InfoStats(**dict.fromkeys(counters, 1), best_reward=9, best_reward_std=1, timing=timing)
    producer = rig.producer(0, 1)
    producer.log_stats(EpochStats(epoch=4, info_stat=info))
    producer.log_value("loss", 0.5)
    producer.flush(4)
    rig.drain()
    shown = runfold("show", "run")
    assert shown.row("Epoch") == ["Epoch", "4"] and shown.row("loss")[1] == "0.5"
    assert "9 ± 1" in shown.out and "info_stat/" not in shown.out


def test_show_reads_an_earlier_attempt(rig, runfold):
    finished_run(rig)
    finished_run(rig, iterations=1, resume_from=0)
    assert runfold("show", "run", 1, "--json").json()["loss"] == 101
    assert runfold("show", "run", 1, "--attempt", 0, "--json").json()["loss"] == 1
    assert runfold("show", "run", "--attempt", 0, "--json").json()[":iteration"] == 2
    assert "attempts 0 to 1" in runfold("show", "run", "--attempt", 2).error()
    assert "results go from 0 to 1" in runfold("show", "run", 2).error()


def test_show_says_when_snapshots_wait_for_an_aggregator_and_a_drain_publishes_them(rig, runfold):
    rig.producer(0, 2).flush(0)
    rig.send()
    assert "`runfold aggregate`" in runfold("show", "run").error()
    assert runfold("runs", "--json").json()[0]["state"] == "waiting"
    assert runfold("aggregate", "--drain").status == 0
    assert runfold("show", "run", "--json").json()[":missing"] == ["1"]


@pytest.mark.parametrize("command", ["show", "status", "rm"])
@pytest.mark.parametrize("typed", ["ppo-cartpol", "PPO-CARTPOLE ", "cart"])
def test_a_mistyped_run_name_lists_the_near_ones(rig, runfold, command, typed):
    rig.client.zadd(runs_key(rig.keys.prefix), {"ppo-cartpole": 1, "llama": 1})
    assert runfold(command, typed).error().endswith("did you mean 'ppo-cartpole'?\n")


def test_runs_lists_each_with_its_progress(rig, runfold):
    assert "no runs" in runfold("runs").out and runfold("runs", "--json").json() == []
    finished_run(rig, "old")
    rig.producer(0, 1).flush(5)
    rig.drain()
    listed = runfold("runs")
    assert listed.row("old")[:4] == ["old", "finished", "3", "2"]
    states = [(run["run"], run["state"], run["latest"]) for run in runfold("runs", "--json").json()]
    assert states == [("run", "running", 5), ("old", "finished", 2)]


def test_a_run_of_a_later_layout_is_named_and_hides_no_other(rig, runfold):
    finished_run(rig, "future"), finished_run(rig)
    rig.client.hset(RunKeys(rig.keys.prefix, "future").meta, "layout", 99)
    listed = runfold("runs")
    assert (listed.row("future")[1], listed.row("run")[1]) == ("unreadable", "finished")
    assert "upgrade runfold" in runfold("show", "future").error()
    assert "upgrade runfold" in runfold("status", "--json").json()["problems"][0]


@pytest.mark.parametrize("name", ["a*", "a?", "[ab]b", "a\\b", "a"])
def test_rm_deletes_all_of_one_run_and_nothing_of_another(rig, runfold, name):
    finished_run(rig, "ab")
    others = keys_of(rig)
    finished_run(rig, name)
    finished_run(rig, name, resume_from=0)
    assert any(key.endswith(":shelf") for key in keys_of(rig))
    count = len(keys_of(rig) - others)
    assert runfold("rm", name, "--json").json() == {"run": name, "keys_deleted": count}
    assert keys_of(rig) == others
    assert [run["run"] for run in runfold("runs", "--json").json()] == ["ab"]


def test_rm_refuses_a_run_with_live_workers_unless_forced(rig, runfold):
    rig.producer(0, 1).flush(0)
    rig.send()
    assert "--force" in runfold("rm", "run").error()  # Before any aggregator has met the worker.
    rig.drain()
    assert "--force" in runfold("rm", "run").error()
    assert rig.reader().get(0) is not None
    assert runfold("rm", "run", "--force").out == "Deleted run run.\n"


def test_an_aggregator_with_an_open_window_does_not_write_a_deleted_run_back(rig, runfold):
    aggregator = rig.serve()
    with Producer("run", worker=0, world_size=2) as producer:
        producer.flush(0)
    poll(lambda: rig.client.scard(rig.keys.waiting))
    assert runfold("rm", "run", "--force").status == 0
    poll(lambda: not aggregator.counts()["runs"])
    aggregator.stop()
    assert keys_of(rig) == set()


def spool_a_flush(iteration=0):
    producer = Producer("run", url=f"redis://127.0.0.1:{free_port()}", worker=0, world_size=1)
    producer.log_value("steps", 5, reduce="sum")
    producer.flush(iteration)
    assert producer.drain(30) and producer.close(timeout=0.5).spooled == 1


def test_sync_sends_what_was_left_with_no_aggregator_running(rig, runfold):
    spool_a_flush()
    assert "`runfold sync`" in poll(lambda: runfold("status", "--json").json()["warnings"])[0]
    synced = runfold("sync", "--json")
    assert (synced.status, [each["sent"] for each in synced.json()]) == (0, [1])
    assert Reader("run").get(0)["steps"] == 5
    assert "no spool files" in runfold("sync").out


def test_sync_keeps_a_file_that_it_cannot_send_and_fails(rig, runfold):
    rig.settings().spool_dir.mkdir(parents=True)
    junk = rig.settings().spool_dir / "junk.spool"
    junk.write_bytes(b"junk")
    synced = runfold("sync")
    assert "kept 1 spool file" in synced.error() and "kept junk.spool: unreadable" in synced.out
    assert junk.exists()


def test_sync_needs_no_server_when_there_is_nothing_to_send(runfold):
    assert runfold("sync", "--json")[:2] == (0, "[]\n")


@pytest.mark.parametrize(
    "command", [["runs"], ["show", "x"], ["status"], ["rm", "x"], ["aggregate", "--drain"]]
)
def test_a_server_that_is_down_gets_two_lines_without_the_password(runfold, command):
    port = free_port()
    error = runfold(*command, "--url", f"redis://me:hunter2@127.0.0.1:{port}/0").error()
    assert f"Redis at redis://127.0.0.1:{port}/0 can't be reached" in error
    assert "`runfold up`" in error and "hunter2" not in error


def test_a_wrong_password_is_named_as_the_cause_and_not_shown(rig, runfold):
    error = runfold("runs", "--url", rig.url.replace("//", "//nobody:hunter2@")).error()
    assert "refuses the user name or password" in error and "hunter2" not in error


def test_a_database_or_a_certificate_that_is_not_there_is_named(rig, runfold):
    beyond = rig.url.removesuffix("/0") + "/99"
    assert "has no such database" in runfold("runs", "--url", beyond).error()
    secure = rig.url.replace("redis:", "rediss:") + "?ssl_ca_certs=missing.pem"
    assert "missing.pem, which does not exist" in runfold("runs", "--url", secure).error()


def test_a_server_that_never_answers_is_given_up_on(runfold, monkeypatch):
    monkeypatch.setenv("RUNFOLD_TIMEOUT_S", "0.1")
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        url = f"redis://127.0.0.1:{deaf.getsockname()[1]}"
        assert "does not answer" in runfold("status", "--url", url).error()


@pytest.mark.parametrize(
    "url", ["redis://:hunter2@host.invalid", "redis://host.invalid?password=hunter2"]
)
def test_a_url_in_the_wrong_place_is_not_echoed_with_its_password(rig, runfold, url):
    for arguments in (["runs", url], ["show", url], [url], ["runs", "--config", url]):
        failed = runfold(*arguments)
        assert failed.status and "hunter2" not in failed.out + failed.err


def test_a_url_that_is_waited_for_as_a_run_is_not_echoed_with_its_password(rig, capsys):
    expect_run(rig.settings(), "redis://:hunter2@host.invalid")
    assert "no run 'redis://***@host.invalid'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["show"], 2, "runfold show --help"),
        (["show", "run", "last"], 2, "integer"),
        (["run"], 2, "runfold run --help"),
        (["show", "a{b}"], 1, "brace"),
        (["show", ""], 1, "empty"),
        (["run", "--run", "a{b}", "--", "true"], 1, "brace"),
        (["runs", "--url", "localhost:1"], 1, "redis://"),
        (["runs", "--config", "absent.toml"], 1, "absent.toml"),
        (["aggregate", "--deadline", "0"], 1, "deadline"),
        (["up", "--redis-port", "1"], 1, "--redis-port"),
    ],
)
def test_a_mistake_gets_a_line_or_two(rig, runfold, arguments, status, said):
    assert said in runfold(*arguments).error(status)


def test_a_missing_extra_says_what_to_install(runfold, monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    assert "pip install 'runfold[prometheus]'" in runfold("aggregate", "--metrics-port", 0).error()


def test_help_lists_every_command_and_version_is_the_packages(runfold):
    helped = runfold()
    for (
        command
    ) in "run up aggregate runs show tail status export dashboard alert sync mv rm".split():  # noqa: SIM905
        assert helped.row(command) and "--url" in runfold(command, "--help").out
    assert runfold("--version")[:2] == (0, f"runfold {version('runfold')}\n")


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (2**53, "9,007,199,254,740,992"),
        (1e6, "1,000,000"),
        (1234567.8, "1,234,568"),
        (1234.5678, "1,234.57"),
        (1 / 3, "0.333333"),
        (3e-7, "3e-07"),
        (1e300, "1e+300"),
        (-math.inf, "-inf"),
        (math.nan, "nan"),
    ],
)
def test_numbers_are_readable(value, text):
    assert number(value) == text


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("export run --to csv --out out --settle 5", "--settle does nothing without --follow"),
        ("aggregate --metrics-host 127.0.0.1", "does nothing without --metrics-port"),
        ("aggregate --drain --metrics-host 127.0.0.1", "does nothing without --metrics-port"),
    ],
)
def test_a_flag_without_the_one_that_it_belongs_to_is_refused(runfold, arguments, said):
    assert said in runfold(*arguments.split()).error(status=2)


@pytest.mark.parametrize("arguments", ["aggregate --drain --deadline 3", "alert --test --json"])
def test_a_flag_that_the_mode_has_no_use_for_gets_a_warning(rig, runfold, arguments):
    assert "ignored" in runfold(*arguments.split()).err
    assert "ignored" not in runfold(*arguments.split()[:2]).err


def test_the_live_table_says_that_it_has_no_use_for_lines(rig, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    with on_terminal("tail", "run", "-n", "3") as (_, screen):
        assert "--lines is ignored" in read_until(screen, "waiting for the first result")
