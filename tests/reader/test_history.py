"""Runs read from files alone, and from Redis and files together."""

import json
import pickle
import shutil
import threading
from contextlib import closing
from itertools import islice

import numpy as np
import pandas
import pytest

from runfold import Producer, Reader
from runfold.config import settings as settings_module
from runfold.config.settings import SettingsError, load_settings
from runfold.reader.dashboard.view import ChartQuery, RunView
from runfold.reader.following.feed import ResultFeed
from runfold.reader.sources.opening import open_source
from runfold.reader.sources.values import Span
from support.delivery import complaints, flush_numbers, numbers
from support.histories import folder_of
from support.ports import free_port
from support.saved_runs import all_of, frame_row_by_row, play_two_attempts
from support.servers import poll
from support.watchers import log_items

SEALING = {"seal_bytes": 1}


@pytest.fixture
def history(tmp_path):
    return tmp_path / "history"


def in_redis(rig):
    return list(map(int, rig.client.zrange(rig.keys.current.iterations, 0, -1)))


def lose(rig):
    rig.client.delete(*rig.client.scan_iter(f"{rig.keys.prefix}:*"))


def count_to(rig, count, **settings):
    with rig.producer(0, 1) as producer:
        flush_numbers(producer, range(count))
    rig.drain(**settings)


def results_file(rig, history):
    return min((folder_of(rig.settings(history=history), "run") / "results").iterdir())


def test_a_run_reads_the_same_from_redis_from_files_and_from_both(rig, history, monkeypatch):
    play_two_attempts(rig, history=history)
    from_redis = all_of(rig.url)
    assert '{"0":106,"1":106.25}' in from_redis[None, "by_worker loss"]
    assert '{"0":11,"1":11.25}' in from_redis[0, "by_worker loss"]
    assert all_of(history.as_uri()) == from_redis

    rig.serve(history=history, redis_iterations=2, **SEALING)
    poll(lambda: in_redis(rig) == [7, 8])
    assert all_of(rig.url) == from_redis

    rig.close()
    lose(rig)
    monkeypatch.setenv("RUNFOLD_HISTORY", str(history))
    assert all_of(rig.url) == from_redis
    with closing(open_source(rig.settings())) as source:
        assert (source.run_names(), source.run("run").health().iterations) == (["run"], 9)


def test_readers_see_no_gap_and_no_repeat_while_results_leave_redis(rig, history):
    rig.serve(history=history, redis_iterations=5, lease_s=0.5, **SEALING)
    producer, total = rig.producer(0, 1), 500
    with closing(open_source(rig.settings())) as source:
        run = source.run("run")
        for start in range(0, total, 25):
            flush_numbers(producer, range(start, start + 25))
            rig.reader().wait(start, 30)
            listed = run.iterations()
            curves = [
                listed + 1,
                run.columns(listed, ["x"])["x"].numbers,
                numbers(rig.reader()),
                rig.reader().to_pandas()["x"],
            ]
            for curve in curves:
                assert len(curve) > start
                np.testing.assert_array_equal(curve, np.arange(len(curve)) + 1)
            assert run.count() > start and run.newest(30)[0] >= start - 29
            if start == 250:
                poll(lambda: in_redis(rig)[0] > 0)


def test_results_that_leave_in_the_middle_of_a_read_still_come(rig, history):
    count_to(rig, 60)
    results = rig.reader().history()
    first = next(results)
    rig.drain(history=history, redis_iterations=1, **SEALING)
    assert in_redis(rig) == [59]
    assert [each["x"] for each in (first, *results)] == list(range(1, 61))


def test_a_bulk_read_takes_saved_results_from_files_and_newer_ones_from_redis(rig, history):
    ranks = rig.ranks(2)
    flush_numbers(ranks[0], range(300))
    rig.drain(history=history)
    flush_numbers(ranks[1], [100, 101])
    flush_numbers(ranks[0], [300])
    rig.drain()  # With no history, so these three stay unsaved.
    rig.client.hset(rig.keys.current.result(7), "x", "-1")  # Shows which tier was read.
    wanted = [(n + 1) * (1 + (n in (100, 101))) for n in range(301)]
    assert list(rig.reader().to_pandas()["x"]) == numbers(rig.reader()) == wanted
    with closing(open_source(rig.settings())) as source:
        run = source.run("run")
        assert run.columns(run.iterations(), ["x"])["x"].numbers.tolist() == wanted


def test_a_history_that_is_needed_and_away_is_an_error_and_never_a_shorter_curve(
    rig, history, monkeypatch
):
    count_to(rig, 10, history=history, redis_iterations=2, **SEALING)
    moved = history.rename(history.with_name("moved"))
    reader = rig.reader()
    for read in (lambda: numbers(reader), reader.to_pandas, lambda: reader.get(0)):
        with pytest.raises(OSError, match=f"{history}.*run=run is missing: set `history`"):
            read()
    assert (reader.latest()["x"], [each["x"] for each in reader.history(start=8)]) == (10, [9, 10])
    monkeypatch.setenv("RUNFOLD_HISTORY", str(moved))
    assert numbers(rig.reader()) == list(range(1, 11))


def test_an_older_copy_of_the_history_is_refused(rig, history, monkeypatch):
    producer = rig.producer(0, 1)
    for start in (0, 5):
        flush_numbers(producer, range(start, start + 5))
        rig.drain(history=history, redis_iterations=1, **SEALING)
        if not start:
            monkeypatch.setenv("RUNFOLD_HISTORY", str(shutil.copytree(history, "copy")))
    with pytest.raises(OSError, match="run=run is an older copy"):
        numbers(rig.reader())


@pytest.mark.parametrize("fault", ["cut", "away"])
def test_redis_stands_in_for_a_history_that_is_not_needed(rig, history, caplog, fault):
    count_to(rig, 300, history=history)
    file = results_file(rig, history)
    file.write_bytes(file.read_bytes()[:-9]) if fault == "cut" else shutil.rmtree(history)
    reader = rig.reader()
    assert list(reader.to_pandas()["x"]) == numbers(reader) == list(range(1, 301))
    assert sum(str(history) in each for each in complaints(caplog)) == 1


def cut(file):
    file.write_bytes(file.read_bytes()[:-20])
    return file, "is cut or damaged"


def flipped(file):
    data = bytearray(file.read_bytes())
    data[60] ^= 0xFF
    file.write_bytes(data)
    return file, "is cut or damaged"


def deleted(file):
    file.unlink()
    return file, "is missing"


def foreign(file):
    pandas.DataFrame({"a": [1]}).to_parquet(stranger := file.with_name("mine.parquet"))
    return stranger, "is not this run's"


def later(file):
    run_file = file.parent.with_name("run.json")
    run_file.write_text(json.dumps(json.loads(run_file.read_text()) | {"version": 2}))
    return run_file, "was written by a later release"


@pytest.mark.parametrize("spoil", [cut, flipped, deleted, foreign, later])
@pytest.mark.parametrize("through_redis", [False, True])
def test_a_bad_file_is_named_with_its_cause(rig, history, spoil, through_redis):
    count_to(rig, 10, history=history, redis_iterations=1, **SEALING)
    file, cause = spoil(results_file(rig, history))
    reader = Reader("run", url=rig.url if through_redis else history.as_uri())
    for read in (reader.to_pandas, lambda: numbers(reader), lambda: reader.get(0)):
        with pytest.raises(OSError, match=f"{file} {cause}"):
            read()


@pytest.mark.parametrize("name", ["../outside", "..", "/outside", "a/../../outside", "%2E%2E"])
def test_a_runs_name_leads_nowhere_outside_the_folder(rig, history, name):
    count_to(rig, 1, history=history)
    folder = folder_of(rig.settings(history=history), "run")
    for place in (folder.parent, history, history.parent):
        shutil.copytree(folder, place / "outside")
    assert Reader(name, url=history.as_uri()).latest() is None
    rig.run = name
    count_to(rig, 2, history=history)
    assert numbers(Reader(name, url=history.as_uri())) == [1, 2]


def test_wait_and_follow_poll_a_folder_through_late_data_and_a_resume(rig, history):
    reader, ranks = Reader("run", url=history.as_uri()), rig.ranks(2)
    with pytest.raises(TimeoutError, match="there is no run 'run'"):
        reader.wait(0, 0.01)
    flush_numbers(ranks[0], range(3))
    saving = threading.Thread(target=rig.drain, kwargs={"history": history})
    saving.start()
    assert reader.wait(2, 30).status == "partial"
    saving.join()
    followed = reader.follow()
    assert [each["x"] for each in islice(followed, 3)] == [1, 2, 3]
    flush_numbers(ranks[1], [1])
    rig.drain(history=history)
    assert (next(followed)["x"], reader.wait(1, 30, complete=True)["x"]) == (4, 4)
    for each in ranks:
        each.close()
    log_items(rig.producer(0, 1, resume_from=0), [{"x": -1}], start=1)
    rig.drain(history=history)
    assert (next(followed)["x"], numbers(reader)) == (-1, [1, -1])


def test_a_save_reports_only_what_it_changed_however_its_files_are_merged(rig, history):
    producer = rig.producer(0, 1)
    run = open_source(load_settings(url=history.as_uri())).run("run")
    version, feed = run.changes(None).version, ResultFeed(run, back=None)
    for iteration in range(4):
        flush_numbers(producer, [iteration])
        rig.drain(history=history)
        version, spans = run.changes(version)
        assert spans == [Span(iteration, iteration + 1) if iteration else Span()]
        assert [each.iteration for each in feed.poll()] == [iteration]
    assert run.changes(version).spans == []


def test_by_worker_outlasts_sealing_also_before_the_save_and_with_late_keys(rig, history):
    ranks = rig.ranks(2)
    for rank, producer in enumerate(ranks):
        log_items(producer, [{"a": rank}])
    rig.drain(history=history, **SEALING)
    log_items(ranks[1], [{"late": 7}])
    rig.send()
    rig.serve(history=history, lease_s=60, **SEALING)
    reader = rig.reader()
    reader.wait(0, 30, keys=["late"])
    assert (reader.by_worker(0, "a"), reader.by_worker(0, "late")) == ({"0": 0, "1": 1}, {"1": 7})
    for rank, producer in enumerate(ranks):
        log_items(producer, [{"a": 5 + rank}], start=1)
    reader.wait(1, 30)
    poll(lambda: not rig.client.exists(rig.keys.held(1)))
    assert rig.client.exists(rig.keys.own(1)) and reader.by_worker(1, "a") == {"0": 5, "1": 6}


def test_by_worker_says_when_it_has_only_the_extremes(simulate, history, caplog):
    sim = simulate(history=history, **SEALING)
    for rank, sender in enumerate(sim.ranks(70)):
        sender.flush(0, loss=rank, **{"few": 1} if rank < 20 else {})
    sim.drain()
    assert sim.save() is None
    reader = sim.reader(None, from_files=True)
    assert (len(reader.by_worker(0, "few")), complaints(caplog)) == (20, [])
    assert sorted(reader.by_worker(0, "loss").values()) == [*range(8), *range(62, 70)]
    assert "the 8 lowest, the 8 highest" in complaints(caplog)[0]
    view = RunView(open_source(load_settings(url=history.as_uri())).run(sim.keys.run))
    assert [view.workers(key, None)["extremes"] for key in ("few", "loss")] == [False, True]


def test_the_dashboard_reads_a_saved_curve_in_one_request(rig, history):
    count_to(rig, 600, history=history)
    for url in (rig.url, history.as_uri()):
        with closing(RunView(open_source(load_settings(url=url)).run("run"))) as view:
            assert view.charts(ChartQuery(["x"]))["progress"] == 1
            assert [row["values"][-1] for row in view.workers("x", None)["workers"]] == [600]


def test_a_frame_of_some_keys_has_their_fields_and_no_others(rig, history, caplog):
    play_two_attempts(rig, history=history)
    for url in (rig.url, history.as_uri()):
        reader = Reader("run", url=url)
        wanted = frame_row_by_row(reader.history(["loss", "big"]))
        assert "loss:count" in wanted and "steps" not in wanted
        wanted = wanted[[name for name in wanted if name[0] != ":" or name == ":time"]]
        pandas.testing.assert_frame_equal(reader.to_pandas(["loss", "big", ":time", "los"]), wanted)
        assert reader.to_pandas("los").shape == (9, 0)
    assert "no key 'los'" in complaints(caplog)[-1]


def test_with_no_url_and_no_server_a_reader_finds_the_local_history(rig, monkeypatch):
    count_to(rig, 3, history=rig.settings().data_dir / "history")
    monkeypatch.delenv("RUNFOLD_URL")
    monkeypatch.setattr(settings_module, "DEFAULT_URL", f"redis://127.0.0.1:{free_port()}")
    assert numbers(Reader("run")) == [1, 2, 3]
    lose(rig)
    monkeypatch.setattr(settings_module, "DEFAULT_URL", rig.url)
    assert numbers(Reader("run")) == []  # A server that answers is what was meant.


def test_no_pickle_holds_a_stores_credentials(rig, monkeypatch):
    url = f"s3://KEYID:hunter2@bucket/x?region=us-east-1&endpoint_override=127.0.0.1:{free_port()}"
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("RUNFOLD_HISTORY", url)
    for each in (Reader("run", url=url), rig.reader(), rig.producer(0, 1)):
        data = pickle.dumps(each)
        assert b"hunter2" not in data and b"KEYID" not in data
        pickle.loads(data).close()


def test_a_producer_refuses_a_history_for_its_url(history):
    with pytest.raises(SettingsError, match="can only be read; this needs a server"):
        Producer("run", url=history.as_uri())
