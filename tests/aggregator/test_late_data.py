"""Revisions, lifetime totals, `latest`, sealing and removal."""

import math

import pytest


def flush_each(worker, iterations, **values):
    for iteration in iterations:
        worker.flush(iteration, **values)


def test_a_guests_late_value_joins_its_own_iteration_and_latest(sim):
    [a] = sim.ranks(1)
    for iteration in range(11):
        a.flush(iteration, x=iteration)
    sim.wait(600)
    sim.guest().flush(3, accuracy=0.9)
    sim.step()
    assert sim.get(3) == {"x": 3, "accuracy": 0.9}
    assert (sim.get(3).revision, sim.get(3).status) == (1, "complete")
    latest = sim.reader().latest()
    assert (latest, latest.iteration, latest.revision) == ({"x": 10, "accuracy": 0.9}, 10, 0)


def test_a_busy_iteration_is_revised_at_most_once_a_second(sim):
    [a] = sim.ranks(1)
    for _ in range(25):
        a.flush(0, x=1)
        sim.wait(0.1)
    assert sim.get(0).revision == 2
    sim.wait(1)
    assert (sim.get(0)["x"], sim.get(0).revision) == (25, 3)


def test_a_total_appears_in_every_later_result(sim):
    [a] = sim.ranks(1)
    a.flush(0, steps=40)
    a.flush(1)
    sim.step()
    assert sim.get(1) == sim.reader().latest() == {"steps": 40, "steps:delta": 0}


def test_later_totals_are_corrected_in_one_batch_with_no_new_revision(sim):
    [a] = sim.ranks(1)
    flush_each(a, range(5), steps=10)
    sim.wait(5)
    sim.guest().flush(1, steps=1, steps_new=7)
    sim.wait(1)
    assert sim.column("steps") == {0: 10, 1: 21, 2: 31, 3: 41, 4: 51}
    assert sim.column("steps_new") == {1: 7, 2: 7, 3: 7, 4: 7}
    assert [result.revision for result in sim.reader().history()] == [0, 1, 0, 0, 0]
    assert sim.reader().latest() == sim.get(4)
    assert [(n["kind"], n["iteration"]) for n in sim.notices()[5:]] == [
        ("result", 1),
        ("totals", 2),
    ]


def test_a_lagging_workers_cost_in_commands_is_linear_in_its_lag(simulate, monkeypatch):
    def words_written(lag):
        sim = simulate()
        a, b = sim.ranks(2)
        flush_each(a, range(lag), steps=1)
        sim.wait(31)
        apply, words = sim._store.apply, []
        monkeypatch.setattr(
            sim._store, "apply", lambda c, meta: words.append(c.size) or apply(c, meta)
        )
        for first in range(0, lag, 10):
            flush_each(b, range(first, first + 10), steps=1)
            sim.step()
        sim.drain()
        assert sim.column("steps") == {n: 2 * (n + 1) for n in range(lag)}
        return sum(words)

    assert words_written(400) < 13 * words_written(40)


def test_latest_keeps_no_field_that_the_newest_value_lacks(sim):
    [a] = sim.ranks(1)
    a.flush(0, loss=math.nan, x=1, rare=5)
    a.flush(0, x=("mean", 1))
    sim.step()
    assert sim.reader().latest().conflicts == ["x"]
    a.flush(1, loss=2)
    a.flush(2, loss=("max", 3))
    sim.step()
    latest = sim.reader().latest()
    assert (latest, latest.conflicts) == ({"loss": 3, "x": 1, "rare": 5}, [])


def test_a_late_worker_that_wins_a_conflict_takes_the_total_out_of_later_results(sim):
    a, b = sim.ranks(2)
    b.flush(0, n=("lifetime_sum", 5))
    b.flush(1, x=1)
    sim.drain()
    assert sim.get(1)["n"] == 5
    a.flush(0, n=("max", 2))
    sim.drain()
    assert (sim.get(0), sim.get(0).conflicts, sim.get(1)) == ({"n": 2}, ["n"], {"x": 1})
    assert sim.reader().latest() == {"n": 2, "x": 1}


def test_a_sealed_iteration_takes_only_the_keys_that_it_lacks(sim):
    a, b = sim.ranks(2)
    a.flush(0, x=1)
    b.flush(0)
    sim.wait(0)
    sim.wait(3599)
    assert sim.reader().by_worker(0, "x") == {"0": 1}
    sim.wait(1)
    assert sim.reader().by_worker(0, "x") == {}
    assert sim.client.xlen(sim.keys.snapshots) == 0
    b.flush(0, x=2, accuracy=0.5)
    sim.step()
    assert (sim.get(0), sim.get(0).revision) == ({"x": 1, "accuracy": 0.5}, 1)
    assert sim.reader().latest() == sim.get(0)
    assert sim.dead_letters() == ["sealed: iteration 0 is sealed and already has 'x'"]
    [(_, letter)] = sim.client.xrange(sim.keys.dead)
    assert (letter[b"worker"], letter[b"iteration"], letter[b"data"]) == (b"1", b"0", b.sent[-1])
    assert (sim.state().refused, b.record().refused, a.record().refused) == (1, 1, 0)


def test_sealed_iterations_take_shares_of_totals_that_they_only_carried(sim):
    [a], guest = sim.ranks(1), sim.guest()
    a.flush(0, steps=10)
    flush_each(a, (1, 2, 3))
    sim.wait(3601)
    guest.flush(1, steps=1)
    guest.flush(2, steps_other=5)
    sim.drain()
    assert sim.column("steps") == {0: 10, 1: 11, 2: 11, 3: 11}
    assert sim.column("steps_other") == {2: 5, 3: 5}
    assert sim.dead_letters() == []


def test_the_oldest_iterations_are_sealed_once_the_run_is_too_large(simulate):
    sim = simulate(seal_bytes=3000)
    [a] = sim.ranks(1)
    for iteration in range(60):
        a.flush(iteration, x=1)
        sim.step()
        assert sum(len(f[b"data"]) for _, f in sim.client.xrange(sim.keys.snapshots)) <= 3000
    is_open = [bool(sim.reader().by_worker(n, "x")) for n in range(60)]
    assert is_open == sorted(is_open)
    assert 5 < sum(is_open) < 30
    assert sim.column("x") == dict.fromkeys(range(60), 1)


def test_keep_iterations_removes_the_oldest_results_but_not_their_totals(simulate):
    sim = simulate(keep_iterations=3)
    [a] = sim.ranks(1)
    flush_each(a, range(10), steps=10)
    sim.step()
    sim.take_over()
    a.flush(10, steps=10)
    a.flush(2, steps=1)
    sim.step()
    assert sim.column("steps") == {8: 90, 9: 100, 10: 110}
    assert sim.client.keys(f"{sim.keys.base}:iter:[0-7]") == []
    assert sim.client.xlen(sim.keys.snapshots) == 3
    assert sim.dead_letters() == ["removed: keep_iterations has removed iteration 2"]


@pytest.mark.parametrize("interruption", ["step", "take_over"])
def test_totals_go_on_from_an_iteration_that_keep_iterations_has_removed(simulate, interruption):
    sim = simulate(keep_iterations=3)
    flush_each(sim.join(0, 1), range(10), steps=10)
    sim.step()
    resumed = sim.join(0, 1, resume_from=2)
    sim.step()
    getattr(sim, interruption)()
    resumed.flush(3, steps=1)
    sim.step()
    assert sim.column("steps") == {3: 31}
    assert sim.column("steps", attempt=0) == {7: 80, 8: 90, 9: 100}


def test_an_iteration_whose_snapshots_someone_trimmed_is_sealed_instead_of_revised(sim):
    a, b = sim.ranks(2)
    a.flush(0, x=1)
    sim.wait(31)
    sim.client.xtrim(sim.keys.snapshots, 0, approximate=False)
    b.flush(0, x=2, y=3)
    sim.wait(1)
    assert sim.get(0) == {"x": 1, "y": 3}
    assert sim.dead_letters() == ["sealed: iteration 0 is sealed and already has 'x'"]
    assert (sim.state().held_entries, sim.state().held_bytes, sim.state().lost) == (0, 0, 0)


def test_snapshots_trimmed_before_they_were_merged_are_counted_as_lost(sim):
    (a, b), guest = sim.ranks(2), sim.guest()
    a.flush(0, x=1)
    b.flush(0, x=1)
    sim.step()
    guest.flush(0, x=100)  # Waits for a revision,
    a.flush(1, x=1)  # these for the other rank,
    a.flush(2, x=1)
    guest.flush(x=100)  # and this for an iteration.
    sim.step()
    sim.client.xtrim(sim.keys.snapshots, 0, approximate=False)
    sim.take_over()
    b.flush(2, x=2)
    sim.drain()
    assert sim.column("x") == {0: 2, 2: 2}
    assert sim.get(2).missing == ["0"]
    assert sim.state().lost == 4
    sim.wait(3601)
    assert (sim.state().held_entries, sim.state().held_bytes) == (0, 0)


def test_a_gap_in_a_workers_snapshots_is_counted_until_it_is_filled(sim):
    a = sim.join(0, 1, held=True)
    flush_each(a, range(3), x=1)
    join, first, second, third = a.waiting
    sim.append(third)
    sim.step()
    assert sim.state().lost == 2
    for data in (first, join, first, second, third):
        sim.append(data)
    sim.drain()
    assert (sim.state().lost, sim.state().duplicates) == (0, 2)
    assert sim.column("x") == {0: 1, 1: 1, 2: 1}


@pytest.mark.parametrize("order", [("loss", "loss:count"), ("loss:count", "loss")])
def test_in_latest_a_derived_field_stands_over_a_key_from_another_iteration(sim, order):
    [a] = sim.ranks(1)
    for iteration, key in enumerate(order):
        a.flush(iteration, **{key: ("mean", 9)})
        sim.step()
    assert sim.reader().latest() == {"loss": 9, "loss:pooled": 9, "loss:count": 1}
    assert sim.get(order.index("loss:count"))["loss:count"] == 9
