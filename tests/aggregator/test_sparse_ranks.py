"""Ranks that log through a stand-in, and so owe no iteration."""

import pytest


def attendance(result):
    return result.status, result.workers, result.expected, result.missing


@pytest.mark.parametrize("logger", [0, 2])
@pytest.mark.parametrize("others_join", [False, True])
def test_ranks_that_never_log_delay_nothing_and_are_not_missed(sim, logger, others_join):
    ranks = {n: sim.join(n, 3, sparse=True) for n in range(3) if others_join or n == logger}
    for iteration in range(3):
        ranks[logger].flush(iteration, x=1)
        sim.step()
        assert attendance(sim.get(iteration)) == ("complete", 1, 1, [])


def test_a_rank_that_logs_in_step_is_waited_for_until_it_stops(sim):
    a, b = sim.ranks(2, sparse=True)
    a.flush(0, x=1)
    b.flush(0, x=2)
    sim.wait(10)
    a.flush(1, x=1)
    sim.wait(1)
    assert sim.get(1) is None
    b.flush(1, x=2)
    sim.step()
    assert (sim.get(1)["x"], sim.get(1).revision, sim.get(1).workers) == (3, 0, 2)
    for iteration in (2, 3, 4):
        a.flush(iteration, x=1)
        sim.wait(2.1)
        assert attendance(sim.get(iteration)) == ("complete", 1, 1, [])
        sim.wait(8)
    a.flush(5, x=1)
    sim.step()
    assert sim.get(5) is not None


def test_a_sparse_start_that_repeats_keys_hides_nothing_unless_it_resumes(sim):
    for steps, header in (range(4), {}), (range(2), {}), ([2], {"resume_from": 1}):
        assert (sim.get(3) is None) == (len(steps) == 4)
        worker = sim.join(0, 1, sparse=True, **header)
        for iteration in steps:
            worker.flush(iteration, x=len(steps))
        worker.close()
        sim.wait(2)
    assert ([sim.get(n)["x"] for n in range(3)], sim.get(3)) == ([2, 2, 1], None)
