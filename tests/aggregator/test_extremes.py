"""Each key's last, lowest and highest value, whatever happens to a run's results.

For a longer search: EXTREMES=300 pytest tests/aggregator/test_extremes.py
"""

import math
import os
import random
import struct
from pathlib import Path

import pytest

from runfold.aggregator.publish import bests
from runfold.core.stored.extremes import Extremes
from runfold.core.stored.text import render
from support.histories import Mount, in_turn
from support.old_runs import OldRun
from support.summaries import check_summary, summary_of

OLD_RUNS = sorted((Path(__file__).parents[1] / "fixtures" / "v1-runs").glob("*.json"))


def train(sim, workers, losses, first=0):
    for iteration, loss in enumerate(losses, first):
        for worker in workers:
            worker.flush(iteration, loss=loss)
    sim.drain()


def extremes(sim, key="loss"):
    summary = summary_of(sim, may_read_results=False)
    return summary.last[key], summary.lowest[key], summary.highest[key]


def test_a_best_value_that_a_resume_replaced_is_no_longer_the_best(sim):
    train(sim, sim.ranks(1), [5, 4, 3, 1, 9])
    assert extremes(sim) == (9, 1, 9)
    train(sim, sim.ranks(1, resume_from=2), [3.5], first=3)
    assert extremes(sim) == (3.5, 3, 5)


def test_nor_is_one_that_a_late_worker_has_revised(sim):
    early, late = sim.ranks(2)
    train(sim, [early], [5, 1, 3])
    train(sim, [late], [7], first=1)
    assert extremes(sim) == (3, 3, 5)


def test_nans_are_never_the_lowest_or_highest_but_may_be_the_last(sim):
    [worker] = sim.ranks(1)
    worker.flush(0, loss=2, loss_always=math.nan)
    train(sim, [worker], [math.nan], first=1)
    assert repr(extremes(sim)) == "(nan, 2.0, 2.0)"
    assert repr(extremes(sim, "loss_always")) == "(nan, nan, nan)"


def test_only_numbers_count_and_each_to_its_last_digit():
    luck = random.Random(0)
    numbers = [struct.unpack("d", luck.randbytes(8))[0] for _ in range(2_000)]
    items = ["true", '"1.5"', "[1,2]", "null", "", "nan", "inf", str(2**70)]
    texts = [*(render(each) for each in numbers), *items]
    for row in ([text for text in texts[:2_000] if text != "nan"], texts):
        extremes = Extremes()
        extremes.cover(0, 19, {n: {text: text for text in row} for n in range(20)})
        lowest, highest = Extremes.unpack(extremes.pack()).overall()
        expected = {text: math.nan if text in items[:5] else float(text) for text in row}
        assert repr(lowest) == repr(highest) == repr(expected)


def test_a_live_aggregator_catches_up_by_itself_and_keeps_little(sim, monkeypatch):
    monkeypatch.setattr(bests, "_MOST_WAITING_RESULTS", 2)
    [worker] = sim.ranks(1)
    for iteration in range(601):
        worker.flush(iteration, loss=1 / (1 + iteration))
    sim.wait(1)
    assert extremes(sim) == (1 / 601, 1 / 601, 1)
    assert sim.client.hstrlen(sim.keys.meta, "extremes") < 500
    sim.ranks(1, resume_from=590)[0].flush(591, loss=0.5)
    worker.die()
    for _ in range(50):
        sim.wait(1)
    assert extremes(sim) == (0.5, 1 / 591, 1)


@pytest.mark.parametrize("path", OLD_RUNS, ids=lambda path: path.stem)
def test_a_run_of_the_first_release_has_them_before_and_after_its_migration(simulate, path):
    sim = OldRun(path, simulate).sim
    check_summary(sim)
    sim.drain()
    check_summary(sim, may_read_results=False)


@pytest.mark.parametrize("seed", range(int(os.environ.get("EXTREMES", 6))))
def test_they_equal_those_of_the_results_at_every_step(simulate, monkeypatch, tmp_path, seed):
    in_turn(monkeypatch)
    luck, mount = random.Random(seed), Mount(tmp_path / "disk")
    monkeypatch.setattr(bests, "_MOST_WAITING_RESULTS", luck.choice([1, 3, 256]))
    has_history = seed % 2
    settings = {"history": mount.history, "redis_iterations": 2} if has_history else {}
    sim = simulate(**settings, keep_iterations=12 if seed % 3 == 2 else None)
    ranks, reached, forked = sim.ranks(2), -1, -1

    def flush(sender, iteration):
        values = {"loss": luck.choice([math.nan, *range(-9, 9)]), "steps": luck.randrange(-2, 9)}
        rare = {key: luck.random() for key in ("rare", "steps_rare") if luck.random() < 0.15}
        sender.flush(iteration, **values, **rare)

    for _ in range(25):
        draw = luck.random()
        if draw < 0.5 or reached <= forked:
            for reached in range(reached + 1, reached + luck.randrange(2, 6)):  # noqa: B020
                for rank in ranks[: luck.choice([1, 2, 2])]:
                    flush(rank, reached)
        elif draw < 0.7:
            flush(luck.choice([*ranks, sim.guest()]), luck.randint(forked + 1, reached))
        elif draw < 0.8:
            for rank in ranks:
                rank.close()
            reached = forked = max(-1, reached - luck.randrange(8))
            ranks = sim.ranks(2, resume_from=reached)
        elif draw < 0.9:
            sim.crash_after(luck.randrange(4))
        else:
            assert sim.save() is None
            check_summary(sim, from_files=has_history)
        sim.wait(luck.choice([0, 31])) if luck.random() < 0.5 else sim.step()
        check_summary(sim)
    sim.drain()
    assert sim.save() is None
    check_summary(sim, may_read_results=False)
    check_summary(sim, from_files=has_history, may_read_results=False)
