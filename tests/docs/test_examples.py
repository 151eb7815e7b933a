"""The programs in examples/, run whole. tests/frameworks/ has those under torchrun."""

import subprocess
import sys

from pytest import approx

from support.examples import EXAMPLES, TRAINED, python, started


def test_cartpole_learns_and_every_step_of_every_worker_is_counted(rig):
    rig.serve()
    output = python(EXAMPLES / "cartpole.py", "--iterations", 20, run=rig.run)
    reader = rig.drain()
    history = list(reader.history())
    assert TRAINED.fullmatch(output)
    assert [(r.iteration, r.status, r.workers) for r in history] == [
        (iteration, "complete", 4) for iteration in range(20)
    ]
    first, last = history[0], history[-1]
    assert last["episode/return"] > 3 * first["episode/return"]
    assert last["episode/return:p10"] < last["episode/return"] < last["episode/return:p90"]
    # A worker plays whole episodes, of at most 500 steps, until it has 2,000.
    assert all(4 * 2000 <= r["env_steps:delta"] < 4 * 2500 for r in history)
    assert last["env_steps"] == sum(r["env_steps:delta"] for r in history)
    assert last["env_steps:per_s"] > 0
    assert last["time/collect:slowest"] in ("0", "1", "2", "3")
    assert reader.config()["env"] == "CartPole-v1"


def test_cartpole_without_metrics_trains_and_writes_nothing(rig):
    output = python(EXAMPLES / "cartpole.py", "--iterations", 1, "--no-metrics", run=rig.run)
    assert TRAINED.fullmatch(output)
    assert rig.client.keys(f"{rig.keys.prefix}:*") == []


def test_each_actors_step_is_in_one_iteration_and_evaluations_are_in_their_own(rig):
    rig.serve()
    python(EXAMPLES / "actors.py", "--iterations", 12, run=rig.run)
    history = list(rig.drain().history())
    assert [(r.iteration, r.status, r.expected) for r in history] == [
        (iteration, "complete", 1) for iteration in range(12)
    ]
    learned_from = history[-1]["learner/steps"]
    assert history[-1]["actor/steps"] == learned_from >= 12 * 3 * 2000
    # A step is worth 1, so the returns add up to the steps.
    acted = [r for r in history if "actor/return" in r]
    assert sum(r["actor/return"] * r["actor/return:count"] for r in acted) == approx(learned_from)
    assert len(acted) > 1
    assert [r.iteration for r in history if "eval/return" in r] == [0, 10, 11]
    assert history[11]["eval/return"] > history[0]["eval/return"]
    assert rig.dead_letters() == []


def test_the_subscriber_prints_earlier_results_and_then_new_ones(rig):
    producer = rig.producer(0, 1)
    producer.log_value("x", 1, reduce="sum")
    producer.flush(0)
    rig.drain()
    command = [sys.executable, EXAMPLES / "subscriber.py", rig.run]
    with started(command, stdout=subprocess.PIPE) as subscriber:
        assert subscriber.stdout.readline() == "0 complete {'x': 1}\n"
        producer.log_value("x", 2.5)
        producer.flush(1)
        rig.drain()
        assert subscriber.stdout.readline() == "1 complete {'x': 2.5}\n"
