"""`runfold import`, against TensorBoard's own writers and readers."""

import math
import os
import random
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.histogram.summary_v2 import histogram_pb
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb

from runfold import Producer, Reader, local
from runfold.core.limits import MAX_ITEM_BYTES
from support.commands import in_process
from support.event_files import EventLog, read_by_server, read_in_python

TAGS = ["loss", "train/acc", "lr", "époque", "a b"]


@pytest.fixture
def runfold(capsys):
    return in_process(capsys)


@pytest.fixture
def files(monkeypatch, tmp_path):
    """A history with no server."""
    (tmp_path / "history").mkdir()
    monkeypatch.setenv("RUNFOLD_URL", (tmp_path / "history").as_uri())


@pytest.fixture(params=["files", "redis", "redis and history", "redis that saves"])
def home(request, monkeypatch, tmp_path):
    """Each kind of place. Gives a function that lets an aggregator do all that it would."""
    if request.param == "files":
        request.getfixturevalue("files")
        return lambda: None
    rig = request.getfixturevalue("rig")
    history = tmp_path / "history"
    history.mkdir()
    if request.param == "redis and history":
        monkeypatch.setenv("RUNFOLD_HISTORY", str(history))
    saves = {"history": str(history), "redis_iterations": 3}
    return lambda: rig.drain(**(saves if request.param == "redis that saves" else {}))


def results(run):
    return {result.iteration: result for result in Reader(run).history()}


def curve(run, key):
    return {step: result[key] for step, result in results(run).items() if key in result}


def assert_holds(run, points):
    """The run has TensorBoard's points and no others, with the mean where a step has several."""
    values, times = defaultdict(list), defaultdict(list)
    for tag, own in points.items():
        for step, time, value in own:
            values[step, tag].append(value)
            times[step].append(time)
    stored = results(run)
    found = {
        (n, key): v for n, fields in stored.items() for key, v in fields.items() if key in TAGS
    }
    assert found == pytest.approx({cell: np.mean(own) for cell, own in values.items()}, rel=1e-12)
    assert {c: stored[c[0]][f"{c[1]}:count"] for c in found} == {c: len(values[c]) for c in found}
    assert {n: r.time for n, r in stored.items()} == {n: min(own) for n, own in times.items()}
    latest = Reader(run).latest()
    assert {key: latest[key] for key in latest if key in TAGS} == {
        key: value for (_, key), value in sorted(found.items())
    }


def random_job(folder, rng, purges):
    """Starts that go back to a checkpoint. It yields whenever the folder has grown."""
    as_tensor, step = {tag: rng.random() < 0.5 for tag in TAGS}, 0
    for number in range(rng.randint(2, 4)):
        step = rng.randint(0, step)
        log = EventLog(folder, number, purge_step=step if purges else None)
        tags = rng.sample(TAGS, rng.randint(2, len(TAGS)))
        for _ in range(rng.randint(1, 25)):
            for tag in rng.sample(tags, rng.randint(1, len(tags))):
                for _ in range(rng.choice([1, 1, 3]) if purges else 1):
                    log.scalar(tag, rng.gauss(0, 10), step, as_tensor[tag])
            step += rng.choice([1, 1, 7])
            if rng.random() < 0.05:
                yield
        yield


@pytest.mark.parametrize("seed", range(4))
def test_a_growing_folder_with_purges_reads_as_tensorboard_reads_it(runfold, home, seed):
    for _ in random_job("logs/a", random.Random(seed), purges=True):
        assert runfold("import", "logs").status == 0
        home()
        assert_holds("a", points := read_in_python("logs/a"))
    before = results("a")
    (again,) = runfold("import", "logs", "--json").json()
    assert (again["points"], again["added"]) == (sum(map(len, points.values())), 0)
    assert results("a") == before


def test_restarts_with_no_purge_step_read_as_the_tensorboard_command_shows_them(runfold, files):
    for seed in range(20):
        for count, _ in enumerate(random_job(f"logs/{seed}/tb", random.Random(seed), purges=False)):
            if count == 1:
                runfold("import", f"logs/{seed}", "--run", seed)
    outcome = runfold("import", "logs")
    assert outcome.status == 0 and "values that later ones replace" in outcome.err
    shown = read_by_server("logs", ".")
    assert len(shown) == 20
    for run, points in shown.items():
        assert_holds(run, points)


def test_a_folders_first_purge_step_counts_too(runfold, files):
    first, second = EventLog("logs"), EventLog("logs", 1, purge_step=2)
    for step in range(4):
        first.scalar("loss", step, step)
    second.scalar("lr", 1, 2)
    runfold("import", "logs")
    assert [event.step for event in EventAccumulator("logs").Reload().Scalars("loss")] == [0, 1]
    assert curve("logs", "loss") == {0: 0, 1: 1}


def test_edits_outlast_a_later_import(runfold, home):
    log = EventLog("logs")
    log.scalar("loss", 1, 0)
    runfold("import", "logs")
    assert runfold("edit", "logs", "--notes", "the baseline").status == 0
    home()
    log.scalar("loss", 2, 1)
    assert runfold("import", "logs").status == 0
    assert curve("logs", "loss") == {0: 1, 1: 2}
    assert "the baseline" in runfold("runs", "--json").out


def test_only_what_is_new_is_counted_as_added(runfold, files):
    log = EventLog("logs")
    log.scalar("loss", 1, 0)
    runfold("import", "logs")
    log.scalar("loss", 2, 0)
    log.scalar("loss", 4, 1)
    shutil.move("logs", "moved")
    assert runfold("import", "moved", "--run", "logs").row("logs") == ["logs", "3", "2", "moved"]
    assert curve("logs", "loss") == {0: 1.5, 1: 4}


def test_results_are_those_that_a_worker_would_have_got(runfold, rig):
    rng, log, producer = random.Random(1), EventLog("logs/a"), rig.producer(0, 1)
    for step in range(40):
        for _ in range(rng.randint(1, 4)):
            key, value = rng.choice(TAGS[:2]), rng.choice([0.5, 2, -8, math.nan, math.inf])
            log.scalar(key, value, step)
            producer.log_value(key, value)
        producer.flush(step)
    producer.close()
    rig.drain()
    runfold("import", "logs")
    for ending in ["latest", *(f"iter:{step}" for step in range(40))]:
        keys = (f"{rig.keys.prefix}:{{{run}}}:{ending}" for run in ("a", rig.run))
        imported, logged = (rig.client.hgetall(key) | {b":time": 0} for key in keys)
        assert imported == logged
    found = [[(f.kind, f.since, f.where) for f in Reader(r).findings()] for r in ("a", rig.run)]
    assert found[0] == found[1] != []


def test_what_torchs_writer_writes(runfold, files):
    import torch
    from torch.utils.tensorboard import SummaryWriter

    samples = np.random.default_rng(0).normal(3, 1, 500)
    with SummaryWriter("logs/a") as writer:
        writer.add_scalar("old", 0.5, 3, walltime=1234.5)
        writer.add_scalar("new", 0.1, 3, new_style=True, double_precision=True)
        writer.add_text("note", "<b>é</b>", 3)
        writer.add_histogram("weights", samples, 3, bins=12)
        writer.add_histogram("wide", samples, 3)
        writer.add_image("picture", torch.zeros(3, 2, 2), 3)
        writer.add_scalars("pair", {"x": 1, "y": 2}, 3)
        writer.add_hparams({"lr": 0.01, "net": "mlp", "amp": True}, {"best": 0.75}, run_name=".")
    outcome = runfold("import", "logs")
    assert outcome.status == 0 and "left out: images (1)" in outcome.err
    result = results("a")[3]
    assert [result[key] for key in ("old", "new", "note")] == [0.5, 0.1, "<b>é</b>"]
    assert result.time == 1234.5
    counts, edges = np.histogram(samples, 12)
    assert result["weights:counts"] == counts.tolist()
    assert result["weights:edges"] == pytest.approx(edges.tolist())
    assert np.histogram(samples, result["wide:edges"])[0].tolist() == result["wide:counts"]
    assert [result["wide"], result["wide:count"]] == pytest.approx([samples.mean(), 500])
    assert Reader("a").config() == {"lr": 0.01, "net": "mlp", "amp": True}
    assert curve("a", "best") == {0: 0.75} and curve("a/pair_y", "pair") == {3: 2}
    assert Reader("a").latest()["weights:counts"] == counts.tolist()


def test_what_tensorflow_writes(runfold, files):
    log, samples = EventLog("logs/a"), np.random.default_rng(0).normal(3, 1, 500)
    log.summary(hparams_pb({"units": 32}, start_time_secs=0), 0)
    log.summary(histogram_pb("weights", samples, buckets=10), 1)
    log.summary(histogram_pb("empty", np.array([])), 1)
    log.summary(text_pb("table", [["a", "b"], ["c", "d"]]), 1)
    log.summary(text_pb("long", "é\n" * MAX_ITEM_BYTES), 1)
    for step, text in ((2, "first"), (2, "second"), (3, "bare")):
        summary = text_pb("note", text)
        if text != "first":  # TensorFlow 1 names a tag's plugin only once.
            summary.value[0].ClearField("metadata")
        log.summary(summary, step)
    said = runfold("import", "logs").err
    assert "empty histograms (1)" in said and "cut to 64 KiB: texts (1)" in said
    result, (counts, edges) = results("a")[1], np.histogram(samples, 10)
    assert result["weights:counts"] == counts.tolist()
    assert result["weights:edges"] == pytest.approx(edges.tolist())
    assert result["weights"] == pytest.approx(samples.mean(), abs=(edges[1] - edges[0]) / 2)
    assert result["table"] == [["a", "b"], ["c", "d"]]
    assert result["long"].startswith("é\n" * (MAX_ITEM_BYTES // 5))
    assert curve("a", "note") == {2: "second", 3: "bare"}
    assert Reader("a").config() == {"units": 32}


def test_odd_tags_steps_and_folders(runfold, files):
    log = EventLog("logs/{x}\t" + "y" * 200)
    for value, tag in enumerate(["loss:count", "loss", ":time", "a\nb", "", "a_b"]):
        log.scalar(tag, value, 0)
    log.summary(text_pb("loss", "words"), 0)
    log.scalar("loss", 1, -1)
    log.scalar("loss", 1, 2**60)
    EventLog("logs/empty")
    Path("logs/a-link").symlink_to(log.path.parent.name)
    Path("logs/empty/up").symlink_to("..")
    outcome = runfold("import", "logs", "--json")
    assert "negative or huge step, or no time (2)" in outcome.err and "renamed" in outcome.err
    assert "no run was made" in outcome.err and len(outcome.json()) == 2
    (name,) = [each["run"] for each in outcome.json() if each["points"]]
    assert name.startswith("(x)_yyy") and list(results(name)) == [0]
    keys = "loss_count", "loss", "_time", "a_b", "_", "a_b#2", "loss#2"
    assert [results(name)[0][key] for key in keys] == [0, 1, 2, 3, 4, 5, "words"]


@pytest.mark.parametrize("seed", range(12))
def test_a_damaged_file_gives_up_every_good_record(runfold, files, seed):
    rng, log = random.Random(seed), EventLog("logs")
    ends = [log.path.stat().st_size]
    for step in range(60):
        log.scalar("loss", step, step)
        ends.append(log.path.stat().st_size)
    whole = log.path.read_bytes()
    data = bytearray(whole[: rng.choice(ends[40:]) - rng.randint(1, 30)])
    for _ in range(3):
        at = rng.randrange(ends[30])
        data[at] ^= 1 << rng.randrange(8)
    data[(at := rng.randrange(ends[20])) : at + 100] = bytes(100)  # A hole, as after a crash.
    log.path.write_bytes(data)
    good = [n for n in range(60) if data[ends[n] : ends[n + 1]] == whole[ends[n] : ends[n + 1]]]
    outcome = runfold("import", "logs")
    assert outcome.status == 0 and "is damaged" in outcome.err and "no whole record" in outcome.err
    assert curve("logs", "loss") == {n: n for n in good}

    log.path.write_bytes(data + whole[len(data) :])  # The writer has gone on.
    assert "no whole record" not in runfold("import", "logs").err
    assert curve("logs", "loss") == {n: n for n in [*good, *range(good[-1], 60)]}


def test_a_run_that_was_logged_is_left_alone(runfold, rig, monkeypatch, tmp_path):
    EventLog("logs/run").scalar("loss", 1, 0)
    EventLog("logs/other").scalar("loss", 2, 0)
    with rig.producer(0, 1) as producer:
        producer.log_value("loss", 7)
        producer.flush(0)
    rig.send()

    def assert_refused():
        outcome = runfold("import", "logs")
        assert "was not imported" in outcome.out and "--run" in outcome.err
        assert outcome.status == 1
        assert curve("other", "loss") == {0: 2}

    assert_refused()  # No aggregator has seen it yet.
    monkeypatch.setenv("RUNFOLD_HISTORY", str(tmp_path / "history"))
    rig.drain()
    assert_refused()
    assert curve("run", "loss") == {0: 7}
    monkeypatch.setenv("RUNFOLD_URL", (tmp_path / "history").as_uri())
    assert_refused()
    assert curve("run", "loss") == {0: 7}
    assert runfold("import", "logs", "--run", "old").status == 0
    assert curve("old/run", "loss") == {0: 1}


@pytest.mark.parametrize("number", [0, 1], ids=["the same file name", "another"])
def test_another_folder_does_not_take_an_imported_runs_place(runfold, home, number):
    EventLog("first/a").scalar("loss", 1, 0)
    EventLog("second/a", number).scalar("loss", 2, 0)
    runfold("import", "first")
    outcome = runfold("import", "second")
    assert outcome.status == 1 and "lacks or has changed" in outcome.out
    assert curve("a", "loss") == {0: 1}


@pytest.mark.parametrize("has_history", [False, True])
@pytest.mark.parametrize("resume_from", [4, None])
def test_a_worker_goes_on_from_an_imported_run(runfold, rig, monkeypatch, has_history, resume_from):
    if has_history:
        os.mkdir("history")
        monkeypatch.setenv("RUNFOLD_HISTORY", "history")
    log = EventLog("logs/run")
    for step in range(10):
        log.scalar("loss", 1, step)
    log.scalar("early", 3, 1)
    runfold("import", "logs")
    with rig.producer(resume_from=resume_from) as producer:
        for step in (5, 6):
            producer.log_value("loss", 2)
            producer.flush(step)
    reader = rig.drain()
    expected = {step: 1 if step < 5 else 2 for step in range(7)}
    assert curve("run", "loss") == expected
    assert [(latest := reader.latest())["loss"], latest["early"], latest.iteration] == [2, 3, 6]
    assert [each["loss"] for each in rig.reader(attempt=0).history()] == [1] * 10

    assert runfold("import", "logs").status == 0
    log.scalar("loss", 1, 10)
    outcome = runfold("import", "logs")
    assert outcome.status == 1 and "workers have logged to that run" in outcome.out
    assert curve("run", "loss") == expected


@pytest.mark.parametrize("has_server", [False, True])
def test_with_nothing_set_up_the_next_command_shows_the_runs(
    runfold, monkeypatch, redis_binary, has_server
):
    monkeypatch.delenv("RUNFOLD_URL")
    monkeypatch.setenv("RUNFOLD_DATA_DIR", "data")
    if has_server:
        with local("data") as url, Producer("earlier", url=url) as metrics:
            metrics.log_value("loss", 1)
            metrics.flush(0)
    log = EventLog("logs/a")
    for step in range(2):
        log.scalar("loss", 0.5 + step, step)
        assert runfold("import", "logs").status == 0
        assert runfold("show", "a").row("loss")[1] == str(0.5 + step)
    listed = runfold("runs")
    assert "finished" in listed.row("a") and ("earlier" in listed.out) == has_server
    assert runfold("why", "a").status == 0
    assert runfold("mv", "a", "b").status == runfold("rm", "b").status == 0


def test_mistakes_are_named(runfold, files):
    path = EventLog("logs").path
    os.mkdir("empty")
    assert "No such file" in runfold("import", "nowhere").error()
    assert "no event files" in runfold("import", "empty").error()
    assert "is a file" in runfold("import", path).error()
    assert "on this machine" in runfold("import", "gs://bucket/logs").error()
    assert "brace" in runfold("import", "logs", "--run", "{a}").error(2)
