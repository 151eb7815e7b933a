"""The Reader, on results that come and change while it looks."""

import itertools
import math
import threading

import pytest
import redis

from runfold import Reader
from support.servers import poll
from support.simulation import Simulation


def take(results, count):
    return [(r.iteration, r.revision, r["x"]) for r in itertools.islice(results, count)]


def test_a_run_that_does_not_exist_reads_as_empty_and_reading_writes_nothing(sim):
    reader = sim.reader()
    assert (reader.get(0), reader.latest(), list(reader.history())) == (None, None, [])
    assert (reader.config(), reader.by_worker(0, "x"), reader.to_pandas().empty) == ({}, {}, True)
    with pytest.raises(TimeoutError, match="has no result"):
        reader.wait(0, timeout=0)
    assert sim.client.keys(f"{sim.keys.prefix}:*") == []


def test_wait_says_what_a_result_still_lacks_when_time_is_up(sim):
    sim.join(0, 2).flush(0, x=1)
    sim.drain()
    reader = sim.reader()
    assert reader.wait(0, timeout=0, keys=["x"]).status == "partial"
    with pytest.raises(TimeoutError, match=r"is partial, without \['1'\]"):
        reader.wait(0, timeout=0.01, complete=True)
    with pytest.raises(TimeoutError, match=r"lacks \['eval/accuracy'\]"):
        reader.wait(0, timeout=0.01, keys=["x", ("eval", "accuracy")])


@pytest.mark.parametrize("wanted", [{"complete": True}, {"keys": ["y"]}, {"keys": "y"}])
def test_wait_returns_the_revision_that_has_what_it_asked_for(sim, wanted):
    a, b = sim.ranks(2)
    a.flush(0, x=1)
    sim.drain()

    def come_once_it_waits():
        poll(lambda: sim.client.info("clients")["blocked_clients"])
        b.flush(0, y=2)
        sim.drain()

    reader, late = sim.reader(), threading.Thread(target=come_once_it_waits)
    late.start()
    assert reader.wait(0, timeout=30, **wanted) == {"x": 1, "y": 2}
    late.join()


def test_wait_names_a_server_that_is_down(own_server):
    with Reader("run", url=own_server.url) as reader, pytest.raises(TimeoutError, match="Redis at"):
        reader.wait(0, timeout=0.05)


def test_history_pages_through_iterations_in_numeric_order(sim):
    [a] = sim.ranks(1)
    iterations = [*range(0, 90, 3), 2**40]
    for iteration in reversed(iterations):
        a.flush(iteration, x=1)
    sim.step()
    history = sim.reader().history
    assert [result.iteration for result in history()] == iterations
    assert [result.iteration for result in history(start=4, stop=12)] == [6, 9]
    assert list(history(start=3, stop=3)) == []


def test_a_key_in_history_brings_its_derived_fields_and_no_others(sim):
    sim.join(0, 1).flush(0, loss=2, loss_aux=3, **{"loss/head": 4, "loss:head": 5})
    sim.step()
    history = sim.reader().history
    assert list(history(["loss"])) == [{"loss": 2, "loss:pooled": 2, "loss:count": 1}]
    assert list(history(["loss:count", ("loss", "head")])) == [{"loss:count": 1, "loss/head": 4}]


def test_follow_gives_what_there_is_and_then_each_change(sim):
    a, b = sim.ranks(2)
    a.flush(0, x=1)
    a.flush(1, x=1)
    sim.drain()
    results = sim.reader().follow()
    assert take(results, 2) == [(0, 0, 1), (1, 0, 1)]
    for _ in range(2):
        b.flush(0, x=2)
        sim.drain()
    a.flush(2, x=7)
    sim.drain()
    assert sorted(take(results, 2)) == [(0, 2, 5), (2, 0, 7)]


def test_follow_gives_an_iteration_again_when_its_total_is_corrected(sim):
    [a] = sim.ranks(1)
    for iteration in range(3):
        a.flush(iteration, x=("lifetime_sum", 10))
    sim.drain()
    results = sim.reader().follow()
    take(results, 3)
    a.flush(0, x=("lifetime_sum", 1))
    sim.drain()
    assert take(results, 3) == [(0, 1, 11), (1, 0, 21), (2, 0, 31)]


def test_follow_rescans_after_a_gap_in_the_notices_and_repeats_nothing(sim):
    [a] = sim.ranks(1)
    a.flush(0, x=1)
    sim.step()
    results = sim.reader().follow()
    take(results, 1)
    a.flush(0, x=1)  # The first scan, which is still under way, would find the later ones anyway.
    sim.drain()
    for iteration in (1, 2, 3):
        a.flush(iteration, x=1)
    sim.step()
    sim.client.xtrim(sim.keys.notices, 1, approximate=False)
    assert sorted(take(results, 4)) == [(0, 1, 2), (1, 0, 1), (2, 0, 1), (3, 0, 1)]
    a.flush(4, x=1)
    sim.step()
    assert take(results, 1) == [(4, 0, 1)]


def test_follow_goes_back_with_a_new_attempt(sim):
    old = sim.join(0, 1)
    for iteration in range(3):
        old.flush(iteration, x=1)
    sim.step()
    results = sim.reader().follow()
    take(results, 3)
    sim.join(0, 1, resume_from=0).flush(1, x=1)
    sim.step()
    again = next(results)
    assert (again.iteration, again.attempt) == (1, 1)


def test_follow_outlasts_a_broken_connection(own_server, caplog):
    sim = Simulation(own_server.start().url)
    [a] = sim.ranks(1)
    a.flush(0, x=1)
    sim.step()
    with Reader(sim.keys.run, url=own_server.url) as reader:
        results = reader.follow()
        take(results, 1)
        a.flush(1, x=2)
        sim.step()
        own_server.client.save()
        own_server.kill()
        restart = threading.Thread(target=lambda: poll(lambda: caplog.text) and own_server.start())
        restart.start()
        assert take(results, 1) == [(1, 0, 2)]
        restart.join()
    assert "trying again" in caplog.text
    sim.close()


def test_by_worker_gives_each_workers_own_value_in_worker_order(sim):
    for worker, losses in ((10, [1, 3]), (2, [math.nan, 5]), (3, [])):
        process = sim.join(worker, 3)
        for loss in losses:
            process.flush(0, loss=loss, steps=4)
    sim.guest("a").flush(0, loss=9)
    sim.drain()
    by_worker = sim.reader().by_worker
    assert list(by_worker(0, "loss").items()) == [("2", 5), ("10", 2), ("guest/a", 9)]
    assert (by_worker(0, "loss:nan"), by_worker(0, "steps")) == ({"2": 1}, {"2": 8, "10": 8})
    assert by_worker(0, "other") == by_worker(1, "loss") == {}


def test_by_worker_never_passes_off_one_attempts_values_as_anothers(sim):
    old = sim.join(0, 1)
    old.flush(0, x=1)
    old.flush(1, x=1)
    sim.join(0, 1, resume_from=0).flush(1, x=2)
    sim.drain()
    assert sim.reader().by_worker(1, "x") == {"0": 2}
    assert [sim.reader(0).by_worker(n, "x") for n in (0, 1)] == [{"0": 1}, {"0": 1}]


def test_to_pandas_has_a_row_for_each_iteration(sim):
    [a] = sim.ranks(1)
    a.flush(2, x=1)
    a.flush(5, x=2, y=3)
    sim.step()
    frame = sim.reader().to_pandas()
    assert frame["x"].to_dict() == {2: 1, 5: 2}
    assert frame["y"].isna().tolist() == [True, False]
    assert frame[":status"].tolist() == ["complete", "complete"]


def test_wait_does_not_wait_for_a_wrong_password_to_mend_itself(rig):
    url = rig.url.replace("//", "//nobody:wrong@")
    with Reader("run", url=url) as reader, pytest.raises(redis.AuthenticationError):
        reader.wait(0, timeout=1)
