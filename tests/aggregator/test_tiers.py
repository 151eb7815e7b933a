"""A run between Redis and its history, under a simulated clock."""

import errno
import json
import shutil
import threading
from contextlib import closing
from dataclasses import replace

import pytest

from runfold.aggregator.store import tiers
from runfold.aggregator.tiers import attempts, files, job, keeper, results, room
from runfold.history import compaction
from runfold.history.errors import Cause, HistoryError
from runfold.history.store import HistoryStore
from support import stored
from support.histories import Mount, folder_of, in_turn, queried
from support.simulation import Simulation

START_THREAD = job.start


@pytest.fixture
def mount(tmp_path, monkeypatch):
    in_turn(monkeypatch)
    monkeypatch.setattr(files, "_RETRY_S", 0)
    return Mount(tmp_path / "disk")


@pytest.fixture
def sim(simulate, mount):
    return simulate(history=mount.history, redis_iterations=3)


@pytest.fixture
def small_pages(monkeypatch):
    """So that a run of a few hundred iterations has many pages and files."""
    for module in (results, attempts):
        monkeypatch.setattr(module, "PAGE_FIELDS", 400)
    monkeypatch.setattr(tiers, "SAVE_FIELDS", 300)
    monkeypatch.setattr(keeper, "SAVE_FIELDS", 1_500)
    monkeypatch.setattr(tiers, "_PAGE", 30)
    monkeypatch.setattr(room, "_HIDDEN_KEPT", 5)
    monkeypatch.setattr(compaction, "FULL_BYTES", 8_000)


def train(sim, workers, iterations, steps=1):
    for iteration in iterations:
        for worker in workers:
            worker.flush(iteration, loss=iteration, steps=steps)
    sim.step()


def finish(sim):
    sim.drain()
    assert sim.save() is None


def in_files(sim, key, table="results"):
    found = queried(sim.settings, sim.keys.run, table)
    return {iteration: own[key] for iteration, own in sorted(found.items()) if key in own}


def everywhere(sim, key):
    """A key's curve, having checked that a Reader and DuckDB find the same."""
    assert in_files(sim, key) == sim.column(key)
    return sim.column(key)


def change_settings(sim, **changes):
    sim.settings = replace(sim.settings, **changes)
    sim.take_over()


def test_redis_keeps_the_newest_results_and_nothing_of_the_others(sim):
    for attempt, resume_from in enumerate([None, 4]):
        ranks = sim.ranks(2, resume_from=resume_from, config=json.dumps({"attempt": attempt}))
        train(sim, ranks, range(5 * attempt, 20 + attempt))
        for rank in ranks:
            rank.close()
    sim.wait(4000)
    sim.wait(4000)
    finish(sim)
    assert everywhere(sim, "steps") == {n: 2 * (n + 1) for n in range(21)}
    assert in_files(sim, "steps", "workers")[7] == {"0": 1, "1": 1}
    assert list(in_files(sim, "loss", "attempts/0/results")) == list(range(5, 20))
    names = {key.decode().partition("}:")[2] for key in sim.client.keys(f"{sim.keys.base}:*")}
    assert {name for name in names if ":" in name} == {"iter:18", "iter:19", "iter:20"}
    assert [sim.client.zcard(key) for key in (sim.keys.layers, sim.keys.totals)] == [3, 3]
    assert (sim.client.hlen(sim.keys.shelf), names & {"unsaved", "withdrawn"}) == (2, set())
    assert sim.client.hget(sim.keys.current.latest, "steps") == b"42"
    described = json.loads((folder_of(sim.settings, sim.keys.run) / "run.json").read_text())
    assert described["config"] == {"attempt": 1}
    assert described["attempts"] == [
        {"parent": None, "resume_from": None, "config": {"attempt": 0}},
        {"parent": 0, "resume_from": 4, "config": {"attempt": 1}},
    ]


def test_a_late_worker_and_a_late_key_reach_iterations_that_have_left(sim, small_pages):
    early, late = sim.ranks(2)
    train(sim, [early], range(0, 180, 3))
    finish(sim)
    late.flush(3, loss=5, steps=1000)
    finish(sim)
    sim.wait(4000)
    sim.guest("judge").flush(6, score=9)
    late.flush(6, loss=8)
    finish(sim)
    assert everywhere(sim, "steps") == {3 * n: n + 1 + 1000 * (n > 0) for n in range(60)}
    assert (sim.get(3).status, sim.get(3)["loss"], sim.get(6)["loss"]) == ("complete", 4, 7)
    own = queried(sim.settings, sim.keys.run, "workers")
    assert own[3]["loss"] == {"0": 3, "1": 5}
    assert own[6] == {"loss": {"0": 6, "1": 8}, "steps": {"0": 1}, "score": {"guest/judge": 9}}
    assert sim.reader().latest()["score"] == 9 and sim.in_redis() == [171, 174, 177]


def test_late_data_of_an_earlier_attempt_corrects_that_attempts_files(sim):
    early, late = sim.ranks(2)
    late.held = True
    train(sim, [early, late], range(8))
    early.die(), late.die()
    sim.wait(100)
    train(sim, sim.ranks(2, resume_from=3), range(4, 6))
    finish(sim)
    assert in_files(sim, "steps", "attempts/0/results") == {n: n + 1 for n in range(4, 8)}
    late.release()
    finish(sim)
    assert in_files(sim, "steps", "attempts/0/results") == {n: 2 * n + 2 for n in range(4, 8)}
    assert everywhere(sim, "steps") == {n: 2 * n + 2 for n in range(6)}


def test_keep_iterations_applies_to_both_tiers_and_totals_outlast_it(simulate, mount):
    sim = simulate(history=mount.history, redis_iterations=2, keep_iterations=6)
    [worker] = sim.ranks(1)
    for first in range(0, 20, 5):
        train(sim, [worker], range(first, first + 5))
        finish(sim)
    assert everywhere(sim, "steps") == {n: n + 1 for n in range(14, 20)}
    assert list(in_files(sim, "steps", "workers")) == list(range(14, 20))
    worker.close()
    train(sim, sim.ranks(1, resume_from=9), [10], steps=100)
    finish(sim)
    assert everywhere(sim, "steps") == {10: 110}
    assert sim.column("steps", attempt=0) == {n: n + 1 for n in range(14, 20)}


def test_an_earlier_attempt_keeps_what_lies_under_the_results_that_were_removed(simulate, mount):
    sim = simulate(history=mount.history, redis_iterations=2, keep_iterations=6)
    for resume_from, iterations in ((None, range(6)), (2, range(3, 12))):
        [worker] = sim.ranks(1, resume_from=resume_from)
        train(sim, [worker], iterations)
        worker.close()
        finish(sim)
    assert list(everywhere(sim, "loss")) == list(range(6, 12))
    for from_files in (False, True):
        earlier = sim.reader(attempt=0, from_files=from_files)
        assert [each["loss"] for each in earlier.history()] == [3, 4, 5]
        assert earlier.by_worker(4, "loss") == {"0": 4}


def test_running_a_long_run_again_never_brings_all_of_it_back_at_once(sim, small_pages):
    [worker] = sim.ranks(1)
    train(sim, [worker], range(180))
    worker.close()
    finish(sim)
    apply, most = sim._store.apply, []

    def watch(*arguments):
        apply(*arguments)
        most.append(sim.client.zcard(sim.keys.layers))

    sim._store.apply = watch
    train(sim, sim.ranks(1, resume_from=-1), range(10), steps=5)
    finish(sim)
    assert 10 < max(most) < 120 and most[-1] < 10
    assert everywhere(sim, "steps") == {n: 5 * n + 5 for n in range(10)}
    assert in_files(sim, "steps", "attempts/0/results") == {n: n + 1 for n in range(180)}


def test_a_save_of_many_pages_shows_nothing_until_it_is_whole(simulate, mount, small_pages):
    sim = simulate()
    [worker] = sim.ranks(1)
    train(sim, [worker], range(100))
    change_settings(sim, history=simulate(history=mount.history).settings.history)
    for _ in range(3):
        sim.step()
    assert any((folder_of(sim.settings, sim.keys.run) / "private/staged").iterdir())
    assert (in_files(sim, "loss"), sim.mark().serial) == ({}, 0)
    sim.take_over()
    train(sim, [worker], range(100, 110))
    finish(sim)
    assert everywhere(sim, "steps") == {n: n + 1 for n in range(110)}
    assert not any((folder_of(sim.settings, sim.keys.run) / "private/staged").iterdir())


def test_a_backlog_over_hidden_iterations_that_have_left_takes_few_commits(sim, monkeypatch):
    monkeypatch.setattr(room, "_HIDDEN_KEPT", 1)
    train(sim, sim.ranks(1), range(100))
    [worker] = sim.ranks(1, resume_from=-1)
    finish(sim)
    assert sim.client.zcard(sim.keys.layers) < 5
    before = int(sim.client.hget(sim.keys.meta, "commit"))
    train(sim, [worker], range(100), steps=2)
    assert int(sim.client.hget(sim.keys.meta, "commit")) - before < 10
    finish(sim)
    assert everywhere(sim, "steps") == {n: 2 * (n + 1) for n in range(100)}
    assert sim.column("steps", attempt=0) == {n: n + 1 for n in range(100)}


# A store that fails


def test_with_the_store_away_only_what_needs_it_waits(sim, mount, caplog):
    [worker] = sim.ranks(1)
    train(sim, [worker], range(10))
    finish(sim)
    with mount.away():
        sim.guest("judge").flush(2, score=9, steps=100)
        train(sim, [worker], range(10, 15))
        sim.take_over()
        train(sim, [worker], range(15, 20))
        assert sim.save() is not None
        assert sim.in_redis() == list(range(7, 20))
        assert str(mount.history) in sim.mark().fault and sim.mark().fault in caplog.text
    finish(sim)
    assert everywhere(sim, "steps") == {n: n + 1 + 100 * (n >= 2) for n in range(20)}
    assert (sim.get(2)["score"], sim.mark().fault, sim.in_redis()) == (9, "", [17, 18, 19])


def test_a_worker_that_comes_back_needs_no_store_for_a_key_that_is_seldom_logged(sim, mount):
    first, second = sim.ranks(2)
    for iteration in (0, 19):
        first.flush(iteration, score=iteration)
    train(sim, [first, second], range(20))
    second.close()
    finish(sim)
    sim.take_over()
    with mount.away():
        second = sim.join(1, 2, resume_from=18)  # A resume would take `latest` back to iteration 0.
        with pytest.raises(HistoryError):
            sim.step()
        for worker in (first, second):
            worker.flush(20, loss=20, steps=1)
        sim._store.read_new(100, 0)  # So the successor takes these together with the join.
        sim.take_over()
        sim.step()
        assert (sim.get(20)["steps"], sim.reader().latest()["score"]) == (42, 19)


def test_a_store_that_hangs_holds_up_no_result(sim, monkeypatch):
    [worker] = sim.ranks(1)
    train(sim, [worker], range(10))
    finish(sim)
    answers, explaining = threading.Event(), HistoryStore.explaining
    monkeypatch.setattr(job, "start", START_THREAD)
    monkeypatch.setattr(
        HistoryStore, "explaining", lambda *words: answers.wait(60) and explaining(*words)
    )
    sim.take_over()
    sim.guest("judge").flush(2, score=9)
    train(sim, [worker], range(10, 20))
    assert sim.in_redis() == list(range(7, 20)) and not answers.is_set()
    answers.set()
    finish(sim)
    assert (list(everywhere(sim, "loss")), everywhere(sim, "score")) == (list(range(20)), {2: 9})


def test_a_full_disk_is_named_and_its_tries_leave_no_files(sim, monkeypatch):
    [worker] = sim.ranks(1)
    train(sim, [worker], range(5))
    finish(sim)
    write, folder = HistoryStore.write, folder_of(sim.settings, sim.keys.run)

    def write_while_there_is_room(store, path, data):
        if len(list(folder.glob("private/staged/*"))) == 2:
            with store.explaining(path):
                raise OSError(errno.ENOSPC, "")
        write(store, path, data)

    with monkeypatch.context() as patch:
        patch.setattr(HistoryStore, "write", write_while_there_is_room)
        train(sim, [worker], range(5, 10))
        assert sim.save().cause is Cause.FULL
    assert ".parquet can't be written, because the disk is full" in sim.mark().fault
    assert not list(folder.glob("private/staged/*")) and sim.in_redis() == list(range(5, 10))
    finish(sim)
    assert list(everywhere(sim, "loss")) == list(range(10))


def test_a_folder_that_is_gone_is_written_anew_only_if_redis_has_all(simulate, mount):
    whole, part = (simulate(history=mount.history, redis_iterations=n) for n in (None, 3))
    for sim in (whole, part):
        train(sim, sim.ranks(1), range(10))
        finish(sim)
        shutil.rmtree(folder_of(sim.settings, sim.keys.run))
        sim.take_over()
    assert whole.save() is None and list(everywhere(whole, "loss")) == list(range(10))
    assert part.save().cause is Cause.MISSING
    assert not folder_of(part.settings, part.keys.run).exists()


def test_an_aggregator_without_the_setting_reads_history_and_leaves_word_for_one_with_it(sim):
    [worker], history = sim.ranks(1), sim.settings.history
    train(sim, [worker], range(10))
    finish(sim)
    change_settings(sim, history=None)
    sim.guest().flush(1, steps=100)
    finish(sim)
    assert sim.column("steps")[9] == 110
    change_settings(sim, history=history)
    assert in_files(sim, "steps")[9] == 10
    finish(sim)
    assert everywhere(sim, "steps")[9] == 110 and len(in_files(sim, "steps", "workers")[1]) == 2


# A Redis that has lost the run


def replay(sim, *senders):
    for sender in senders:
        for data in sender.sent:
            sim.append(data, late=1)


def test_after_a_wipe_a_replay_counts_nothing_twice_and_brings_what_was_not_merged(sim):
    ahead, behind = sim.ranks(2)
    actor = sim.guest()
    actor.flush(episodes=1)
    train(sim, [ahead, behind], range(6))
    train(sim, [ahead], range(6, 9))
    assert sim.save() is None
    train(sim, [behind], [6])
    sim.wipe()
    sim.step()
    assert (sim.state().lost, sim.reader().latest()["steps"]) == (3, 12)
    replay(sim, behind, actor, ahead)
    train(sim, [behind], range(7, 9))
    finish(sim)
    assert everywhere(sim, "steps") == {n: 2 * n + 2 for n in range(9)}
    assert everywhere(sim, "episodes") == {0: 1}
    assert (sim.state().lost, sim.state().refused) == (0, 0)


def test_a_resume_while_the_store_is_away_is_put_right_when_it_is_back(sim, mount):
    [worker] = sim.ranks(1)
    train(sim, [worker], range(10))
    worker.close()
    finish(sim)
    sim.wipe()
    with mount.away():
        [worker] = sim.ranks(1, resume_from=7, config='{"lr":2}')
        train(sim, [worker], range(8, 12), steps=10)
        worker.close()
        sim.wait(4000)
        sim.wait(4000)
        assert sim.in_redis() == [8, 9, 10, 11]
    assert sim.save() is None
    finish(sim)
    assert list(everywhere(sim, "steps").values()) == [*range(1, 9), 18, 28, 38, 48]
    assert (sim.reader().config(), sim.state().lost) == ({"lr": 2}, 0)
    assert "rewritten" in [notice["kind"] for notice in sim.notices()]


def test_a_server_that_restarts_from_an_old_dump_takes_what_history_has(sim):
    [worker] = sim.ranks(1)
    train(sim, [worker], range(5))
    finish(sim)
    dump = stored.dump(sim.client, sim.keys.base)
    train(sim, [worker], range(5, 10))
    finish(sim)
    sim.wipe()
    sim.client.delete(sim.keys.snapshots)
    stored.restore(sim.client, sim.keys.base, dump)
    train(sim, [worker], [10])
    assert sim.save() is None
    finish(sim)
    assert everywhere(sim, "steps") == {n: n + 1 for n in range(11)}
    assert (sim.state().lost, sim.client.xlen(sim.keys.snapshots)) == (0, 1)


def test_another_runs_folder_of_the_same_name_is_left_alone(sim, shared_server):
    train(sim, sim.ranks(1), range(5))
    finish(sim)
    sim.wipe()
    with closing(Simulation(shared_server.url)) as other:
        other.keys = sim.keys
        train(other, other.ranks(1), range(2), steps=7)
        change_settings(other, history=sim.settings.history)
        assert other.save().cause is Cause.TAKEN
        assert "runfold mv" in other.mark().fault and other.in_redis() == [0, 1]
    assert in_files(sim, "steps") == {n: n + 1 for n in range(5)}
