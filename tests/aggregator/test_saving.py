"""When real aggregators save a run, and let its results leave Redis."""

import json
from pathlib import Path

import pytest

import runfold
from runfold.aggregator.service.housekeeping import remove_run
from runfold.core.stored.keys import RunKeys, runs_key
from runfold.history.errors import HistoryError
from runfold.reader.sources.opening import open_source
from support.delivery import flush_numbers, numbers
from support.histories import Mount, queried
from support.servers import poll
from support.stored import restore

V1_RUN = Path(__file__).parents[1] / "fixtures" / "v1" / "run.json"


def test_history_trails_a_live_run_and_is_whole_when_its_aggregator_stops(rig, tmp_path):
    given = {"history": tmp_path / "history", "lease_s": 0.5}
    aggregator, producer, reader = rig.serve(**given), rig.producer(0, 1), rig.reader()
    settings = rig.settings(**given)
    for iteration in range(2):
        flush_numbers(producer, [iteration])
        poll(lambda n=iteration: patiently(lambda: n in queried(settings, "run")))
    flush_numbers(producer, [2])
    reader.wait(2, 30)
    aggregator.stop()
    assert sorted(queried(settings, "run")) == [0, 1, 2]


def patiently(query):
    try:
        return query()
    except Exception:  # Another tool may miss a file that is being replaced.
        return False


def test_a_drain_publishes_all_and_then_says_that_history_cant_be_written(rig, tmp_path):
    (tmp_path / "file").touch()
    flush_numbers(rig.producer(0, 1), range(3))
    with pytest.raises(HistoryError, match=r"file/history.*Not a directory"):
        rig.drain(history=tmp_path / "file" / "history", redis_iterations=1)
    assert numbers(rig.reader()) == [1, 2, 3]


@pytest.mark.parametrize("is_alone", [True, False], ids=["one worker", "the whole job"])
def test_with_the_store_away_only_a_true_resume_waits_for_it(rig, tmp_path, is_alone):
    def train(workers, iterations):
        for iteration in iterations:
            for worker in workers:
                worker.log_value("steps", 1, reduce="lifetime_sum")
                worker.flush(iteration)
        rig.send()

    mount = Mount(tmp_path / "disk")
    settings = {"history": mount.history, "redis_iterations": 3}
    first, second = rig.ranks(2)
    train([first, second], range(10))
    second.close()
    if not is_alone:
        first.close()
    reader = rig.drain(**settings)
    with mount.away():
        aggregator = rig.serve(**settings)
        second = rig.producer(1, 2, resume_from=4)  # Until rank 0 goes on, this is a resume.
        poll(lambda: aggregator.counts()["reloads"])
        if is_alone:
            train([first, second], range(10, 30))
            poll(lambda: rig.hash(29).get("steps") == "60")
        else:
            train([rig.producer(0, 2, resume_from=4), second], range(5, 30))
            reloads = aggregator.counts()["reloads"]
            poll(lambda: aggregator.counts()["reloads"] > reloads + 1)
            assert rig.hash()[":iteration"] == "9"
    assert reader.wait(29, timeout=60, complete=True).attempt == (0 if is_alone else 1)
    assert [each["steps"] for each in reader.history()] == list(range(2, 62, 2))


def test_an_idle_run_of_the_first_release_gains_history(own_server, own_rig, monkeypatch, tmp_path):
    own_server.start()
    monkeypatch.setenv("RUNFOLD_PREFIX", "runfold")
    own_rig.run, own_rig.keys = "golden", RunKeys("runfold", "golden")
    stored, client = json.loads(V1_RUN.read_text()), own_rig.client
    restore(client, "runfold", stored)
    # As if all that it had been sent were published long ago.
    client.delete(own_rig.keys.waiting)
    client.xtrim(own_rig.keys.snapshots, 0, approximate=False)
    client.xgroup_destroy(own_rig.keys.snapshots, "aggregators")
    client.hset(own_rig.keys.meta, "due", "inf")
    before = [list(own_rig.reader(attempt=n).history()) for n in (0, 1)]
    given = {"history": tmp_path / "history", "redis_iterations": 1}
    own_rig.serve(**given)
    poll(lambda: client.zcard(own_rig.keys.current.iterations) == 1, 60)
    files = own_rig.settings(**given).history_address.url
    after = [list(runfold.Reader("golden", url=files, attempt=n).history()) for n in (0, 1)]
    assert after == before


def test_old_results_of_an_idle_run_leave_as_the_server_nears_its_limit(
    own_server, own_rig, tmp_path
):
    client, given = own_server.start().client, {"history": tmp_path / "history"}
    producer = own_rig.producer(0, 1)
    for iteration in range(80):
        producer.log_value("text", "x" * 20_000, reduce="item")
        producer.flush(iteration)
    own_rig.drain(seal_bytes=1, **given)
    assert client.zcard(own_rig.keys.current.iterations) == 80
    producer.close()
    own_rig.drain(**given)
    client.config_set("maxmemory", int(client.info("memory")["used_memory"] / 0.9))
    reader = own_rig.drain(**given)
    assert 10 <= client.zcard(own_rig.keys.current.iterations) <= 40
    assert [each.iteration for each in reader.history()] == list(range(80))


@pytest.mark.parametrize("has_redis", [True, False])
def test_a_local_run_resumes_with_its_totals(redis_binary, monkeypatch, tmp_path, has_redis):
    if not has_redis:
        monkeypatch.setenv("PATH", str(tmp_path))
    for resume_from, iterations in ((None, range(4)), (2, range(3, 5))):
        with (
            runfold.local(tmp_path / "data") as url,
            runfold.Producer("run", url=url, resume_from=resume_from) as metrics,
        ):
            for iteration in iterations:
                metrics.log_value("steps", 10 if resume_from else 1, reduce="lifetime_sum")
                metrics.flush(iteration)
    saved = runfold.Reader("run", url=(tmp_path / "data" / "history").as_uri())
    assert [each["steps"] for each in saved.history()] == [1, 2, 3, 13, 23]


def test_a_reader_of_the_stand_in_finds_the_runs_of_earlier_days(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with runfold.local(tmp_path / "data") as url, runfold.Producer("run", url=url) as metrics:
        flush_numbers(metrics, range(3))
    with runfold.local(tmp_path / "data") as url:
        assert numbers(runfold.Reader("run", url=url)) == [1, 2, 3]


def test_an_aggregator_names_its_history_for_runs_that_redis_has_lost(
    own_server, own_rig, tmp_path
):
    client, given = own_server.start().client, {"history": tmp_path / "history"}
    with own_rig.producer(0, 1) as producer:
        flush_numbers(producer, range(3))
    own_rig.drain(**given)
    client.flushall()
    poll(own_rig.serve(**given).is_connected)
    assert numbers(own_rig.reader()) == [1, 2, 3]
    assert open_source(own_rig.settings()).run_names() == [own_rig.run]
    remove_run(own_rig.settings(), own_rig.run)
    assert not list(given["history"].rglob("run.json"))


@pytest.mark.parametrize("is_daemon", [True, False])
def test_a_finished_run_catches_up_with_its_history_after_a_restart_from_an_old_dump(
    own_server, own_rig, tmp_path, is_daemon
):
    client, given = own_server.start().client, {"history": tmp_path / "history"}
    dumps = []
    for resume_from, iterations in ((None, range(3)), (2, range(3, 5))):
        with own_rig.producer(0, 1, resume_from=resume_from) as producer:
            flush_numbers(producer, iterations)
        whole = numbers(own_rig.drain(**given))
        dumps.append({key: client.dump(key) for key in client.scan_iter()})
    client.flushall()
    for key, data in dumps[0].items():
        client.restore(key, 0, data)
    client.zadd(runs_key(own_rig.keys.prefix), {own_rig.run: 0})  # Nobody has asked for long.
    assert len(whole) == 5 and numbers(own_rig.reader()) == whole[:3]
    (own_rig.serve if is_daemon else own_rig.drain)(**given)
    poll(lambda: numbers(own_rig.reader()) == whole)


def test_a_history_beside_the_working_directory_outlasts_that(rig, monkeypatch, tmp_path):
    (tmp_path / "job").mkdir()
    monkeypatch.chdir(tmp_path / "job")
    with rig.producer(0, 1) as producer:
        flush_numbers(producer, range(4))
    rig.drain(history="../history", redis_iterations=1)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job").rmdir()
    assert numbers(rig.reader()) == [1, 2, 3, 4]
