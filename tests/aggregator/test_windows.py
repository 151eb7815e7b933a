"""When an iteration is published, and who it says is missing."""


def attendance(result):
    return result.status, result.workers, result.expected, result.missing


def test_an_iteration_is_published_as_soon_as_every_expected_worker_has_flushed_it(sim):
    a, b = sim.ranks(2)
    a.flush(0, x=1)
    sim.step()
    assert sim.get(0) is None
    b.flush(0, x=2)
    flushed_at = sim.now - 0.001
    sim.step()
    result = sim.get(0)
    assert (result["x"], *attendance(result)) == (3, "complete", 2, 2, [])
    assert (result.revision, result.attempt) == (0, 0)
    assert abs(result.time - flushed_at) < 1e-6


def test_a_straggler_is_named_at_the_deadline_and_then_revises_the_result(sim):
    a, b, c = sim.ranks(3)
    a.flush(0, x=1)
    sim.wait(20)
    b.flush(0, x=2)
    sim.wait(9.9)
    assert sim.get(0) is None
    sim.wait(0.2)
    assert (sim.get(0)["x"], *attendance(sim.get(0))) == (3, "partial", 2, 3, ["2"])
    c.flush(0, x=4)
    sim.wait(1)
    result = sim.get(0)
    assert (result["x"], result.revision, *attendance(result)) == (7, 1, "complete", 3, 3, [])


def test_a_takeover_does_not_restart_the_deadline(sim):
    a, _ = sim.ranks(2)
    a.flush(0, x=1)
    sim.wait(20)
    sim.take_over()
    sim.wait(10.1)
    assert sim.get(0).missing == ["1"]


def test_after_an_outage_replays_get_a_moment_to_arrive(sim):
    a, b = sim.ranks(2)
    a.flush(0, x=1)
    sim.step()
    b.die()
    sim.skip(100)
    sim.take_over()
    sim.wait(2)
    b.flush(0, x=2)
    sim.step()
    assert (sim.get(0)["x"], sim.get(0).revision) == (3, 0)


def test_nobody_waits_for_a_worker_that_has_closed(sim):
    a, b = sim.ranks(2)
    a.flush(0, x=1)
    b.close()
    sim.step()
    assert attendance(sim.get(0)) == ("partial", 1, 2, ["1"])


def test_nobody_waits_for_a_worker_that_has_flushed_a_later_iteration(sim):
    a, b = sim.ranks(2)
    a.flush(0, x=1)
    b.flush(1, x=1)
    sim.step()
    assert attendance(sim.get(0)) == ("partial", 1, 2, ["1"])
    assert sim.get(1) is None


def test_a_dead_worker_delays_results_once(sim):
    a, b = sim.ranks(2)
    b.die()
    a.flush(0, x=1)
    sim.wait(14.9)
    assert sim.get(0) is None
    sim.wait(0.2)
    assert sim.get(0).missing == ["1"]
    for iteration in (1, 2):
        a.flush(iteration, x=1)
        sim.step()
        assert sim.get(iteration).missing == ["1"]


def test_a_worker_whose_heartbeat_returns_is_waited_for_again(sim):
    a, b = sim.ranks(2)
    b.die()
    sim.wait(20)
    b.beating = True
    sim.wait(1)
    a.flush(0, x=1)
    sim.step()
    assert sim.get(0) is None


def test_ranks_that_never_join_delay_results_once_and_are_named_in_order(sim):
    a = sim.join(0, 12)
    a.flush(0, x=1)
    sim.wait(15.1)
    a.flush(1, x=1)
    sim.step()
    assert sim.get(0).missing == sim.get(1).missing == [str(rank) for rank in range(1, 12)]


def test_where_ids_are_not_ranks_only_the_known_ones_are_named(sim):
    a, b = sim.join("alpha", 3), sim.join("beta", 3)
    a.flush(0, x=1)
    b.close()
    sim.wait(15.1)
    assert attendance(sim.get(0)) == ("partial", 1, 3, ["beta"])


def test_an_aggregator_that_starts_late_knows_who_is_still_alive(sim):
    a, _ = sim.ranks(2)
    sim.skip(60)
    a.flush(0, x=1)
    sim.step()
    assert sim.get(0) is None


def test_three_ranks_that_each_close_before_the_next_starts_make_a_complete_result(sim):
    for rank in range(3):
        worker = sim.join(rank, 3)
        worker.flush(0, x=rank + 1)
        worker.close()
        sim.wait(60)
    assert (sim.get(0)["x"], *attendance(sim.get(0))) == (6, "complete", 3, 3, [])


def test_with_no_world_size_the_first_result_waits_two_seconds_for_others_to_join(sim):
    a = sim.join("a")
    a.flush(0, x=1)
    sim.wait(1.9)
    b = sim.join("b")
    sim.wait(1)
    assert sim.get(0) is None
    b.flush(0, x=2)
    sim.step()
    assert (sim.get(0)["x"], *attendance(sim.get(0))) == (3, "complete", 2, 2, [])


def test_with_no_world_size_those_who_have_joined_and_not_closed_are_expected(sim):
    a, b = sim.join("a"), sim.join("b")
    a.flush(0, x=1)
    b.flush(0, x=1)
    b.close()
    a.flush(1, x=1)
    sim.wait(2)
    c = sim.join("c")
    c.die()
    a.flush(2, x=1)
    sim.wait(15.1)
    a.flush(1, x=1)
    sim.step()
    assert [attendance(result) for result in sim.reader().history()] == [
        ("complete", 2, 2, []),
        ("complete", 1, 1, []),
        ("partial", 1, 2, ["c"]),
    ]


def test_a_guest_is_neither_counted_nor_waited_for(sim):
    [a], guest, _ = sim.ranks(1), sim.guest(), sim.guest()
    guest.flush(0, x=10)
    a.flush(0, x=1)
    sim.step()
    assert (sim.get(0)["x"], *attendance(sim.get(0))) == (11, "complete", 1, 1, [])


def test_while_a_worker_is_live_a_guests_data_starts_no_deadline(sim):
    a, b = sim.ranks(2)
    sim.guest().flush(5, accuracy=1)
    sim.wait(600)
    a.flush(5, x=1)
    sim.wait(29)
    assert sim.get(5) is None
    b.flush(5, x=1)
    sim.step()
    assert (sim.get(5), sim.get(5).revision) == ({"accuracy": 1, "x": 2}, 0)


def test_a_guests_data_is_published_once_no_worker_is_live(sim):
    [a] = sim.ranks(1)
    sim.guest().flush(5, accuracy=1)
    a.close()
    sim.step()
    assert (sim.get(5), sim.get(5).status) == ({"accuracy": 1}, "partial")


def test_a_guests_flush_with_no_iteration_goes_to_the_one_being_worked_on(sim):
    (a, b), guest = sim.ranks(2), sim.guest()
    guest.flush(seen=1)
    a.flush(10, x=1)
    guest.flush(seen=2)
    b.flush(10, x=1)
    sim.step()
    guest.flush(seen=4)
    b.flush(0, x=1)  # Late, and so not what they are working on.
    sim.wait(600)
    sim.take_over()
    a.flush(20, x=1)
    b.flush(20, x=1)
    sim.step()
    assert sim.column("seen") == {10: 3, 20: 4}


def test_once_the_workers_have_ended_a_guests_values_join_their_last_iteration(sim):
    [a], guest = sim.ranks(1), sim.guest()
    a.flush(7, x=1)
    a.close()
    guest.flush(seen=1)
    guest.close()
    sim.wait(1)
    assert (sim.column("seen"), sim.get(7).status) == ({7: 1}, "complete")


def test_a_guest_that_is_done_just_before_the_first_worker_joins_still_follows_it(sim):
    guest = sim.guest()
    guest.flush(seen=1)
    guest.close()
    sim.wait(1)
    sim.join(0, 1).flush(42)
    sim.step()
    assert sim.column("seen") == {42: 1}


def test_a_drain_files_a_guests_values_under_what_live_workers_are_working_on(sim):
    (a, b), guest = sim.ranks(2), sim.guest()
    a.flush(3, x=1)
    guest.flush(seen=1)
    sim.drain()
    b.flush(3, x=1)
    guest.flush(seen=2)
    sim.drain()
    assert sim.column("seen") == {3: 1, 4: 2}


def test_a_drain_long_after_the_workers_died_adds_no_iteration(sim):
    [a], guest = sim.ranks(1), sim.guest()
    a.flush(3, x=1)
    guest.flush(seen=1)
    sim.step()
    a.die()
    sim.skip(600)
    sim.take_over()
    sim.drain()
    assert sim.column("seen") == {3: 1}


def test_a_run_of_guests_alone_gets_a_new_iteration_at_each_deadline(sim):
    guest = sim.guest()
    for value in (1, 2):
        guest.flush(seen=value)
        sim.wait(15)
        guest.flush(seen=value)
        sim.wait(15.1)
    assert sim.column("seen") == {0: 2, 1: 4}


def test_guests_that_closed_long_ago_are_forgotten(simulate):
    sim = simulate(seal_after_s=100)
    [a], guest = sim.ranks(1), sim.guest()
    guest.close()
    sim.wait(90)
    assert guest.record()
    sim.wait(90)
    assert guest.record() is None
    assert a.record()
