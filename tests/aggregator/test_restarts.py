"""Attempts: who starts one, who joins it, and what becomes of the one before."""

import pytest


def train(worker, iterations, steps=10):
    for iteration in iterations:
        worker.flush(iteration, steps=steps)
    return worker


def warnings(sim):
    return "\n".join(text for start in sim.tree().starts for text in start.warnings)


def attempts(sim):
    return len(sim.tree().attempts)


def test_a_resume_hides_later_iterations_and_what_the_old_process_goes_on_to_log(sim):
    old = train(sim.join(0, 1), (1, 2, 3, 4))
    train(sim.join(0, 1, resume_from=2), [3], steps=1)
    old.flush(5, steps=10)
    sim.drain()
    assert sim.column("steps") == {1: 10, 2: 20, 3: 21}
    assert [result.attempt for result in sim.reader().history()] == [0, 0, 1]
    assert sim.column("steps", attempt=0) == {1: 10, 2: 20, 3: 30, 4: 40, 5: 50}
    assert (sim.reader().latest()["steps"], sim.reader(0).latest()["steps"]) == (21, 50)
    assert old.record().warning.startswith(
        "superseded: the run has since been resumed from iteration 2"
    )
    [notice] = [each for each in sim.notices() if each["kind"] == "attempt"]
    assert (notice["attempt"], notice["iteration"]) == (1, 2)


def test_a_long_resume_drops_its_totals_a_page_at_a_time(sim, monkeypatch):
    monkeypatch.setattr("runfold.aggregator.store.results._TOTALS_PAGE", 3)
    train(sim.join(0, 1), range(12))
    sim.drain()
    train(sim.join(0, 1, resume_from=1), [2], steps=1)
    sim.drain()
    assert sim.column("steps") == {0: 10, 1: 20, 2: 21}
    assert sim.client.zcard(sim.keys.totals) == 3


def test_an_old_process_may_still_add_to_the_iterations_that_were_kept(sim):
    a, b = sim.ranks(2)
    train(a, (0, 1))
    train(sim.join(0, 1, resume_from=0), [1], steps=1)
    sim.step()
    assert sim.get(0).missing == ["1"]
    train(b, [0])
    sim.drain()
    assert sim.column("steps") == {0: 20, 1: 21}
    assert [result.status for result in sim.reader().history()] == ["complete", "complete"]


def test_a_resume_takes_latest_back_to_the_iterations_that_were_kept(sim):
    old = sim.join(0, 1)
    old.flush(0, rare=1, loss=5)
    old.flush(1, x=1)
    old.flush(2, rare=2, loss=("max", 6), x=2, only_later=1)
    sim.join(0, 1, resume_from=1)
    sim.step()
    latest = sim.reader().latest()
    assert (latest, latest.iteration) == ({**sim.get(0), "x": 1}, 1)


def test_resuming_from_minus_one_keeps_nothing(sim):
    train(sim.join(0, 1), (0, 1))
    new = sim.join(0, 1, resume_from=-1)
    sim.step()
    assert (sim.reader().latest(), sim.column("steps")) == (None, {})
    train(new, [0], steps=1)
    sim.step()
    assert sim.column("steps") == {0: 1}


def test_a_fresh_runs_first_attempt_is_number_zero_even_with_resume_from(sim):
    for worker in sim.ranks(2, resume_from=4):
        train(worker, [5])
    sim.step()
    assert (sim.get(5)["steps"], sim.get(5).attempt) == (20, 0)


@pytest.mark.parametrize("launch", [None, "second"])
def test_resumed_workers_may_start_at_different_times_and_in_another_number(sim, launch):
    for worker in sim.ranks(2):
        train(worker, (0, 1, 2))
    for rank in range(3):
        train(sim.join(rank, 3, resume_from=0, launch=launch), [1], steps=1)
        sim.wait(100)
    result = sim.get(1)
    assert (result["steps"], result.status, result.workers, result.attempt) == (
        23,
        "complete",
        3,
        1,
    )
    assert (attempts(sim), sim.get(0).expected) == (2, 2)


@pytest.mark.parametrize("launches", [(None, None), ("job/1", "job/2")])
def test_a_second_start_from_the_same_checkpoint_is_another_attempt(sim, launches):
    train(sim.join(0, 1), (0, 1))
    for launch, steps in zip(launches, (1, 2), strict=True):
        for worker in sim.ranks(2, resume_from=0, launch=launch):
            train(worker, [1], steps)
    sim.drain()
    assert [sim.reader(n).get(1)["steps"] for n in range(3)] == [20, 12, 14]


def test_with_no_launch_id_a_rank_of_a_resized_job_starts_the_next_attempt(sim):
    train(sim.join(0, 1), (0, 1))
    train(sim.join(0, 1, resume_from=0), [1])
    for rank in (1, 0):
        train(sim.join(rank, 2, resume_from=0), [1], steps=1)
    sim.drain()
    assert (attempts(sim), sim.get(1)["steps"], sim.get(1).status) == (3, 12, "complete")


def test_a_start_with_resume_from_forks_even_with_the_last_ones_launch_id_and_checkpoint(sim):
    train(sim.join(0, 1), (0, 1))
    train(sim.join(0, 1, resume_from=0, launch="job"), (1, 2), steps=1)
    train(sim.join(0, 1, resume_from=0, launch="job"), [1], steps=2)
    sim.drain()
    assert (attempts(sim), sim.column("steps"), warnings(sim)) == (3, {0: 10, 1: 12}, "")


@pytest.mark.parametrize("resume_from", [None, 0])
def test_an_old_process_that_is_first_heard_after_a_resume_goes_before_it(sim, resume_from):
    train(sim.join(0, 1), (0, 1))
    cut_off = train(sim.join(0, 1, launch="old", resume_from=resume_from, held=True), [1], 100)
    train(sim.join(0, 1, launch="new", resume_from=0), [1], steps=1)
    cut_off.release()
    sim.drain()
    assert [sim.reader(n).get(1)["steps"] for n in range(attempts(sim))] == [20, 110, 11]
    assert sim.get(1).attempt == 2


def test_each_attempt_reads_as_it_was_left(sim):
    train(sim.join(0, 1), range(6), steps=1)
    train(sim.join(0, 1, resume_from=3), (4, 5), steps=10)
    train(sim.join(0, 1, resume_from=1), (2, 3), steps=100)
    sim.drain()
    assert list(sim.column("steps", attempt=0).values()) == [1, 2, 3, 4, 5, 6]
    assert list(sim.column("steps", attempt=1).values()) == [1, 2, 3, 4, 14, 24]
    assert list(sim.column("steps", attempt=2).values()) == [1, 2, 102, 202]
    with pytest.raises(LookupError, match="attempts 0 to 2, not 3"):
        sim.reader(3).get(0)


@pytest.mark.parametrize("commits", range(5))
def test_an_aggregator_that_dies_in_the_middle_of_a_resume_changes_nothing(sim, commits):
    train(sim.join(0, 2), range(4))
    train(sim.join(0, 1, resume_from=1), [2], steps=1)
    sim.crash_after(commits)
    sim.drain()
    assert (attempts(sim), sim.column("steps")) == (2, {0: 10, 1: 20, 2: 21})
    assert sim.column("steps", attempt=0) == {0: 10, 1: 20, 2: 30, 3: 40}


def test_a_new_process_of_the_same_rank_carries_on_the_total(sim):
    train(sim.join(0, 1), [0], steps=40).close()
    new = train(sim.join(0, 1), [1], steps=2)
    sim.step()
    assert (sim.get(1)["steps"], sim.get(1).attempt, new.record().warning) == (42, 0, "")


@pytest.mark.parametrize("who", ["rank", "guest"])
def test_a_new_process_under_a_known_id_replaces_key_by_key_with_a_warning(sim, who):
    def start():
        return sim.join(0, 2) if who == "rank" else sim.guest("evaluator")

    other = sim.join(1, 2)
    old = start()
    old.flush(0, x=1, y=1, steps=10)
    old.flush(1, steps=10)
    sim.drain()
    new = start()
    new.flush(0, x=5, steps=1)
    other.flush(2)
    sim.drain()
    assert sim.get(0) == {"x": 5, "y": 1, "steps": 1, "steps:delta": 1}
    assert sim.get(1)["steps"] == 11
    assert "resume_from" in new.record().warning
    assert attempts(sim) == 1


def test_guests_follow_a_job_that_went_back_without_resume_from(sim):
    train(sim.join(0, 1), range(5)).close()
    new, guest = sim.join(0, 1), sim.guest()
    guest.flush(seen=1)
    train(new, [2])
    sim.drain()
    assert sim.column("seen") == {2: 1}


@pytest.mark.parametrize("earlier", [{}, {"from_scratch": True}])
def test_a_training_from_scratch_hides_an_earlier_one_that_flushed_elsewhere(sim, earlier):
    train(sim.lone(**earlier), (3, 6)).close()
    sim.lone(from_scratch=True).close()  # It fails before its first step.
    sim.drain()
    assert sim.column("steps") == {3: 10, 6: 20}
    train(sim.lone(from_scratch=True), (2, 4), steps=1).close()
    sim.drain()
    assert (sim.column("steps"), sim.column("steps", attempt=0)) == ({2: 1, 4: 2}, {3: 10, 6: 20})


def test_a_lone_script_run_again_resumes_from_just_before_its_first_flush(sim):
    train(sim.lone(config='{"lr":1}'), range(4)).close()
    again = train(sim.lone(), [2], steps=1)
    sim.drain()
    assert (sim.column("steps"), sim.get(2).attempt) == ({0: 10, 1: 20, 2: 21}, 1)
    assert "resume_from=1" in again.record().warning


def test_a_lone_script_that_joins_a_live_one_is_its_peer(sim):
    first = train(sim.lone(), [0])
    second = sim.lone()
    first.close()
    sim.wait(60)
    third = train(sim.lone(), [0])  # The second is live, though it has yet to flush.
    train(second, [0])
    sim.drain()
    assert (attempts(sim), sim.get(0)["steps"], third.record().warning) == (1, 30, "")


def test_lone_scripts_run_again_together_make_one_attempt(sim):
    for steps in (10, 1):
        scripts = [sim.lone() for _ in range(3)]
        for script in scripts:
            train(script, [0], steps).close()
    sim.drain()
    assert (attempts(sim), sim.get(0)["steps"], sim.get(0).workers) == (2, 3, 3)


def test_a_lone_script_killed_before_its_first_flush_is_not_expected_of_the_next(sim):
    train(sim.lone(), [0]).close()
    sim.lone().die()
    sim.wait(60)
    train(sim.lone(), [0], steps=1)
    sim.drain()
    assert (sim.get(0)["steps"], sim.get(0).status) == (1, "complete")


def test_a_lone_script_resumed_twice_from_one_checkpoint_makes_two_attempts(sim):
    train(sim.lone(), (0, 1)).close()
    for steps in (1, 2):
        train(sim.lone(resume_from=0), [1], steps).close()
    sim.drain()
    assert [sim.reader(n).get(1)["steps"] for n in range(attempts(sim))] == [20, 11, 12]


def test_a_guest_never_starts_an_attempt(sim):
    train(sim.lone(), (0, 1)).close()
    train(sim.guest(resume_from=-1), [0], steps=1)
    sim.drain()
    assert (attempts(sim), sim.column("steps")) == (1, {0: 11, 1: 21})


@pytest.mark.parametrize("start", [{"worker": 0, "resume_from": 0}, {"worker": "x", "lone": True}])
def test_a_start_that_comes_through_sync_forks_as_it_would_have_live(sim, start):
    train(sim.join(0, 1), (0, 1)).close()
    sim.wait(1)
    train(sim.join(**start, synced=True), (1, 2), steps=1)
    sim.drain()
    assert (attempts(sim), sim.column("steps")) == (2, {0: 10, 1: 11, 2: 12})


def test_sync_of_an_earlier_job_does_not_change_how_many_are_expected(sim):
    left_behind = train(sim.join(3, 4, synced=True, held=True), [0])
    [a] = sim.ranks(1)
    left_behind.release()
    train(a, [1])
    sim.step()
    assert (sim.get(1).status, sim.get(1).expected) == ("complete", 1)


def test_an_evaluator_outlives_an_attempt_but_a_forked_child_does_not(sim):
    old = train(sim.join(0, 1), (0, 1))
    evaluator, child = sim.guest(), sim.guest(parent=old.name)
    child.flush(before=1)
    old.flush(1)
    new = sim.join(0, 1, resume_from=0)
    evaluator.flush(1, accuracy=1)
    child.flush(after=1)
    new.flush(1)
    sim.drain()
    assert sim.get(1) == {"accuracy": 1, "steps": 10, "steps:delta": 0}
    assert (sim.column("before", attempt=0), sim.column("after", attempt=0)) == ({1: 1}, {2: 1})


def test_actors_unnumbered_values_stay_with_the_start_that_they_came_from(sim):
    old_actor, old = sim.guest(), sim.join(0, 1)
    train(old, (0, 1))
    old_actor.flush(old=1)
    old.die()
    new_actor = sim.guest()
    new_actor.flush(new=1)
    train(sim.join(0, 1, resume_from=0), [1])
    sim.drain()
    assert (sim.column("old"), sim.column("old", attempt=0)) == ({}, {2: 1})
    assert sim.column("new") == {1: 1}


def test_each_attempt_keeps_its_config_or_else_the_one_before(sim):
    sim.join(1, 2, config='{"rank":1}')
    sim.join(0, 2, config='{"rank":0}')
    sim.join(0, 1, resume_from=-1, launch="b", config='{"lr":2}')
    sim.join(0, 1, resume_from=-1, launch="c")
    sim.step()
    configs = [sim.reader(attempt).config() for attempt in (0, 1, 2, None)]
    assert configs == [{"rank": 0}, {"lr": 2}, {"lr": 2}, {"lr": 2}]


def test_with_no_ids_a_worker_too_many_starts_the_next_attempt(sim):
    for start, (resume_from, steps) in enumerate([(None, 10), (0, 5), (0, 1)]):
        for worker in [sim.join(f"host-{start}-{n}", 2, resume_from=resume_from) for n in (0, 1)]:
            worker.flush(0 if resume_from is None else 1, steps=steps)
    sim.drain()
    assert sim.column("steps") == {0: 20, 1: 22}
    assert (sim.get(1).attempt, sim.get(1).workers) == (2, 2)


def test_a_worker_too_many_that_joins_while_the_others_go_on_is_warned(sim):
    first, _, third = (sim.join(f"host-{n}", 2) for n in range(3))
    train(first, [0])
    sim.step()
    assert "more workers than world_size" in third.record().warning


def test_a_script_run_again_is_not_missed_in_its_last_runs_results(sim):
    first = sim.lone()
    first.flush(0, steps=40)
    first.close()
    sim.lone().flush(1, steps=2)
    sim.drain()
    assert [(each["steps"], each.status) for each in sim.reader().history()] == [
        (40, "complete"),
        (42, "complete"),
    ]


def test_a_script_run_again_that_only_closes_gives_the_new_numbers(sim):
    for value in (10, 1):
        script = sim.lone()
        script.flush(0, kind="rest", n=value)
        script.close()
    sim.drain()
    assert (sim.column("n"), sim.column("n", attempt=0)) == ({0: 1}, {0: 10})
    assert ["new attempt" in each.record().warning for each in sim.senders] == [False, True]


def test_a_cell_that_was_interrupted_before_its_first_flush_is_not_added_to(sim):
    old, new = sim.lone(), sim.lone()
    old.flush(0, kind="rest", n=10)
    old.close("drop")
    new.flush(0, n=1)
    sim.drain()
    assert (sim.column("n"), sim.column("n", attempt=0)) == ({0: 1}, {0: 10})


def test_a_lone_script_whose_join_was_held_up_is_still_its_peers_peer(sim):
    first, second = sim.lone(), sim.lone(held=True)
    train(second, (0, 1))
    train(first, (0, 1), steps=1).close()
    sim.wait(5)
    second.release()
    sim.drain()
    assert (attempts(sim), sim.column("steps")) == (1, {0: 11, 1: 22})


def test_a_job_that_redis_first_hears_of_after_its_resume_is_superseded(sim):
    offline = sim.ranks(2, launch="old", held=True, synced=True, config='{"job":"old"}')
    for worker in offline:
        train(worker, range(6)).close()
    train(sim.join(0, 1, launch="new", resume_from=2), (3, 4), steps=1)
    for worker in offline:
        worker.release()
    sim.drain()
    assert sim.column("steps") == {0: 20, 1: 40, 2: 60, 3: 61, 4: 62}
    assert {result.status for result in sim.reader().history()} == {"complete"}
    assert (sim.column("steps", attempt=0)[5], sim.state().refused) == (120, 0)


@pytest.mark.parametrize("has_flushed", [True, False])
def test_a_lone_script_is_not_added_to_by_the_spool_of_its_earlier_run(sim, has_flushed):
    offline = train(sim.lone(held=True, synced=True), range(4))
    offline.close()
    again = train(sim.lone(), [2] if has_flushed else [], steps=1)
    offline.release()
    train(again, [3] if has_flushed else [2, 3], steps=1)
    sim.drain()
    assert sim.column("steps") == {0: 10, 1: 20, 2: 21, 3: 22}


def test_the_spool_of_a_lone_scripts_peer_is_added_though_the_peer_began_first(sim):
    offline = train(sim.lone(held=True, synced=True), [0])
    train(sim.lone(), (0, 1), steps=1)
    train(offline, [1]).release()
    sim.drain()
    assert sim.column("steps") == {0: 11, 1: 22}
