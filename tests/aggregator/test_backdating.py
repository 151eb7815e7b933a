"""Guests' unnumbered values stay with their iteration when a fault holds snapshots up."""

import pytest


def work(sim, learner, actor, iterations):
    for iteration in iterations:
        actor.flush(episodes=iteration + 1)
        sim.wait(2)
        learner.flush(iteration, x=1)
        sim.wait(2)


@pytest.mark.parametrize("steps_between", [True, False])
@pytest.mark.parametrize("held", [[0], [1], [0, 1], [1, 0]])
def test_whoever_is_held_up_and_whoever_is_back_first(sim, held, steps_between):
    both = sim.join(0, 1), sim.guest()
    work(sim, *both, [0])
    for index in held:
        both[index].held = True
    work(sim, *both, (1, 2, 3))
    for index in held:
        both[index].release()
        if steps_between:
            sim.take_over()
            sim.step()
    work(sim, *both, [4])
    sim.drain()
    assert sim.column("episodes") == {0: 1, 1: 2, 2: 3, 3: 4, 4: 5}


def test_values_from_a_sealed_iteration_go_to_the_oldest_that_is_open(simulate):
    sim = simulate(seal_after_s=9)
    learner, actor = sim.join(0, 1), sim.guest(held=True)
    work(sim, learner, actor, range(4))
    actor.release()
    sim.drain()
    assert (sim.column("episodes"), sim.dead_letters()) == ({2: 1 + 2 + 3, 3: 4}, [])


def test_clocks_need_not_agree_while_nothing_is_held_up(sim):
    learner, actor = sim.join(0, 1), sim.guest()
    actor.clock_error_s = -3600
    work(sim, learner, actor, range(3))
    sim.drain()
    assert sim.column("episodes") == {0: 1, 1: 2, 2: 3}
