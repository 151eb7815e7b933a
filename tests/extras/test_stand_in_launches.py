"""Scripts that use the stand-ins, as processes: ranks, launches, crashes, and nothing set up."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from runfold import Reader
from runfold.aggregator.local.server import has_local_server, is_running
from runfold.config.settings import load_settings
from runfold.core.stored.keys import RunKeys
from support.commands import RUNFOLD, as_process, in_process, python
from support.examples import ROOT
from support.servers import poll
from support.standins import curves, drained, fresh_stand_ins, launch  # noqa: F401

pytestmark = pytest.mark.timeout(300)

RANKS = """
    import os
    from runfold import SummaryWriter, wandb

    rank = int(os.environ["RANK"])
    for trial in range(2):
        with wandb.init(project="p"), SummaryWriter(f"runs/tb{trial}/rank_{rank}") as writer:
            for step in range(3):
                wandb.log({"all": rank + step + trial})
                if rank == 1 or step == 1:
                    writer.add_scalar("some", rank, step)
"""
TRAIN = """
    from runfold import wandb

    run = wandb.init(name="x", id="id", resume=RESUME)
    for _ in range(2):
        wandb.log({"a": run.step, "first": run.starting_step})
"""
LIBRARY = """
    import importlib.metadata, importlib.util, sys
    assert importlib.util.find_spec("wandb") and importlib.metadata.version("tensorboardX")
    import wandb
    from tensorboardX import SummaryWriter
    from wandb.sdk.lib.runid import generate_id

    wandb.init(project="p", id=generate_id(), name="lib", sync_tensorboard=True)
    wandb.log({"a": 1})
    SummaryWriter(logdir="tb").add_scalar("b", 2, 1)
    assert "google.protobuf" not in sys.modules
"""


@pytest.fixture
def runfold(capsys):
    return in_process(capsys)


@pytest.fixture(params=["redis", "in memory"])
def nothing_set_up(request, monkeypatch, redis_binary):
    """No stand-in uses the default address, and commands don't once a local server has data."""
    monkeypatch.delenv("RUNFOLD_URL")
    folder = Path(shutil.which(redis_binary)).parent
    monkeypatch.setenv("PATH", str(folder if request.param == "redis" else Path("none").absolute()))
    yield
    poll(lambda: not is_running(load_settings().data_dir), 60)


def local_curves(run, **arguments):
    with Reader(run, url=load_settings().local_history.url, **arguments) as reader:
        return [(each.iteration, each["a"], each["first"]) for each in reader.history()]


def test_the_ranks_of_a_launch_agree_on_each_run_and_a_second_launch_has_its_own(rig):
    for suffixes in ("", "-2"), ("-3", "-4"):
        said = launch(RANKS, [0, 1], 2, RUNFOLD_LAUNCH="one job runs both")
        assert "".join(said).count("; see it with") == 4
        for trial, suffix in enumerate(suffixes):
            assert curves(f"p{suffix}") == {"all": {n: n + trial + 0.5 for n in range(3)}}
            assert drained(f"p{suffix}").latest().attempt == 0
    for run in ("tb0", "tb1", "tb0-2", "tb1-2"):
        assert curves(run) == {"some": {0: 1, 1: 0.5, 2: 1}}
        assert [each.workers for each in drained(run).history()] == [1, 2, 1]


def test_with_no_launch_id_a_rank_does_not_join_a_launch_that_ended_before_it_began(rig):
    for rank in (0, 1):
        launch(TRAIN.replace("RESUME", "None"), [rank], 2)
        drained("x")
        rig.client.hincrby(RunKeys(rig.keys.prefix, "x").claim, "at", -60_000)
    assert [drained(run).by_worker(1, "a") for run in ("x", "x-2")] == [{"0": 1}, {"1": 1}]


def test_ranks_that_resume_agree_on_the_step_however_late_one_comes(rig):
    for job in ("first", "second"):
        for rank in (0, 1):
            launch(TRAIN.replace("RESUME", "'allow'"), [rank], 2, RUNFOLD_LAUNCH=job)
    assert curves("x") == {"a": {n: n for n in range(4)}, "first": {0: 0, 1: 0, 2: 2, 3: 2}}
    assert [each.workers for each in drained("x").history()] == [2] * 4


def test_why_names_the_rank_that_raised_and_the_one_that_sent_nan(rig, runfold):
    script = """
        import os, sys
        from runfold import SummaryWriter

        def read_shard():
            raise OSError("no such shard")

        writer, rank = SummaryWriter("runs/run"), int(os.environ["RANK"])
        for step in range(3):
            writer.add_scalar("loss", float("nan") if (rank, step) == (0, 1) else 1, step)
        if rank == 2:
            read_shard()
    """
    launch(script, [0, 2], 4, statuses=[0, 1], RUNFOLD_LAUNCH="job")
    drained("run")
    found = {each["kind"]: each for each in runfold("why", "run", "--json").json()["findings"]}
    assert {kind: each["workers"] for kind, each in found.items()} == {
        "failed": ["2"],
        "nonfinite": ["0"],
    }
    assert "read_shard" in found["failed"]["where"] and found["failed"]["since"] == 3


@pytest.mark.parametrize("nothing_set_up", ["redis"], indirect=True)
def test_a_crash_is_no_finish_whatever_is_sent_after_it(nothing_set_up, runfold):
    script = """
        import atexit
        from runfold import SummaryWriter, wandb

        wandb.init(name="row").log({"a": 1}, step=3)
        wandb.init(name="summary", reinit="create_new").summary["a"] = 1
        atexit.register(wandb.init(name="handler", reinit="create_new").finish)
        writer = SummaryWriter("runs/late")
        atexit.register(writer.close)
        atexit.register(writer.add_scalar, "a", 1)
        1 / 0
    """
    launch(script, statuses=[1])
    assert has_local_server(load_settings().data_dir)
    states = {each["run"]: each["state"] for each in runfold("runs", "--json").json()}
    assert states == dict.fromkeys(("row", "summary", "handler", "late"), "failed")


@pytest.mark.parametrize("nothing_set_up", ["redis"], indirect=True)
def test_a_killed_script_is_not_left_running_by_a_launcher_that_reaps_it_late(
    nothing_set_up, runfold
):
    script = """
    import os, psutil, runfold
    runfold.Reader("x", url=run.url).wait(1, timeout=60)
    (companion,) = (p for p in psutil.Process().children() if "companion" in str(p.cmdline()))
    print(companion.pid, flush=True)
    os.kill(os.getpid(), 15)
    """
    command = python(TRAIN.replace("RESUME", "None") + script)
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        companion = psutil.Process(int(process.stdout.read()))
        psutil.wait_procs([companion], 1)  # Its chance to judge too early.
    poll(lambda: not is_running(load_settings().data_dir), 60)
    assert [each["state"] for each in runfold("runs", "--json").json()] == ["stopped"]


@pytest.mark.parametrize("nothing_set_up", ["redis"], indirect=True)
def test_a_python_that_prints_as_it_starts_still_gets_its_local_server(nothing_set_up, monkeypatch):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("print('Welcome\\nto the cluster', end='')")
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("site"), prepend=os.pathsep)
    launch(TRAIN.replace("RESUME", "None"))
    assert local_curves("x") == [(0, 0, 0), (1, 1, 0)]


def test_children_add_to_the_run_and_repeat_nothing_of_their_parent_s(rig):
    launch("""
        import multiprocessing
        from runfold import SummaryWriter, wandb

        run, writer = wandb.init(name="w"), SummaryWriter("runs/t")
        run.log({"a": 1}, commit=False)
        writer.add_scalar("a", 1, 0)
        for method in ("fork", "spawn"):
            context = multiprocessing.get_context(method)
            for call, arguments in (run.log, [{method: 2}]), (writer.add_scalar, [method, 2, 0]):
                child = context.Process(target=call, args=arguments)
                child.start()
                child.join()

        def trial():
            wandb.init(name="trial")
            wandb.log({"a": 3})

        child = multiprocessing.get_context("fork").Process(target=trial)
        child.start()
        child.join()
    """)
    assert curves("trial") == {"a": {0: 3}}
    for run in "wt":
        assert curves(run) == {"a": {0: 1}, "fork": {0: 2}, "spawn": {0: 2}}
        assert drained(run).get(0)["a:count"] == 1


def test_with_nothing_set_up_runs_are_kept_named_apart_and_resumed(nothing_set_up, runfold):
    said = [launch(TRAIN.replace("RESUME", each))[0] for each in ("None", "None", "'must'")]
    look = "see it with `runfold show {}` or `runfold dashboard`\n".format
    assert [each.splitlines(keepends=True)[0] for each in said] == [
        f"runfold: logging to run x; {look('x')}",
        f"runfold: the name x is taken, so this is run x-2; {look('x-2')}",
        f"runfold: resuming run x-2; {look('x-2')}",
    ]
    assert not is_running(load_settings().data_dir)
    assert local_curves("x") == [(0, 0, 0), (1, 1, 0)]
    assert local_curves("x-2") == [(0, 0, 0), (1, 1, 0), (2, 2, 2), (3, 3, 2)]
    assert runfold("show", "x-2", "--json").json()["a"] == 3


@pytest.mark.parametrize("nothing_set_up", ["in memory"], indirect=True)
def test_with_nothing_set_up_a_run_is_live_and_outlasts_a_kill(nothing_set_up):
    script = """
    import os, runfold
    assert runfold.Reader("x", url=run.url).wait(1, timeout=60)["a"] == 1
    os.kill(os.getpid(), 9)
    """
    launch(TRAIN.replace("RESUME", "None") + script, statuses=[-9])
    poll(lambda: not is_running(load_settings().data_dir), 60)
    launch(TRAIN.replace("RESUME", "'must'"))
    assert local_curves("x") == [(0, 0, 0), (1, 1, 0), (2, 2, 2), (3, 3, 2)]


@pytest.mark.parametrize("nothing_set_up", ["in memory"], indirect=True)
def test_a_long_wait_at_exit_is_explained_and_ctrl_c_ends_it_without_loss(nothing_set_up):
    script = """
    import logging
    from runfold.producer.standins import destination

    (companion,) = destination._companions.values()
    companion._tell = lambda _: None  # So it ends only when the script has let go of it.
    destination._SILENT_WAIT_S = 0

    class Impatient(logging.StreamHandler):
        def emit(self, record):
            super().emit(record)
            if "Ctrl-C" in record.getMessage():
                raise KeyboardInterrupt

    logging.getLogger().addHandler(Impatient())
    """
    (said,) = launch(TRAIN.replace("RESUME", "None") + script)
    assert "still saving" in said and "redis-server" in said and "Traceback" not in said
    poll(lambda: not is_running(load_settings().data_dir), 60)
    assert local_curves("x") == [(0, 0, 0), (1, 1, 0)]


def test_offline_ranks_agree_too_and_hide_rather_than_blend_with_a_run_they_could_not_see(
    rig, runfold
):
    launch(TRAIN.replace("RESUME", "None").replace("run.step,", "9,"), RUNFOLD_SPOOL_DIR="other")
    for job, resume in ("first", "None"), ("second", "None"), ("third", "'must'"):
        for rank in (0, 1) if resume == "None" else (0,):
            source = TRAIN.replace("RESUME", resume)
            launch(source, [rank], 2, RUNFOLD_OFFLINE="1", RUNFOLD_LAUNCH=job)
    assert runfold("sync").status == 0
    assert (curves("x", attempt=0)["a"], curves("x")["a"]) == ({0: 9, 1: 9}, {0: 0, 1: 1})
    assert [(each["a"], each.workers) for each in drained("x-2").history()] == [
        (0, 2),
        (1, 2),
        (2, 1),
        (3, 1),
    ]


def test_what_an_exit_handler_logs_too_late_is_not_lost_silently(rig):
    (said,) = launch("""
        import atexit
        atexit.register(lambda: writer.add_scalar("a", 2, 1))
        from runfold import SummaryWriter
        writer = SummaryWriter("runs/x")
        writer.add_scalar("a", 1, 0)
    """)
    assert "while Python exits is left out" in said
    assert curves("x") == {"a": {0: 1}}


def test_where_the_local_server_can_t_run_the_values_wait_for_sync(rig, runfold, monkeypatch):
    Path("file").touch()
    (said,) = launch(TRAIN.replace("RESUME", "None"), RUNFOLD_URL="", RUNFOLD_DATA_DIR="file/data")
    assert "the local server can't use" in said and "after `runfold sync`" in said
    assert runfold("sync").status == 0
    assert curves("x")["a"] == {0: 0, 1: 1}


def test_run_stand_in_reaches_imports_and_leaves_another_sitecustomize_its_turn(rig, monkeypatch):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("import builtins; builtins.WAS_CUSTOMIZED = True")
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("site"), prepend=os.pathsep)
    outcome = as_process("run", "--stand-in", "--", *python(LIBRARY + "    WAS_CUSTOMIZED"))
    assert outcome.status == 0 and "run lib has 2 iterations" in outcome.err, outcome
    assert curves("lib") == {"a": {0: 1}, "b": {1: 2}}


def test_a_name_given_to_run_outranks_the_log_folder_but_one_that_it_made_up_does_not(rig):
    script = python(
        "import tensorboardX; tensorboardX.SummaryWriter('runs/own').add_scalar('a', 1)"
    )
    for flags, name in ((), "own"), (("--run", "given"), "given"):
        assert as_process("run", "--stand-in", *flags, "--", *script).status == 0
        assert curves(name) == {"a": {0: 1}}


def test_stand_in_reaches_children_but_exports_still_get_the_originals(rig):
    launch(f"""
        import runfold, subprocess

        runfold.stand_in()
        subprocess.run({python(LIBRARY)!r}, check=True)
        subprocess.run([*{RUNFOLD!r}, "aggregate", "--drain"], check=True)
        for to in ("wandb", "tensorboard"):
            subprocess.run([*{RUNFOLD!r}, "export", "lib", "--to", to, "--out", to], check=True)
        try:
            import wandb.integration.keras
        except ModuleNotFoundError as error:
            assert "stand-in has no module 'wandb.integration'" in str(error)
        else:
            raise AssertionError
    """)
    assert list(Path("wandb").glob("wandb/offline-run-*/run-*.wandb"))
    assert list(Path("tensorboard").glob("events.out.tfevents.*"))


def test_a_producer_loads_nothing_of_the_stand_ins_and_they_nothing_of_a_reader():
    launch("""
        import sys
        from runfold import Producer
        assert not [name for name in sys.modules if "standins" in name]
        from runfold import SummaryWriter, wandb
        assert not sys.modules.keys() & {"wandb", "tensorboard", "torch", "pyarrow", "rich"}
    """)


def test_the_example_in_the_docs_prints_what_the_page_shows(rig):
    page = (ROOT / "docs" / "moving.md").read_text(encoding="utf-8")
    script, session = re.findall(r"^```\w+\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    assert launch(script)[0].startswith(session.partition("\n")[2])
    assert len(curves("first")["loss"]) == 100
