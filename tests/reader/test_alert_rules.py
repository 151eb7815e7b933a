"""The rules' decisions, from results, health and a time."""

import math

import pytest

from runfold.config.alerts import Nonfinite, Silent, Stalled, Straggler, Threshold
from runfold.reader.alerts.alarm import Alarm
from runfold.reader.alerts.conditions import condition_of
from support.watchers import health, result, worker

NAN = {"loss": 2, "loss:nan": 1, "loss:inf": 2, "loss:nonfinite_workers": ["0", "3"]}


def problem(condition, run, now):
    return "; ".join(condition.problems(run, now).values()) or None


def messages(rule, *results):
    condition, alarm = condition_of(rule), Alarm("rule", "run", clear_after_s=0)
    found = (condition.observe(each) or condition.problems(health(), 0) for each in results)
    return [[f"{alert.state}: {alert.detail}" for alert in alarm.update(each, 0)] for each in found]


def problems(rule, *results):
    """With a check after each result."""
    condition = condition_of(rule)
    return [condition.observe(each) or problem(condition, health(), 0) for each in results]


def holds(rule, rows):
    return [bool(each) for each in problems(rule, *map(result, range(len(rows)), rows))]


def timed(slowest, skew):
    return {"step": 1, "step:slowest": slowest, "step:skew": skew}


def test_nonfinite_names_the_key_the_workers_and_the_iteration():
    assert problems(Nonfinite(), result(7, NAN), result(8, {"loss": 1, "note": -math.inf})) == [
        "loss has 1 NaN and 2 inf from workers 0, 3 at iteration 7",
        "note has the value -inf at iteration 8",
    ]


def test_a_nan_between_two_checks_is_seen_once():
    condition = condition_of(Nonfinite())
    condition.observe(result(0, NAN))
    condition.observe(result(1, {"loss": 1}))
    assert "iteration 0" in problem(condition, health(), 0)
    assert problem(condition, health(), 1) is None


def test_an_iteration_without_the_key_clears_nothing():
    assert holds(Nonfinite(), [NAN, {"other": 1}, {"loss": 1}]) == [True, True, False]


def test_a_late_nan_is_reported_but_not_again_for_each_revision():
    late = [result(3, NAN, revision=revision) for revision in (1, 2)]
    assert list(map(bool, problems(Nonfinite(), result(9, {"loss": 1}), *late))) == [0, 1, 0]


def test_a_resume_forgets_the_iterations_that_it_drops():
    assert problems(Nonfinite(), result(9, NAN), result(5, {"loss": 1}, attempt=1))[1] is None


def test_a_resume_is_noticed_after_a_fork_of_the_same_number_was_taken_back():
    fine = {"loss": 1}
    results = result(2, fine, attempt=1), result(9, NAN), result(5, fine, attempt=1)
    assert list(map(bool, problems(Nonfinite(), *results))) == [False, True, False]


def test_keys_narrow_a_rule():
    assert holds(Nonfinite(keys="eval/*"), [NAN, {"eval/x": math.nan}]) == [False, True]


def test_a_straggler_is_one_worker_that_is_slow_for_several_iterations_in_a_row():
    rule = Straggler(for_iterations=2)
    rows = [timed("1", 5), timed("2", 5), timed("2", 1.9), timed("2", 5), timed("2", 5)]
    assert holds(rule, [*rows, timed("2", 1)]) == [False, False, False, False, True, False]
    text = problems(rule, result(0, rows[3]), result(1, rows[4]))[1]
    assert text == "worker 2 takes 5.0× the median for step at iteration 1 (2 in a row)"


def test_a_straggler_that_misses_every_deadline_is_found_in_the_revisions():
    early = [result(iteration, timed("0", 1), status="partial") for iteration in range(5)]
    late = [result(iteration, timed("2", 9), revision=1) for iteration in range(2)]
    assert "worker 2" in problems(Straggler(for_iterations=2), *early, *late)[-1]


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [({"above": 2}, [0, 0, 1]), ({"below": 2}, [1, 0, 0]), ({"below": 1.5, "above": 2}, [1, 0, 1])],
)
def test_a_threshold_is_crossed_strictly(bounds, expected):
    rule = Threshold(field="x:p99", **bounds)
    assert holds(rule, [{"x": 99, "x:p99": value} for value in (1, 2, 3)]) == expected


def test_nan_and_text_neither_fire_nor_clear_a_threshold():
    rows = [{"x": value} for value in (math.nan, "9", math.inf, math.nan, 10**400, 0)]
    assert holds(Threshold(field="x", above=1), rows) == [0, 0, 1, 1, 1, 0]


def test_a_wildcard_threshold_leaves_derived_fields_alone():
    rows = [{"loss/a": 0, "loss/a:count": 64}, {"loss/b": 2}]
    assert holds(Threshold(field="loss/*", above=1), rows) == [False, True]


def test_revisions_of_one_iteration_are_not_a_streak():
    revisions = [result(0, {"x": 9}, revision=revision) for revision in range(3)]
    assert problems(Threshold(field="x", above=1, for_iterations=2), *revisions) == [None] * 3


def test_only_a_worker_that_has_not_closed_can_be_silent():
    condition = condition_of(Silent(for_s=60))
    fine = worker("0", "silent", 59), worker("1", "closed", 999), worker("g", "silent", 999, True)
    assert problem(condition, health(*fine), 0) is None
    silent = health(*fine, worker("2", "silent", 61))
    assert problem(condition, silent, 0) == "nothing heard from worker 2 for 61 s"


def test_a_worker_whose_close_may_be_unread_is_not_silent():
    unserved = health(worker("0", "silent", 999), backlog=1, aggregator=None)
    assert problem(condition_of(Silent()), unserved, 0) is None


def test_ranks_that_never_join_are_silent():
    condition, short = condition_of(Silent(for_s=60)), health(world_size=4)
    found = [problem(condition, short, now) for now in (0, 59, 60)]
    assert found == [None, None, "3 of 4 workers never joined"]


def test_a_run_is_stalled_until_its_next_iteration():
    condition = condition_of(Stalled(for_s=60))
    assert [problem(condition, health(iteration=4), now) for now in (0, 59)] == [None, None]
    assert problem(condition, health(iteration=4), 60) == "no iteration after 4 for 60 s"
    assert problem(condition, health(iteration=5), 61) is None


def test_a_finished_run_is_not_stalled_nor_is_one_that_has_just_come_back():
    condition = condition_of(Stalled(for_s=60))
    finished = health(worker("0", "closed"), worker("g", guest=True))
    assert [problem(condition, finished, now) for now in (0, 1e6)] == [None, None]
    assert problem(condition, health(), 1e6 + 1) is None


def test_a_stall_says_when_no_aggregator_serves_the_run():
    condition, unserved = condition_of(Stalled(for_s=1)), health(backlog=3, aggregator=None)
    problem(condition, unserved, 0)
    assert "no aggregator" in problem(condition, unserved, 1)


def test_a_problem_that_flickers_is_one_message_on_firing_and_one_on_clearing():
    alarm = Alarm("rule", "run", clear_after_s=10)
    moments = {0: None, 1: "a", 2: "b", 3: None, 12: "c", 13: None, 22: None, 23: None, 99: None}
    updates = {now: alarm.update({"x": text} if text else {}, now) for now, text in moments.items()}
    sent = [(now, str(each)) for now, alerts in updates.items() for each in alerts]
    assert sent == [
        (1, "FIRING rule in run run: a"),
        (23, "CLEARED rule in run run: it is over (was: a)"),
    ]


def test_a_key_that_is_always_nan_hides_no_other():
    rows = [{"x": math.nan, "loss": loss} for loss in (1, math.inf, math.inf, 1, 1)]
    late = result(0, {"x": math.nan, "eval": math.nan}, revision=1)
    assert messages(Nonfinite(), *map(result, range(5), rows), late) == [
        ["firing: x has the value nan at iteration 0"],
        ["firing: loss has the value inf at iteration 1"],
        [],
        ["cleared: it is over (was: loss has the value inf at iteration 1); 1 more still firing"],
        [],
        ["firing: eval has the value nan at iteration 0"],
    ]


def test_keys_that_go_wrong_together_share_one_message():
    rows = [dict.fromkeys(map(str, range(2000)), value) for value in (math.nan, 1)]
    (fired,), (cleared,) = messages(Nonfinite(), *map(result, range(2), rows))
    assert fired.endswith("and 1,997 more") and cleared.endswith("and 1,997 more)")


def test_a_worker_that_is_slow_at_one_more_thing_is_no_news():
    both = timed("2", 5) | {"load": 1, "load:slowest": "2", "load:skew": 5}
    sent = messages(Straggler(for_iterations=1), result(0, timed("2", 5)), result(1, both))
    assert list(map(len, sent)) == [1, 0]
