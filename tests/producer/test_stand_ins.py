"""`runfold.wandb` and `runfold.SummaryWriter`, called as real scripts call the originals."""

import argparse
import copy
import enum
import gc
import importlib
import math
import pickle
import re
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from runfold import SummaryWriter, wandb
from runfold.producer.process.lifecycle import open_workers
from support.examples import ROOT
from support.servers import poll
from support.standins import curves, drained, fresh_stand_ins, warnings_in  # noqa: F401

pytestmark = pytest.mark.usefixtures("rig")


def test_wandb_counts_steps_and_the_last_value_at_one_stands(caplog):
    run = wandb.init(name="x")
    wandb.log({"a": 1})
    wandb.log({"a": 9, "b": 9}, commit=False)
    wandb.log({"a": 2, "b": None, "deep": {"er": np.float32(0.5), "text": "hi", "on": True}})
    wandb.log({"a": 9}, step=5)
    wandb.log({"a": np.array([3]), "list": [1, 2]}, 5)
    wandb.log({"a": 9}, step=4)
    assert (run.step, wandb.summary["a"]) == (5, 3)
    wandb.log({"a": 4}, step=7)
    wandb.summary["a"] = 100
    wandb.finish()
    assert wandb.run is None
    assert curves("x") == {
        "a": {0: 1, 1: 2, 5: 3, 7: 4},
        "deep/er": {1: 0.5},
        "deep/text": {1: "hi"},
        "deep/on": {1: 1},
        "list": {5: [1, 2]},
        "summary/a": {7: 100},
    }
    (warning,) = warnings_in(caplog)
    assert "step 4 comes after step 5" in warning


def test_a_step_has_the_time_of_its_own_call_and_not_of_the_one_that_commits_it(monkeypatch):
    with wandb.init(name="x") as run:
        with monkeypatch.context() as patch:
            clock = SimpleNamespace(monotonic=lambda: time.monotonic() - 10)
            patch.setattr("runfold.producer.standins.wandb_run.time", clock)
            run.log({"a": 1}, step=1)
        between = time.time() - 5
        run.log({"a": 2}, step=2)
    assert drained("x").get(1).time < between < drained("x").get(2).time


def test_the_config_has_what_was_added_after_init_and_spares_the_rest_of_one_too_large(caplog):
    with wandb.init(name="x", config=argparse.Namespace(lr=0.1, out=Path("o"))) as run:
        wandb.config.update({"lr": 0.2, "blob": "x" * 2**21}, allow_val_change=True)
        wandb.log({"a": wandb.config.lr})
        run.config.depth = 3
        run.config.setdefaults({"depth": 9, "width": 4})
        assert pickle.loads(pickle.dumps(run.config)).depth == copy.deepcopy(run.config)["depth"]
    assert drained("x").config() == {"lr": 0.2, "out": "o", "depth": 3, "width": 4}
    assert ["'blob'" in each for each in warnings_in(caplog)] == [True]


def test_verl_s_calls(caplog):
    settings = wandb.Settings(https_proxy="http://proxy.invalid")
    config = {"trainer": {"epochs": 2}}
    wandb.init(project="p", name="grpo", entity=None, config=config, settings=settings, id="p--e")
    table = wandb.Table(columns=["step", "input"])
    for step in (1, 2):
        table = wandb.Table(columns=table.columns, data=table.data)
        table.add_data(step, "prompt")
        wandb.log({"val/generations": table}, step=step)
        wandb.log(data={"val/acc/mean@1": np.float64(step / 4)}, step=step)
        writer = SummaryWriter("tensorboard_log/p/e")
        writer.add_text("val/generations", f"text {step}", step)
        writer.add_scalar("actor/lr", step, step)
        writer.flush()
    writer.close()
    for _ in range(2):
        wandb.finish(exit_code=0)
    assert curves("grpo") == {"val/acc/mean@1": {1: 0.25, 2: 0.5}}
    assert curves("tensorboard_log/p/e") == {
        "val/generations": {1: "text 1", 2: "text 2"},
        "actor/lr": {1: 1, 2: 2},
    }
    assert ["tables" in each for each in warnings_in(caplog)] == [True]


def test_megatron_s_calls_on_the_last_rank_with_two_step_counters(monkeypatch):
    monkeypatch.setenv("RANK", "7")
    monkeypatch.setenv("WORLD_SIZE", "8")
    writer = SummaryWriter(log_dir="tb", max_queue=1000)
    wandb.init(dir="out", name="gpt", project="p", config={"rank": 7})
    writer.add_text("seed", "1234", global_step=0)
    for iteration in range(1, 9):
        wandb.log({"samples vs steps": 4 * iteration}, iteration)
        writer.add_scalar("lm loss", 1 / iteration, iteration)
        writer.add_scalar("lm loss vs samples", 1 / iteration, 4 * iteration)
        wandb.log({"lm loss": 1 / iteration}, iteration)
    artifact = wandb.Artifact("model", type="model", metadata={"iteration": 8})
    artifact.add_reference("file:///checkpoints", checksum=False)
    wandb.run.log_artifact(artifact, aliases=["8"])
    assert f"{wandb.run.entity}/{wandb.run.project}" == "/p"
    wandb.finish()
    writer.close()
    loss = {n: 1 / n for n in range(1, 9)}
    by_samples = {4 * n: value for n, value in loss.items()}
    assert curves("tb") == {"seed": {0: "1234"}, "lm loss": loss, "lm loss vs samples": by_samples}
    assert curves("gpt")["lm loss"] == loss
    assert drained("tb").latest().attempt == 0
    assert not drained("tb").findings()


def test_deepspeed_s_and_torchtitan_s_calls():
    wandb.init(project="ds", group="g", entity="team", dir="out", config={"model": {"dim": 8}})
    for samples in (32, 64):
        for label in ("Train/Samples/lr", "mfu(%)"):
            wandb.log({label: samples}, step=samples, commit=None, sync=None)
    if wandb.run is not None:
        wandb.finish()
    assert curves("ds") == {"Train/Samples/lr": {32: 32, 64: 64}, "mfu(%)": {32: 32, 64: 64}}


def test_cleanrl_s_writer_logs_to_the_wandb_run_and_every_repeated_value_counts():
    options = {"sync_tensorboard": True, "monitor_gym": True, "save_code": True}
    wandb.init(project="cleanRL", entity=None, config={"seed": 1}, name="ppo__1", **options)
    writer = SummaryWriter("runs/ppo__1")
    writer.add_text("hyperparameters", "|param|value|")
    for value in (10, 20, 60):
        writer.add_scalar("charts/episodic_return", np.array([value], np.float32), 128)
    writer.add_scalar("charts/SPS", 900, np.int64(512))
    writer.close()
    wandb.finish()
    assert curves("ppo__1") == {
        "hyperparameters": {0: "|param|value|"},
        "charts/episodic_return": {128: 30},
        "charts/SPS": {512: 900},
    }
    assert drained("ppo__1").get(128)["charts/episodic_return:count"] == 3


def test_writers_of_several_folders_keep_their_tags_apart_in_a_wandb_run():
    with wandb.init(name="x", sync_tensorboard=True):
        for value, folder in enumerate(("a/train", "a/val", "b/val")):
            for step in (0, 1):
                with SummaryWriter(folder) as writer:
                    writer.add_scalar("loss", value, step)
    assert curves("x") == {
        key: {0: value, 1: value} for value, key in enumerate(("loss", "val/loss", "val#2/loss"))
    }


def test_each_tag_has_one_key_and_no_other_tag_shares_it():
    tag = enum.Enum("Tag", {"LOSS": "loss"}, type=str).LOSS
    with wandb.init(name="x", sync_tensorboard=True), SummaryWriter() as writer:
        wandb.log({tag: 1, "val": 2, "val_count": 3, "val:count": 4, "val:error": 5})
        wandb.log({tag: np.float32(6)})
        writer.add_scalar(tag, 7, 2)
    assert curves("x") == {
        "loss": {0: 1, 1: 6, 2: 7},
        "val": {0: 2},
        "val_count": {0: 3},
        "val_count#2": {0: 4},
        "val_error": {0: 5},
    }


def test_a_call_stays_whole_when_another_thread_logs_while_its_values_are_read():
    class Interrupted(dict):
        def items(self):
            yield "a", 1
            other = threading.Thread(target=wandb.log, args=[{"a": 2}])
            other.start()
            other.join()
            yield "b", 1

    with wandb.init(name="x"):
        wandb.log(Interrupted())
    assert curves("x") == {"a": {0: 2, 1: 1}, "b": {1: 1}}


def test_wandb_can_be_imported_as_a_module_of_runfold():
    import runfold.wandb as imported
    from runfold.wandb import init
    from runfold.wandb.sdk.lib.runid import generate_id

    assert (imported, init, generate_id) == (wandb, wandb.init, wandb.util.generate_id)
    with pytest.raises(ModuleNotFoundError, match="stand-in has no module"):
        importlib.import_module("runfold.wandb.integration")


def train(steps=3, value=1, **arguments):
    with wandb.init(**arguments) as run:
        for _ in range(steps):
            run.log({"a": value})
    return run


def test_a_second_init_is_a_second_run_and_the_script_is_told(rig, capsys):
    rig.run = "x"
    rig.producer(0, 1).close()
    first = wandb.init(name="x")
    wandb.log({"a": 1})
    second = train(2, 2, name="x")
    assert (first.name, second.name) == ("x-2", "x-3")
    assert "the name x is taken, so this is run x-3" in capsys.readouterr().err
    assert (curves("x-2"), curves("x-3")) == ({"a": {0: 1}}, {"a": {0: 2, 1: 2}})


@pytest.mark.parametrize("own_id", [None, "abc"])
def test_a_resume_by_id_goes_on_from_the_next_step_on_any_machine(monkeypatch, own_id):
    train(name="x")
    first = train(name="x", id=own_id, resume="allow", config={"lr": 1})
    monkeypatch.setenv("RUNFOLD_SPOOL_DIR", "elsewhere")
    second = train(2, 2, id=first.id, resume="must")
    assert (first.resumed, second.resumed, second.name) == (False, True, "x-2")
    assert curves("x-2") == {"a": {0: 1, 1: 1, 2: 1, 3: 2, 4: 2}}
    assert (drained("x-2").get(4).attempt, drained("x-2").config()) == (1, {"lr": 1})


def test_a_resume_that_repeats_steps_replaces_them_and_a_rewind_hides_the_rest():
    train(4, id="x")
    with wandb.init(id="x", resume="allow") as run:
        for step in (2, 3, 4):
            run.log({"a": 2}, step=step)
    assert curves("x") == {"a": {0: 1, 1: 1, 2: 2, 3: 2, 4: 2}}
    train(1, 3, resume_from="x?_step=0")
    train(1, 4, id="x", resume="allow")
    assert curves("x") == {"a": {0: 1, 1: 3, 2: 4}}


def test_naming_and_resuming_need_only_the_documented_rights_of_a_worker(own_server, monkeypatch):
    page = (ROOT / "docs" / "servers.md").read_text(encoding="utf-8")
    rules = re.findall(r"\(.*?\)|\S+", re.search(r"^user worker (.*)", page, re.MULTILINE)[1])
    own_server.start().client.execute_command("ACL", "SETUSER", "worker", *rules)
    monkeypatch.setenv("RUNFOLD_URL", own_server.url.replace("//", "//worker:WORKER_PASSWORD@"))
    monkeypatch.delenv("RUNFOLD_PREFIX")
    runs = []
    for host, run_id in enumerate("abb"):
        monkeypatch.setenv("RUNFOLD_SPOOL_DIR", f"host{host}")
        runs.append(train(name="x", id=run_id, resume="allow"))
    assert [(run.name, run.starting_step) for run in runs] == [("x", 0), ("x-2", 0), ("x-2", 3)]


def test_resume_auto_goes_on_only_with_a_run_that_failed():
    with pytest.raises(ZeroDivisionError), wandb.init(project="p", resume="auto") as run:
        run.log({"a": 0})
        run.log({"a": 1 / 0})
    assert [each.kind for each in drained("p").findings()] == ["failed"]
    assert [train(1, project="p", resume="auto").name for _ in range(2)] == ["p", "p-2"]
    assert curves("p") == {"a": {0: 0, 1: 1}}


def test_a_step_that_goes_back_is_no_restart_even_after_a_close_but_purge_step_is():
    writer = SummaryWriter("runs/x")
    for step in (0, 1, 5, 2):
        writer.add_scalar("a", step, step)
    writer.close()
    writer.add_scalar("a", 9, 0)
    writer.close()
    with SummaryWriter(Path("runs/x").absolute()) as writer:
        writer.add_scalars("b", {"c": 3}, 1)
    whole = {"a": {0: 9, 1: 1, 2: 2, 5: 5}, "b/c": {1: 3}}
    assert (curves("x"), drained("x").latest().attempt) == (whole, 0)
    with SummaryWriter("runs/x", purge_step=2) as writer:
        writer.add_scalar("a", 7, 3)
    assert curves("x")["a"] == {0: 9, 1: 1, 3: 7}
    assert curves("x", attempt=0) == whole


def test_purge_step_leaves_alone_another_folder_s_run_of_the_same_name(tmp_path, monkeypatch):
    for folder in ("one", "two"):
        (tmp_path / folder).mkdir()
        monkeypatch.chdir(tmp_path / folder)
        with SummaryWriter("tb", purge_step=0) as writer:
            writer.add_text("a", folder)
    assert (curves("tb"), curves("tb-2")) == ({"a": {0: "one"}}, {"a": {0: "two"}})


def test_the_last_step_is_sent_without_a_flush_and_a_dropped_writer_closes(rig):
    rig.serve()
    writer, before = SummaryWriter("runs/run"), len(open_workers())
    writer.add_scalar("a", 1, 3)
    assert rig.reader().wait(3, timeout=60)["a"] == 1
    del writer
    gc.collect()
    poll(lambda: len(open_workers()) < before)


def test_histograms_have_numpy_s_counts():
    samples = np.random.default_rng(0).normal(size=500)
    counts, edges = np.histogram(samples, 10)
    with wandb.init(name="x", sync_tensorboard=True), SummaryWriter() as writer:
        writer.add_histogram("grid", samples.reshape(10, 50), 0)
        writer.add_histogram("ten", samples, 0, bins=10)
        moments = samples.min(), samples.max(), 500, samples.sum(), 0
        writer.add_histogram_raw("raw", *moments, edges[1:].tolist(), counts.tolist(), 0)
        binned = wandb.Histogram(np_histogram=(counts, edges))
        wandb.log({"long": samples, "made": wandb.Histogram(samples), "binned": binned})
        mean, kept = samples.mean(), samples.copy()
        samples[:] = 0
    result = drained("x").get(0)
    for key in ("grid", "ten", "raw", "long", "made", "binned"):
        assert result[f"{key}:counts"] == np.histogram(kept, result[f"{key}:edges"])[0].tolist()
        assert result[f"{key}:count"] == 500
        assert result[key] == pytest.approx(mean, abs=0.1 if key == "binned" else 1e-12)
    assert result["ten:counts"] == result["raw:counts"] == counts.tolist()


def test_each_further_set_of_hparams_is_a_run_of_its_own():
    with SummaryWriter("runs/x") as writer:
        writer.add_scalar("loss", 5, 4)
        for n in (1, 2):
            writer.add_hparams({"lr": n}, {"loss": 10 * n})
    assert curves("x") == {"loss": {4: 5}, "summary/loss": {4: 10}}
    assert curves("x/trial") == {"summary/loss": {0: 20}}
    assert [drained(name).config() for name in ("x", "x/trial")] == [{"lr": 1}, {"lr": 2}]


def test_what_is_not_kept_gets_one_warning_for_each_kind(caplog):
    with wandb.init(name="x") as run, SummaryWriter("runs/y") as writer:
        for step in range(3):
            writer.add_image("i", np.zeros((3, 2, 2)), step, dataformats="CHW")
            writer.add_graph(object(), None)
            chart = wandb.plot.line(wandb.Table(data=[[1, 2]], columns=["x", "y"]), "x", "y")
            run.log({"i": [wandb.Image("a.png")], "v": wandb.Video("a.mp4"), "c": chart, "a": 1})
            wandb.watch(object(), log="all")
            wandb.save("*.pt", policy="now")
            wandb.log_artifact(wandb.Artifact("m", "model")).wait()
    kinds = "images", "graphs", "videos", "charts", "`watch`'s", "artifacts"
    assert tuple(each.split()[1] for each in warnings_in(caplog)) == kinds
    assert curves("x") == {"a": {0: 1, 1: 1, 2: 1}}


def test_no_odd_key_step_or_value_raises_or_costs_the_others(caplog):
    with wandb.init(name="a {b}\n", tags=["", "x" * 999], sync_tensorboard=True) as run:
        writer = SummaryWriter()
        writer.add_scalar("a", 1, -1)
        writer.add_scalar("a", 2, 1.0)
        writer.add_scalar("a", math.nan, 2)
        writer.add_text("a", "long" * 10**5, 1)
        writer.add_scalar(":a\n", 3)
        writer.add_histogram("h", [], 1)
        run.log({"late": "n/a", "object": object(), "huge": 10**400, "": 1})
        run.log({"late": 5, "\ud800": "\ud800"})
        run.name = "other"
        writer.close()
    run.log({"a": 9})
    found = curves("a (b)_")
    assert math.isnan(found["a"].pop(2))
    assert 50_000 < len(found.pop("a/text")[1]) < 2**16
    assert found == {
        "a": {1: 2},
        "_a_": {0: 3},
        "late": {0: "n/a", 1: 5},
        "_": {0: 1},
        "_#2": {1: "\\ud800"},
    }
    for word in ("tags", "step -1", "is cut", "'a/text'", "'object'", "'huge'", "has finished"):
        assert sum(word in each for each in warnings_in(caplog)) == 1, word


def test_a_name_that_is_lacking_says_so():
    with wandb.init(mode="disabled") as run:
        writer = SummaryWriter(write_to_disk=False)
        for owner in (wandb, run, writer, wandb.plot, wandb.Table()):
            with pytest.raises(AttributeError, match=r"runfold's stand-in for .* has no 'sweep'"):
                owner.sweep  # noqa: B018


def test_a_disabled_run_takes_all_calls_and_sends_nothing(rig):
    with wandb.init(mode="disabled", config={"lr": 1}) as run:
        wandb.log({"a": wandb.config.lr})
        run.summary["b"] = 2
    assert dict(run.summary) == {"a": 1, "b": 2}
    assert not rig.client.keys(f"{rig.keys.prefix}:*")
    with pytest.raises(wandb.Error, match=r"wandb\.init"):
        wandb.log({"a": 1})
