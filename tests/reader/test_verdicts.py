"""`failed`, `hung`, `silent` and `slow`, from situations alone."""

import json

import numpy as np
import pytest

from runfold.core.stacks import Frame
from runfold.core.stored.reports import ANYWHERE, Ending, WorkerReport, pack_profiles
from runfold.reader.findings.phrases import ranks
from runfold.reader.findings.situation import Member, Situation, Slowest, Timings, Trends
from runfold.reader.findings.verdicts import judge
from support.situations import BACKWARD, LOADER, RECORDED, loaded, profile, stack

NOW = 1_000.0
BARRIER = (
    Frame("step", "train.py", 95),
    Frame("wrapper", "torch/distributed/c10d_logger.py", 83, True),
    Frame("barrier", "torch/distributed/distributed_c10d.py", 4800, True),
)
ITEM = (Frame("step", "train.py", 90), Frame("item", "", 0, True))
SAVING = (Frame("save_checkpoint", "train.py", 30),)
POLLING = (Frame("poll_server", "sync.py", 7),)
PEER = "[gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:4100"


def at(frames, idle_s=66.0, state="live", ago_s=0.0, iteration=13, **fields):
    fields = {"rhythm_s": 0.1, "stack": stack(*frames) if frames else ""} | fields
    report = WorkerReport("", "", iteration=iteration, idle_s=idle_s, at=NOW - ago_s, **fields)
    return Member("", "closed" if report.ending else state, NOW - ago_s, iteration, report)


def failing(frames, error, message, ago_s=0.0, **fields):
    ending = Ending("failed", 0.0, error, message, stack(*frames))
    return at(frames, **{"idle_s": 0.0} | fields, ago_s=ago_s, ending=ending)


def working(waiting, **fields):
    return at(BACKWARD, 0.0, profile=profile(waiting, **fields))


def found(*members, per_host=1, **fields):
    for rank, member in enumerate(members):
        member.worker = str(rank)
        if member.report:
            member.report.host = f"node{rank // per_host}"
    return judge(Situation("run", NOW, list(members), **{"world_size": len(members)} | fields))


def verdicts(*members, **fields):
    return [(each.kind, each.workers) for each in found(*members, **fields)]


@pytest.mark.parametrize("path", sorted(RECORDED.glob("*.json")), ids=lambda path: path.stem)
def test_a_situation_recorded_from_a_gloo_job_names_the_rank_that_a_fault_struck(path):
    recorded = json.loads(path.read_text())
    struck = {str(rank): (how, step) for how, rank, _, step in recorded["faults"]}
    first, *rest = judge(loaded(recorded["situation"]))
    assert first.kind == path.stem.partition("-")[0]
    assert {worker for each in (first, *rest) for worker in each.workers} == struck.keys()
    how, step = struck[first.workers[0]]
    assert abs(first.since - step) <= 2
    assert first.kind == "silent" or f"{how} (" in first.detail


def test_ranks_are_named_in_runs():
    assert ranks(["0", *map(str, range(2, 64))]) == "ranks 0 and 2-63"
    assert ranks(["1", "2", "learner"]) == "workers 1, 2 and learner"
    assert ranks(list(map(str, range(0, 200, 2)))) == "ranks 0, 2, 4, 6, 8, 10 and 94 more"


# hung


def test_a_hang_names_the_rank_that_the_others_wait_for():
    members = [at(BACKWARD) for _ in range(64)]
    members[1] = at(LOADER, timers=["time/step", "time/data"])
    [hung] = found(*members, per_host=8)
    assert hung.detail == (
        "rank 1 on node0, for 66 s, since iteration 14: in read_shard (data.py:41), inside "
        "time/data\nranks 0 and 2-63 wait in backward (train.py:88)"
    )
    assert (hung.workers, hung.hosts, hung.since) == (["1"], ["node0"], 14)
    assert [(g.role, len(g.workers)) for g in hung.groups] == [("culprit", 1), ("waiting", 63)]


@pytest.mark.parametrize("waiting", [BACKWARD, BARRIER, ITEM])
def test_those_who_wait_are_not_blamed_even_if_they_are_no_majority(waiting):
    assert verdicts(at(waiting), at(LOADER)) == [("hung", ["1"])]
    assert verdicts(at(LOADER), at(waiting), at(LOADER), at(POLLING)) == [
        ("hung", ["0", "2"]),
        ("hung", ["3"]),
    ]


@pytest.mark.parametrize(
    "places", [(BACKWARD, BACKWARD), (LOADER, LOADER), (LOADER, POLLING), (BACKWARD, BARRIER)]
)
def test_where_nobody_stands_out_it_says_so_and_shows_the_groups(places):
    [hung] = found(*map(at, places))
    assert hung.workers == [] and "nobody stands out" in hung.detail
    assert len(hung.groups) == len(set(places))


def test_waits_of_an_unknown_kind_are_told_by_majority_timer_or_iteration():
    assert verdicts(at(POLLING), at(LOADER), at(POLLING)) == [("hung", ["1"])]
    assert verdicts(at(BACKWARD), at(BARRIER), at(BACKWARD)) == [("hung", ["1"])]
    assert verdicts(at(POLLING, timers=["time/all_reduce"]), at(LOADER)) == [("hung", ["1"])]
    assert verdicts(at(POLLING, iteration=14), at(LOADER)) == [("hung", ["1"])]


@pytest.mark.parametrize(
    ("frames", "fields", "patience_s"),
    [
        (LOADER, {}, 14),
        (LOADER, {"rhythm_s": 30.0}, 300),
        (LOADER, {"rhythm_s": None}, 300),
        (LOADER, {"pauses": {"data.py:41": 20.0}}, 80),
        (LOADER, {"pauses": {"data.py:99": 20.0, "train.py:88": 20.0}}, 14),
        (LOADER, {"is_moving": True}, 600),
        (LOADER, {"is_moving": True, "pauses": {ANYWHERE: 1_000.0}}, 4_000),
        (LOADER, {"pauses": {ANYWHERE: 1_000.0}}, 14),
        (LOADER, {"is_computing": True}, 14),
        (SAVING, {}, 120),
    ],
)
def test_how_long_a_stall_must_last(frames, fields, patience_s):
    for idle_s, expected in ((patience_s - 1, []), (patience_s + 1, [("hung", ["0"])])):
        assert verdicts(at(frames, idle_s, **fields), at(BACKWARD, idle_s, **fields)) == expected


@pytest.mark.parametrize(("frames", "fields"), [(LOADER, {"is_computing": True}), (None, {})])
def test_what_may_be_a_long_computation_that_holds_nobody_up_gets_ten_minutes(frames, fields):
    assert verdicts(at(frames, 599, **fields)) == []
    assert verdicts(at(frames, 599, **fields), at(frames, 599, **fields)) == []
    assert verdicts(at(frames, 601, **fields)) == [("hung", ["0"])]


def test_without_stacks_open_timers_still_name_the_rank():
    assert verdicts(at(None), at(None)) == []
    [hung] = found(at(None, timers=["time/allreduce"]), at(None, timers=["time/data"]))
    assert (hung.workers, hung.where) == (["1"], "time/data")


def test_those_who_wait_for_a_rank_that_logs_as_it_evaluates_are_not_hung():
    assert verdicts(at(LOADER, 0.1, iteration=500), at(BARRIER, 900), at(POLLING, 0.1)) == []
    assert verdicts(at(LOADER, 0.1), at(POLLING, 900)) == []


def test_one_worker_can_hang_while_the_others_go_on():
    assert verdicts(at(POLLING, 0.1, iteration=500), at(LOADER)) == [("hung", ["1"])]
    never_logs = at(LOADER, 9_000, iteration=None, rhythm_s=None)
    assert verdicts(at(POLLING, 0.1, iteration=500), never_logs) == []


def test_a_parent_whose_guests_work_is_not_hung():
    parent = at(POLLING, 900, iteration=None, rhythm_s=None)
    assert verdicts(parent, guests_worked_at=NOW - 1) == []
    assert verdicts(parent, guests_worked_at=NOW - 800) == [("hung", ["0"])]


def test_a_rank_that_closed_early_is_named_but_not_at_a_last_barrier():
    def closed():
        return at(LOADER, 0.0, ago_s=66, ending=Ending("closed"))

    assert verdicts(at(BACKWARD), closed()) == [("hung", ["1"])]
    assert verdicts(at(BARRIER), closed()) == []


def test_a_hang_is_still_the_cause_once_the_job_has_been_killed_or_has_timed_out():
    killed = {"state": "silent", "ago_s": 500.0}
    assert verdicts(at(BACKWARD, **killed), at(LOADER, **killed)) == [("hung", ["1"])]
    timed_out = failing(BACKWARD, "RuntimeError", "Timed out waiting 60000ms", 501, idle_s=65)
    assert verdicts(timed_out, at(LOADER, **killed)) == [("hung", ["1"])]


# failed


def test_the_first_exception_leads_and_those_it_brought_down_are_not_blamed():
    [failed] = found(
        failing(BACKWARD, "RuntimeError", PEER, ago_s=30.5),  # Its report came first.
        failing(LOADER, "OSError", "shard 7 is damaged", ago_s=30),
        at(BACKWARD, 0.0, "silent", ago_s=30.8),
        failing(POLLING, "ConnectionResetError", "Connection reset by peer", ago_s=29),
    )
    assert (failed.workers, failed.since, failed.where) == (["1"], 14, "read_shard (data.py:41)")
    assert "OSError: shard 7 is damaged\nranks 0, 2 and 3 went down after it" in failed.detail


def test_unlike_exceptions_are_findings_of_their_own_in_order():
    later, earlier = failing(LOADER, "KeyError", "'x'"), failing(BACKWARD, "OOM", "no room", 5)
    assert verdicts(later, earlier) == [("failed", ["1"]), ("failed", ["0"])]


def test_a_lost_peer_blames_nobody_until_a_rank_has_missed_its_heartbeats():
    for ago_s, expected in ((1, ("failed", [])), (5, ("silent", ["1"]))):
        victim = failing(BACKWARD, "RuntimeError", PEER, ago_s)
        assert verdicts(victim, at(LOADER, 0.0, ago_s=ago_s + 0.5)) == [expected]


def test_ctrl_c_is_no_finding():
    assert verdicts(at(LOADER, 0.0, ending=Ending("stopped", error="KeyboardInterrupt"))) == []


def test_a_collective_that_breaks_after_a_ctrl_c_is_no_finding_but_one_before_it_is():
    for ago_s, expected in ((3, []), (1, [("failed", [])])):
        stopped = at(LOADER, 0.0, ago_s=ago_s, ending=Ending("stopped"))
        assert verdicts(failing(BACKWARD, "RuntimeError", PEER, 2), stopped) == expected


def test_a_rank_that_left_early_is_named_when_all_others_have_lost_a_peer():
    def members():
        left = at(LOADER, 0.0, ago_s=3, ending=Ending("closed"))
        return failing(BACKWARD, "RuntimeError", PEER, 2), left

    assert verdicts(*members()) == [("failed", ["1"])]
    assert verdicts(*members(), world_size=3) == [("failed", [])]


def test_a_timeout_of_a_lone_worker_or_of_a_device_is_no_lost_peer():
    assert verdicts(failing(ITEM, "TimeoutError", "timed out")) == [("failed", ["0"])]
    device = failing(BACKWARD, "RuntimeError", "CUDA error: the launch timed out", 3)
    assert verdicts(failing(BACKWARD, "RuntimeError", PEER, 2), device) == [("failed", ["1"])]


# silent


def test_those_who_wait_for_a_silent_rank_are_not_hung():
    [silent] = found(at(BACKWARD), at(LOADER, 0.0, "silent", 66, memory_bytes=2**33), at(BACKWARD))
    assert silent.detail.startswith(
        "rank 1 on node1, for 66 s, since iteration 14: last seen in read_shard (data.py:41), "
        "with up to 8.0 GiB of memory\nranks 0 and 2 wait in backward"
    )
    assert "GIL" in silent.detail


def test_ranks_that_were_killed_while_they_waited_for_a_silent_one_are_not_blamed():
    waited = at(BACKWARD, 600, "silent", 100)
    assert verdicts(waited, at(LOADER, 0.0, "silent", 700)) == [("silent", ["1"])]


def test_a_job_that_is_killed_whole_singles_nobody_out():
    members = [at(LOADER, 0.0, "silent", 30 + n / 4, iteration=13 + n) for n in range(4)]
    [silent] = found(*members)
    assert len(silent.workers) == 4 and "none stands out" in silent.detail


def test_a_worker_of_the_first_release_can_be_silent():
    [silent] = found(Member("", "live", NOW, 90), Member("", "silent", NOW - 40, 60))
    assert (silent.workers, silent.hosts, silent.since, silent.where) == (["1"], [], 61, None)


# slow


def test_samples_alone_name_the_rank_that_never_waits():
    times = np.cumsum([0.02] * 20 + [0.1] * 80).tolist()
    trends = Trends(list(range(100)), {":time": times})
    [slow] = found(working(0.94), working(0.18), working(0.91), trends=trends)
    assert (slow.workers, slow.since, slow.where) == (["1"], 20, "decode (data.py:12)")
    assert slow.detail.endswith("ranks 0 and 2 wait in backward (train.py:88)")
    assert verdicts(working(0.83), working(0.68), working(0.75)) == []


def test_too_few_samples_and_a_chore_of_one_rank_make_nobody_slow():
    assert verdicts(working(0.9, steps=5), working(0.2, steps=5)) == []
    assert verdicts(working(0.9), working(0.2, busy_in="forward", chore="evaluate")) == []


def test_workers_that_never_wait_for_each_other_are_compared_by_pace():
    assert verdicts(working(0), working(0, step_s=0.5), working(0)) == [("slow", ["1"])]
    assert verdicts(working(0), working(0, step_s=0.5, busy_in="learn", chore="evaluate")) == []


def test_an_earlier_view_goes_by_the_samples_of_that_time():
    def members():
        for early, late in ((0.9, 0.5), (0.1, 0.5)):
            past = pack_profiles([profile(early, 200), profile(late, 400)])
            yield at(BACKWARD, 0.0, iteration=400, profile=profile(late, 400), past=past)

    assert verdicts(*members()) == []
    assert verdicts(*members(), until=200) == [("slow", ["1"])]


def timed(**seconds):
    """Each key's steady seconds by rank, or a row of them for each rank."""
    rows = {key: np.array(each, float).reshape(len(each), -1) for key, each in seconds.items()}
    own = {
        key: {str(rank): np.resize(row, 30).tolist() for rank, row in enumerate(each)}
        for key, each in rows.items()
    }
    members = [at(None, 0.0) for _ in next(iter(rows.values()))]
    return verdicts(*members, timings=Timings(list(range(30)), own))


def test_a_timer_in_which_ranks_wait_blames_nobody():
    assert timed(data=[0.005, 0.085], backward=[0.09, 0.01]) == [("slow", ["1"])]
    assert timed(backward=[0.09, 0.01]) == []
    assert timed(allreduce=[0.09, 0.01, 0.01]) == []
    assert timed(first=[0.005, 0.085], second=[0.09, 0.01]) == []
    assert timed(backward=[0.09, 0.01, 0.01]) == [("slow", ["0"])]


def test_slivers_and_chores_make_nobody_slow():
    assert timed(step=[1, 1, 1], log=[0.001, 0.02, 0.001]) == []
    assert timed(step=[1, 1, 1], checkpoint=[9, 0.001, 0.001]) == []


def test_uneven_steps_seldom_make_anybody_slow_and_do_not_hide_one_who_is():
    draws = np.random.default_rng(0).lognormal(-3, 0.8, (300, 4, 30))
    assert sum(bool(timed(data=each)) for each in draws) <= 1
    slowed = draws[:50] * np.array([1, 1, 6, 1])[:, None]
    assert sum(timed(data=each) == [("slow", ["2"])] for each in slowed) >= 48


def test_among_too_many_workers_to_read_the_results_own_slowest_is_used():
    def slowest(*workers):
        timings = Timings(slowest={"data": [Slowest(each, 3.0, 0.1) for each in workers * 10]})
        return verdicts(at(None, 0.0), at(None, 0.0), timings=timings)

    assert (slowest("1"), slowest("0", "1")) == ([("slow", ["1"])], [])
