"""`runfold run` and `runfold aggregate` as real processes. More are in `servers/`."""

import json
import math
import signal
import subprocess
from contextlib import closing
from pathlib import Path

from runfold import Producer
from runfold.cli.display.progress import JsonView, LinesView, LiveResults
from runfold.config.settings import load_settings
from runfold.core.result import Result
from runfold.core.stored.keys import aggregators_key
from runfold.reader.patterns import Patterns
from runfold.reader.sources.opening import open_source
from support.commands import Command, as_process, in_process, python
from support.ports import free_port

# Rank 1 never comes, so only the drain publishes this.
HALF_A_JOB = """
    import sys, runfold
    with runfold.Producer(worker=0, world_size=2) as metrics:
        metrics.log_value("loss", 0.25)
        metrics.flush(0)
    print("the job's own output")
    sys.exit(3)
"""


def test_run_drains_passes_the_status_on_and_leaves_its_run_to_be_found(
    redis_binary, monkeypatch, capsys
):
    monkeypatch.delenv("RUNFOLD_URL")
    ran = as_process("run", "--run", "my run", "-k", "loss", "-k", "lr", "--", *python(HALF_A_JOB))
    assert (ran.status, ran.out) == (3, "the job's own output\n")
    assert "loss 0.25  missing worker 1" in ran.err and "runfold show 'my run'" in ran.err
    assert "no key matches lr\n" in ran.err
    assert (load_settings().data_dir / "appendonlydir").exists()
    assert in_process(capsys)("show", "my run", "--json").json()["loss"] == 0.25


def test_run_works_with_no_redis_installed_and_says_so_once(monkeypatch, tmp_path):
    monkeypatch.delenv("RUNFOLD_URL")
    monkeypatch.setenv("PATH", str(tmp_path))
    ran = as_process("run", "--json", *python(HALF_A_JOB))
    assert (ran.status, ran.json()["loss"]) == (3, 0.25)
    assert ran.err.count("in memory") == 1 and "runfold show" in ran.err


def test_run_serves_shows_and_names_each_run_that_the_script_names(rig):
    sweep = python("""
        import runfold
        for trial in range(9):
            with runfold.Producer(f"trial {trial}") as metrics:
                metrics.log_value("loss", trial)
                metrics.flush(0)
    """)
    ran = as_process("run", "--json", "--", *sweep)
    shown = [(each[":run"], each["loss"]) for each in map(json.loads, ran.out.splitlines())]
    assert sorted(shown) == [(f"trial {trial}", trial) for trial in range(9)]
    assert all(f"run trial {trial} has 1 iteration" in ran.err for trial in range(9))
    assert "no results" not in ran.err and "no aggregator" not in ran.err


def test_a_scripts_own_run_is_live_and_drained_and_other_peoples_are_left_alone(rig):
    job = python("""
        import runfold
        with runfold.Producer("mine", worker=0, world_size=1) as metrics:
            metrics.log_value("loss", 0.5)
            metrics.flush(0)
            runfold.Reader("mine").wait(0, 60)
        with runfold.Producer("half", worker=0, world_size=2) as metrics:
            metrics.flush(0)
    """)
    with Producer("mine", worker=0, world_size=1, launch="earlier") as earlier:
        earlier.flush(7)
    rig.drain()
    rig.producer(0, 1, launch="another").flush(0)
    ran = as_process("run", "--", *job)
    assert ran.status == 0 and "mine  iteration 0     loss 0.5" in ran.err
    assert "half  iteration 0     missing worker 1" in ran.err and "iteration 7" not in ran.err
    assert "runfold show mine" in ran.err and rig.hash(0) == {}


def test_run_shows_what_a_standing_aggregator_published_before_the_run_was_found(rig):
    rig.serve()
    job = python("""
        import runfold
        with runfold.Producer("mine", worker=0, world_size=1) as metrics:
            for iteration in range(20):
                metrics.flush(iteration)
    """)
    shown = map(json.loads, as_process("run", "--json", "--", *job).out.splitlines())
    assert sorted(each[":iteration"] for each in shown) == list(range(20))


def test_run_names_a_run_that_it_cannot_tell_from_somebody_elses(rig):
    ran = as_process("run", *python("import runfold; runfold.Producer('x', launch='own').flush(0)"))
    assert "another launch wrote to x meanwhile" in ran.err and "--run" in ran.err


def test_run_passes_sigterm_on_and_gives_the_command_its_settings(rig):
    Path("my.toml").write_text("heartbeat_s = 2")
    job = python("""
        import json, os, time
        print(json.dumps(dict(os.environ)), "ready", flush=True)
        time.sleep(100)
    """)
    url = rig.url.replace("//", "//default:hunter2@")
    with Command("run", "--url", url, "--config", "my.toml", "--", *job) as command:
        command.wait_for("ready")
        ran = command.finish(signal.SIGTERM)
    given = json.loads(ran.out.removesuffix("ready\n"))
    assert ran.status == 128 + signal.SIGTERM and "hunter2" not in ran.err
    assert (given["RUNFOLD_URL"], given["RUNFOLD_CONFIG"]) == (url, str(Path("my.toml").absolute()))
    assert given["RUNFOLD_RUN"] in ran.err and given["RUNFOLD_LAUNCH"]


def test_aggregate_serves_and_on_sigterm_gives_up_its_runs(rig):
    with Command("aggregate", "--deadline", "0.1") as command:
        command.wait_for("is connected")
        rig.producer(0, 2).flush(0)
        assert rig.reader().wait(0, 25).missing == ["1"]
        stopped = command.finish(signal.SIGTERM)
    assert stopped.status == 0 and "stopped" in stopped.err and "Traceback" not in stopped.err
    assert not rig.client.exists(rig.keys.lease, aggregators_key(rig.keys.prefix))


def test_a_worker_imports_neither_torch_nor_the_commands_libraries(rig):
    worker = python("""
        import sys, runfold
        with runfold.Producer("run") as metrics:
            metrics.log_value("loss", 1.0)
        print(*sys.modules)
    """)
    imported = set(subprocess.check_output(worker, text=True).split())
    assert "redis" in imported
    assert not imported & {"torch", "typer", "click", "rich", "fakeredis", "pandas"}


def test_the_display_skips_earlier_launches_and_follows_a_resume(rig, capsys):
    def flush(iterations, **arguments):
        with rig.producer(0, 1, **arguments) as producer:
            for iteration in iterations:
                producer.flush(iteration)
        rig.drain()

    def shown():
        display.update(is_last=True)
        results = map(json.loads, capsys.readouterr().out.splitlines())
        return [(result[":attempt"], result[":iteration"]) for result in results]

    flush(range(5))
    with closing(open_source(rig.settings())) as source:
        display = LiveResults(source.run("run"), JsonView(Patterns(), "run"))
        assert shown() == []
        flush([5])
        assert shown() == [(0, 5)]
        flush([3, 4], resume_from=2)
        assert shown() == [(1, 3), (1, 4)]


def test_the_display_leaves_it_to_the_aggregator_to_report_an_outage(caplog):
    settings = load_settings(url=f"redis://127.0.0.1:{free_port()}")
    with closing(open_source(settings)) as source:
        LiveResults(source.run("run"), JsonView(Patterns(), "run")).update()
    assert caplog.text == ""


def test_a_drain_refuses_a_metrics_port_that_it_would_ignore(rig, capsys):
    ran = in_process(capsys)("aggregate", "--drain", "--metrics-port", "0")
    assert "--metrics-port" in ran.error(status=2)


def lines_for(capsys, history, keys=()):
    lines = LinesView(Patterns(keys))
    about = {"workers": 1, "expected": 1, "missing": [], "revision": 0, "attempt": 0, "time": 0}
    for iteration, fields in enumerate(history):
        lines.add(Result(iteration=iteration, status="complete", **about, _fields=fields))
    lines.tick(is_last=True)
    return [" ".join(line.split()) for line in capsys.readouterr().err.splitlines()]


def test_a_burst_shows_its_last_result_and_where_a_nan_began(capsys):
    history = [{"loss": math.nan if 40 <= n < 60 else 1.5} for n in range(100)]
    assert lines_for(capsys, history) == [
        "iteration 40 loss nan NaN or inf in loss",
        "iteration 99 loss 1.5",
    ]


def test_a_line_has_the_keys_asked_for_or_those_that_fit(capsys):
    fields = {"loss": 1, "loss:count": 8, "return": 2, "return:p90": 3, "time/step": 4}
    assert lines_for(capsys, [fields], ["time", "*:p90"]) == [
        "iteration 0 return:p90 3 time/step 4"
    ]
    assert lines_for(capsys, [fields], ["return", "*:p90"]) == ["iteration 0 return 2 return:p90 3"]
    (line,) = lines_for(capsys, [{f"key{n:03}": n for n in range(500)}])
    assert line.endswith(f"+{500 - line.count('key')} more") and len(line) <= 200


def test_a_nan_in_a_list_reads_as_a_word(capsys):
    fields = {"item": [0.5, math.nan, "é"]}
    assert lines_for(capsys, [fields]) == ['iteration 0 item [0.5,"nan","é"]']


def test_a_key_that_only_looks_like_a_count_of_nans_is_no_trouble(capsys):
    assert lines_for(capsys, [{"grad:nan": 0}]) == ["iteration 0 grad:nan 0"]
