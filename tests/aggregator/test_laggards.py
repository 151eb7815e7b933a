"""A sealed iteration takes a worker that it lacks, against a run in which nothing is sealed."""

import math
import os
import random
from pathlib import Path
from runpy import run_path

import pytest
from pytest import approx

from runfold.aggregator.run import retention
from runfold.core.merge import merge, merge_onto
from runfold.core.reducers import CHOICES
from runfold.core.remainder import Remainder
from runfold.core.stored.text import render
from runfold.history.folder import History
from runfold.history.names import RECORDS
from support.offline import Offline, by_hand, decoded, floats

REDUCERS = ["mean", "sum", "lifetime_sum", "summary", "min", "percentiles", "sketch"]


def on_the_shelf(sim):
    return sum(map(len, sim.client.hvals(sim.keys.shelf)))


def saved_records_bytes(sim):
    history = History(sim.settings.history_address, sim.keys.prefix).run(sim.keys.run)
    records = [each for rows in history.rows(RECORDS) for each in rows.records()]
    return sum(len(data) for each in records for data in each.by_name.values())


def all_of(reader):
    about = "iteration", "status", "workers", "expected", "missing"
    return [([getattr(each, name) for name in about], dict(each)) for each in reader.history()]


def play(sim, seed, restarts):
    """Four ranks at paces of their own, some of which flush an iteration twice or skip one.

    With `restarts`, one of them or the whole job is now and then killed, and goes on.
    """
    chance, ranks, places, idle = random.Random(seed), sim.ranks(4), [0] * 4, set()
    while min(places) < 12:
        going = [n for n, place in enumerate(places) if place < 12]
        [n] = chance.choices(going, [3**n for n in going])
        keys = chance.sample(REDUCERS, chance.randint(1, len(REDUCERS)))
        values = {
            key: (key, chance.choice([chance.gauss(5, 9)] * 9 + [float("nan")])) for key in keys
        }
        ranks[n].flush(places[n], **values)
        step = chance.choice([0, 1, 1, 1, 2])
        places[n] += step if places[n] < max(places) - 2 else max(step, 1)
        # Several that have come back and are yet to flush could be a restart of the whole job.
        idle.discard(n)
        if restarts and step and places[n] < 12 and not idle and (event := chance.random()) < 0.3:
            idle = {n} if event < 0.26 else set()
            restart(sim, ranks, places, chance, n if idle else None)
        event = chance.random()
        if event < 0.4:
            sim.wait(31)
        elif event < 0.5:
            sim.crash_after(chance.randrange(4))
        elif event < 0.6 and sim.settings.history:
            assert sim.save() is None
    for rank in ranks:
        rank.close()
    sim.wait(16)
    sim.drain()


def restart(sim, ranks, places, chance, alone):
    sim.guest().flush(chance.randint(0, max(places)), **{f"score{len(sim.senders)}": 1})
    sim.senders[-1].close()
    if alone is None:
        places[:] = [min(places)] * len(ranks)
        for rank in ranks:
            rank.die()
        ranks[:] = sim.ranks(len(ranks), resume_from=places[0] - 1)
    else:
        ranks[alone].die()
        resume_from = chance.choice([None, places[alone] - 1])
        ranks[alone] = sim.join(alone, len(ranks), resume_from=resume_from)


@pytest.mark.parametrize("seed", range(int(os.environ.get("LAG_SEEDS", 2))))
@pytest.mark.parametrize("history", [None, "history"])
@pytest.mark.parametrize("restarts", [False, True], ids=["steady", "restarts"])
def test_sealing_changes_no_result_however_far_ranks_lag(simulate, seed, history, restarts):
    plain = simulate(history=history)
    sealing = simulate(seal_bytes=1, history=history, redis_iterations=1)
    for sim in (plain, sealing):
        play(sim, seed, restarts)
    assert (sealing.dead_letters(), sealing.state().held_bytes) == ([], 0)
    wanted, got = all_of(plain.reader()), all_of(sealing.reader())
    assert [about for about, _ in got] == [about for about, _ in wanted]
    for (_, fields), (_, exact) in zip(got, wanted, strict=True):
        for name in [name for name in exact if name.endswith("_workers")]:
            assert fields.pop(name) == exact.pop(name)
        assert fields == approx(exact, rel=1e-12, abs=1e-12, nan_ok=True)
    if history:
        assert sealing.save() is None
        for each in plain.reader().history():
            own = approx(plain.reader().by_worker(each.iteration, "mean"), nan_ok=True)
            assert sealing.reader(from_files=True).by_worker(each.iteration, "mean") == own


def test_a_rank_that_was_away_is_taken_long_after_and_its_remainders_go(simulate):
    sim = simulate(seal_bytes=1)
    a, b = sim.ranks(2)
    b.held = True
    b.die()
    for iteration in range(3):
        for value, rank in enumerate((a, b), 1):
            rank.flush(iteration, loss=value, steps=10)
    a.close()
    sim.wait(31)
    sim.wait(100_000)
    assert (sim.client.xlen(sim.keys.snapshots), sim.get(2).missing) == (0, ["1"])
    assert on_the_shelf(sim)
    b.close()
    b.release()
    sim.drain()
    assert (sim.column("loss"), sim.column("steps")[2]) == (dict.fromkeys(range(3), 1.5), 60)
    assert (sim.get(2).status, sim.dead_letters(), on_the_shelf(sim)) == ("complete", [], 0)


def test_samples_are_kept_only_while_the_laggard_lives(simulate):
    sim, chance = simulate(seal_bytes=1), random.Random(0)
    a, b = sim.ranks(2)
    for iteration in range(3):
        for _ in range(400):
            a.flush(iteration, x=("percentiles", chance.random()))
    a.flush(3)
    sim.wait(31)
    b.flush(0, x=("percentiles", 2))
    sim.wait(1)
    assert (sim.get(0)["x:count"], sim.get(0)["x:p100"]) == (401, 2)
    assert on_the_shelf(sim) > 3 * 400 * 6
    sim.take_over()
    b.die()
    sim.wait(60)
    assert on_the_shelf(sim) < 1000
    b.flush(1, x=("percentiles", 2))
    sim.wait(1)
    assert sim.dead_letters() == ["sealed: iteration 1 is sealed and already has 'x'"]


def test_samples_that_wait_in_history_go_when_their_laggard_dies(simulate):
    sim, chance = simulate(seal_bytes=1, history="history", redis_iterations=1), random.Random(0)
    a, b = sim.ranks(2)
    for iteration in range(4):
        for _ in range(200):
            a.flush(iteration, x=("percentiles", chance.random()), steps=1)
    sim.wait(31)
    assert sim.save() is None
    sim.wait(1)
    before = all_of(sim.reader())
    assert sim.in_redis() == [3] and saved_records_bytes(sim) > 4 * 200 * 6
    a.close()
    b.die()
    sim.wait(60)
    assert sim.save() is None
    sim.wait(1)
    assert (sim.in_redis(), on_the_shelf(sim)) == ([3], 0) and saved_records_bytes(sim) < 1000
    assert all_of(sim.reader()) == all_of(sim.reader(from_files=True)) == before


def test_a_worker_that_has_passed_an_iteration_adds_only_keys_that_it_lacks(simulate):
    sim = simulate(seal_bytes=1)
    a, b = sim.ranks(2)
    a.flush(0, x=1)
    a.flush(1, x=1)
    sim.wait(31)
    a.flush(0, x=100, y=1)
    sim.wait(1)
    b.flush(0, x=2, y=2)
    sim.wait(1)
    assert (sim.get(0), sim.get(0).status) == ({"x": 3, "y": 3}, "complete")
    assert sim.dead_letters() == ["sealed: iteration 0 is sealed and already has 'x'"]


def test_a_laggard_is_taken_although_the_worker_ahead_has_just_restarted(simulate):
    sim = simulate(seal_after_s=100)
    a, b = sim.ranks(2)
    for iteration in range(3):
        a.flush(iteration, x=1)
    sim.wait(31)
    a.die()
    sim.join(0, 2)
    b.flush(0, x=2)
    sim.wait(1)
    sim.wait(100)
    assert sim.state().held_bytes == 0
    for iteration in (1, 2):
        b.flush(iteration, x=2)
    sim.wait(1)
    assert (sim.column("x"), sim.dead_letters()) == ({0: 3, 1: 3, 2: 3}, [])


@pytest.mark.parametrize("history", [None, "history"])
@pytest.mark.parametrize("commits", range(4))
def test_a_laggard_that_restarts_and_is_first_taken_for_a_resume_counts(simulate, history, commits):
    sim = simulate(seal_after_s=100, history=history, redis_iterations=1)
    a, b = sim.ranks(2)
    a.flush(0, steps=1)
    for iteration in range(4):
        b.flush(iteration, steps=10)
    sim.wait(31)
    sim.wait(101)
    a.die()
    a = sim.join(0, 2, resume_from=0)
    for iteration in (1, 2, 3):
        a.flush(iteration, steps=1)
    sim.wait(16)
    assert sim.get(1).attempt == 1 and not (history and sim.save())
    b.flush(4, steps=10)
    a.flush(3, steps=100)  # So this iteration has a fresh snapshot as well.
    a.flush(4, steps=1)
    sim.crash_after(commits)
    sim.wait(4)
    sim.drain()
    assert sim.column("steps") == {0: 11, 1: 22, 2: 33, 3: 144, 4: 155}
    assert {(each.status, each.attempt) for each in sim.reader().history()} == {("complete", 0)}
    assert sim.state().held_entries == sim.client.xlen(sim.keys.snapshots) == 2
    assert (sim.dead_letters(), on_the_shelf(sim)) == ([], 0)
    if history:
        assert sim.save() is None
        assert sim.reader(from_files=True).by_worker(1, "steps") == {"0": 1, "1": 10}


@pytest.mark.parametrize("is_large", [False, True])
def test_sealing_waits_to_learn_whether_a_restarted_laggard_is_a_resume(simulate, is_large):
    sim, chance = simulate(seal_bytes=1), random.Random(0)
    a, b = sim.ranks(2)
    a.flush(0)
    for iteration in range(4):
        for _ in range(400 if is_large else 1):
            b.flush(iteration, x=("percentiles", chance.random()))
    sim.wait(31)
    a.die()
    a = sim.join(0, 2, resume_from=0)
    for iteration in (1, 2, 3):
        a.flush(iteration, x=("percentiles", 2))
    sim.wait(16)
    sim.wait(1)
    assert sim.get(1).attempt == 1
    b.flush(4)
    a.flush(4)
    sim.wait(2)
    sim.drain()
    others = 400 if is_large else 1
    assert sim.column("x:count") == {0: others, 1: others + 1, 2: others + 1, 3: others + 1}
    assert (sim.state().held_bytes, sim.dead_letters()) == (0, [])


@pytest.mark.parametrize("end", ["the others die", "it has held enough"])
def test_sealing_does_not_wait_for_that_for_good(simulate, monkeypatch, end):
    sim = simulate(seal_bytes=1)
    a, b = sim.ranks(2)
    a.die()
    sim.join(0, 2, resume_from=-1).flush(0, x=1)
    sim.wait(16)
    assert sim.get(0) == {"x": 1} and sim.state().held_bytes
    if end == "the others die":
        b.die()
    else:
        monkeypatch.setattr(retention, "_GRACE_BYTES", 10)
    sim.wait(16)
    assert not sim.state().held_bytes


def test_an_aggregator_that_was_held_up_takes_no_laggard_for_dead(simulate):
    sim, chance = simulate(seal_bytes=1), random.Random(0)
    a, b = sim.ranks(2)
    for _ in range(400):
        a.flush(0, x=("percentiles", chance.random()))
    a.flush(1)
    sim.wait(1)
    sim.skip(20)
    sim.step()
    assert sim.get(0) is None
    sim.skip(20)
    sim.step()
    assert not sim.state().held_bytes
    b.flush(0, x=("percentiles", 2))
    sim.wait(1)
    assert (sim.get(0)["x:count"], sim.dead_letters()) == (401, [])


def test_a_job_that_was_offline_from_the_start_is_taken_beside_its_evaluator(simulate):
    sim = simulate(seal_after_s=100)
    ranks = sim.ranks(2, held=True, synced=True)
    for rank in ranks:
        rank.flush(1, x=1)
        rank.close()
    for score in (4, 5):
        evaluator = sim.guest()
        evaluator.flush(1, score=score)
        evaluator.close()
        sim.wait(31)
        sim.wait(101)
    assert (sim.get(1), sim.state().held_bytes) == ({"score": 9}, 0)
    for rank in ranks:
        rank.release()
        sim.wait(1)
    assert (sim.get(1), sim.get(1).workers) == ({"score": 9, "x": 2}, 2)
    assert (sim.dead_letters(), on_the_shelf(sim)) == ([], 0)


def test_a_run_of_actors_alone_keeps_none(simulate):
    sim = simulate(seal_bytes=1)
    sim.guest().flush(x=1)
    sim.drain()
    assert (sim.get(0), sim.state().held_bytes, on_the_shelf(sim)) == ({"x": 1}, 0, 0)


def test_workers_that_were_offline_are_taken_where_only_a_guest_had_flushed(simulate):
    sim = simulate(seal_after_s=100)
    ranks, evaluator = sim.ranks(2), sim.guest()
    for rank in ranks:
        rank.flush(0, x=1)
        rank.held = True
        rank.flush(1, x=1)
        rank.close()
    evaluator.flush(1, score=5)
    evaluator.close()
    sim.wait(31)
    sim.wait(100)
    assert (sim.get(1), sim.state().held_bytes) == ({"score": 5}, 0)
    for rank in ranks:
        rank.release()
        sim.wait(1)
    assert (sim.get(1), sim.get(1).status) == ({"score": 5, "x": 2}, "complete")
    assert (sim.dead_letters(), on_the_shelf(sim)) == ([], 0)


def test_live_workers_are_taken_where_only_a_guest_had_flushed(simulate):
    sim, chance = simulate(seal_bytes=1), random.Random(0)
    ranks, evaluator = sim.ranks(2), sim.guest()
    for _ in range(400):
        evaluator.flush(1, score=("percentiles", chance.random()))
    sim.drain()
    assert sim.state().held_bytes == 0
    for rank in ranks:
        rank.flush(1, x=1)
        sim.wait(1)
    assert (sim.get(1)["x"], sim.get(1)["score:count"], sim.get(1).workers) == (2, 400, 2)
    assert (sim.dead_letters(), on_the_shelf(sim)) == ([], 0)


@pytest.mark.parametrize("has_guest_ahead", [False, True])
def test_a_healthy_run_keeps_none(simulate, has_guest_ahead):
    sim = simulate(seal_bytes=1)
    ranks = sim.ranks(2)
    if has_guest_ahead:
        sim.guest().flush(100, score=1)
    for iteration in range(5):
        for rank in ranks:
            rank.flush(iteration, x=1)
            sim.step()
            assert not on_the_shelf(sim)


def remainder_of(workers):
    keys, chance = {"mean": [f"key{n}" for n in range(100)]}, random.Random(0)
    payloads = [
        by_hand(
            keys, {"worker": str(n)}, columns=floats(*[1] * 100, *chance.sample(range(999), 100))
        )
        for n in range(workers)
    ]
    remainder = Remainder()
    remainder.condense(decoded(payloads), lambda _: False)
    return len(remainder.pack()), len(payloads[0])


def test_a_remainder_of_a_thousand_workers_is_no_larger_than_one_snapshot():
    size, of_a_snapshot = remainder_of(1000)
    assert size <= of_a_snapshot


def test_the_slowest_worker_and_the_rates_include_the_laggard():
    def timed(rank):
        columns = floats(1, [3, 9, 1, 2][rank], 0.5 + rank)
        return by_hand({"sum": ["t"]}, {"worker": str(rank)}, {"timed": ["t"]}, columns=columns)

    zero, laggard, *others = decoded(list(map(timed, range(4))))
    remainder = Remainder()
    remainder.condense([zero, *others], "3".__eq__)
    remainder = Remainder.unpack(remainder.pack())
    fields = merge_onto(remainder.gathered, [*remainder.whole, laggard]).fields()
    assert fields == approx(merge([zero, laggard, *others]).fields())
    assert (fields["t:slowest"], fields["t:skew"]) == ("1", 9 / 2.5)


@pytest.mark.parametrize("left_out", [set(), {"mean", "percentiles", "t"}, {*CHOICES, "t"}])
def test_a_snapshot_that_stays_whole_comes_back_the_same(left_out):
    worker = Offline(0)
    for reduce in CHOICES:
        worker.log_values(reduce, [1.5, math.nan, 4.0], reduce=reduce)
    with worker.log_time("t"):
        pass
    [snapshot] = (each.without(left_out) for each in decoded([worker.snapshot()]))
    [back] = Remainder.unpack(Remainder(whole=[snapshot]).pack()).whole
    assert (back.header, back.table.timed) == (snapshot.header, {"t"} - left_out)
    assert render(merge([back]).fields()) == render(merge([snapshot]).fields())


def test_a_stored_remainder_takes_its_laggard():
    """If this fails, mend the code, never the fixture."""
    fixtures = Path(__file__).parents[1] / "fixtures"
    remainder = Remainder.unpack((fixtures / "remainder-1.bin").read_bytes())
    snapshot = run_path(fixtures / "write_remainder_1.py")["snapshot"]
    everyone = decoded(list(map(snapshot, range(4))))
    merged = merge_onto(remainder.gathered, [*remainder.whole, everyone[1]])
    assert (remainder.workers, merged.fields()["mean"]) == ({"0", "2", "3"}, 1.75)
    assert merged.fields() == merge(everyone).fields()
