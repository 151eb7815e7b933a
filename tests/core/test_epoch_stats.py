"""Stats records, from `log_stats` through a real server to `Reader.epoch`."""

import collections
import dataclasses
import decimal
import enum
import json
import math
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import pydantic
import pytest
from pytest import approx

from runfold import (
    EpochStats,
    EpochTracker,
    InfoStats,
    Metric,
    Producer,
    SequenceSummaryStats,
    TimingStats,
)
from support.needs import torch

summary_of = SequenceSummaryStats.from_sequence


def stats_class(name, **fields):
    return dataclasses.make_dataclass(name, list(fields))(**fields)


def uncounted(values):
    """A summary as Tianshou writes it."""
    moments = summary_of(values or [0]).model_dump(exclude={"count"})
    return stats_class("SequenceSummaryStats", **moments)


def merged(rig, *stats, key=None):
    for producer, each in zip(rig.ranks(len(stats)), stats, strict=True):
        producer.log_stats(each, key=key)
        producer.flush(0)
    return rig.drain().get(0)


def report(scale, returns, **info):
    times = dict.fromkeys(TimingStats.model_fields, 10.0 * scale)
    counters = dict.fromkeys(["train_step", "train_episode", "test_step", "test_episode"], scale)
    return EpochStats(
        epoch=7,
        info_stat=InfoStats(gradient_step=scale, timing=TimingStats(**times), **counters, **info),
        test_collect_stat={"n_collected_episodes": len(returns), "returns": summary_of(returns)},
        training_stat={"loss": scale, "lr": 0.1},
    )


def test_every_field_of_a_report_merges_by_its_own_rule(rig):
    result = merged(
        rig,
        report(1, [1, 2, 3], best_reward=5, best_reward_std=50),
        report(3, [10], best_reward=9, best_reward_std=0.5),
        report(2, [], best_reward=7, best_reward_std=70),
    )
    assert result["info_stat/timing/total_time"] == 30
    epoch = rig.reader().epoch(0)
    assert epoch.epoch == 7
    assert epoch.info_stat == InfoStats(
        gradient_step=3,
        best_reward=9,
        best_reward_std=0.5,
        train_step=6,
        train_episode=6,
        test_step=6,
        test_episode=6,
        timing={**dict.fromkeys(TimingStats.model_fields, 30), "update_speed": 60},
    )
    assert epoch.train_collect_stat is None
    assert epoch.training_stat == {"loss": approx(2), "lr": 0.1}
    assert epoch.test_collect_stat["n_collected_episodes"] == 4
    assert dict(epoch.test_collect_stat["returns"]) == approx(dict(summary_of([1, 2, 3, 10])))


def test_one_workers_report_comes_back_as_it_was_sent(rig):
    sent = report(3, [0.1, 0.7, 1e9], best_reward=-2.5, best_reward_std=1, best_score=4)
    merged(rig, sent, key=("agents", 0))
    assert rig.reader().epoch(0, key="agents/0") == sent
    assert rig.reader().epoch(0) is None
    assert rig.reader().epoch(1, key="agents/0") is None


@pytest.mark.parametrize(
    ("scores", "best"),
    [
        ((2, 1), {"best_reward": -5, "best_reward_std": 1, "best_score": 2}),
        ((1, 1), {"best_reward": -5, "best_reward_std": 1, "best_score": 1}),
        ((2, None), {"best_reward": 8, "best_reward_std": 2}),
    ],
)
def test_the_best_reward_and_its_std_come_from_one_worker(rig, scores, best):
    result = merged(
        rig,
        InfoStats(best_reward=-5, best_reward_std=1, best_score=scores[0]),
        InfoStats(best_reward=8, best_reward_std=2, best_score=scores[1]),
        InfoStats(),
        InfoStats(best_reward=-math.inf),
    )
    assert {name: result[name] for name in result if name.startswith("best")} == best


def test_a_best_workers_nan_std_is_not_filled_in_from_another_worker(rig):
    result = merged(
        rig,
        InfoStats(best_reward=1, best_reward_std=3),
        InfoStats(best_reward=2, best_reward_std=math.nan),
    )
    assert result["best_reward"] == 2
    assert math.isnan(result["best_reward_std"])
    assert result["best_reward_std:nonfinite_workers"] == ["1"]


def test_a_workers_last_record_stands_whole(rig):
    producer = rig.producer(0, 1)
    producer.log_stats(stats_class("Losses", actor=math.nan, critic=1))
    producer.flush(0)
    producer.log_stats(stats_class("Losses", actor=2))
    producer.log_stats(stats_class("Losses", actor=3))
    producer.flush(0)
    producer.flush(1)
    reader = rig.drain()
    assert reader.get(0) == {"actor": 3}
    assert reader.get(1) == {}


def test_records_of_different_kinds_stand_side_by_side(rig):
    producer = rig.producer(0, 1)
    producer.log_stats(stats_class("Losses", actor=1))
    producer.log_stats(summary_of([2]))
    producer.flush(0)
    expected = {"actor": 1, "mean": 2, "std": 0, "min": 2, "max": 2, "count": 1}
    assert rig.drain().get(0) == expected


def test_raw_values_beside_an_uncounted_summary_make_it_pool_exactly(rig):
    lists = [1, 2, 3], [10], []
    result = merged(
        rig,
        *(stats_class("C", returns=np.array(v), returns_stat=uncounted(v)) for v in lists),
    )
    expected = summary_of([1, 2, 3, 10])
    assert result == approx({f"returns_stat/{name}": value for name, value in expected})


def test_without_a_count_each_worker_weighs_the_same(rig):
    result = merged(rig, uncounted([0, 2]), summary_of([5] * 100), key="x")
    assert result == approx({"x/mean": 3, "x/std": np.std([0, 2, 5, 5]), "x/min": 0, "x/max": 5})


def test_summaries_far_from_zero_keep_their_spread(rig):
    result = merged(rig, summary_of([1e9 + 1, 1e9 + 2]), summary_of([1e9 + 3]))
    assert result["std"] == approx(math.sqrt(2 / 3))


def test_numbers_that_are_not_finite_are_counted_and_traced_to_their_worker(rig):
    def epoch(loss, returns):
        collected = {"returns": returns, "returns_stat": None}
        trained = {"loss": loss, "kl": math.inf}
        return EpochStats(epoch=0, training_stat=trained, train_collect_stat=collected)

    result = merged(rig, epoch(1, [1, 3]), epoch(math.nan, [5, math.nan, math.nan]))
    assert result["training_stat/loss:nan"] == 1
    assert result["training_stat/loss:nonfinite_workers"] == ["1"]
    assert result["training_stat/kl:inf"] == 2
    assert result["train_collect_stat/returns_stat/mean:nan"] == 2
    assert math.isnan(rig.reader().by_worker(0, "training_stat/loss")["1"])
    back = rig.reader().epoch(0)
    assert back.training_stat == approx({"loss": 1, "kl": math.nan}, nan_ok=True)
    assert dict(back.train_collect_stat["returns_stat"]) == approx(dict(summary_of([1, 3, 5])))


def test_any_pydantic_model_is_taken_with_whatever_it_holds(rig):
    class Phase(enum.Enum):
        WARM_UP = 1

    class Mine(pydantic.BaseModel):
        anything: Any

        @pydantic.computed_field
        def double(self) -> int:
            return 2

    anything = {
        "tensor": torch.tensor(1.5, requires_grad=True),
        "tensors": [torch.tensor(4.0, dtype=torch.bfloat16)],
        "flag": np.True_,
        "phase": Phase.WARM_UP,
        "path": Path("a/b"),
        "names": ["x", "y"],
        "layers": [{"norm": np.float32(2)}],
        "absent": None,
        3: 4,
    }
    result = merged(rig, Mine(anything=anything))
    assert result.nested() == {
        "double": 2,
        "anything": {
            "tensor": 1.5,
            "tensors": dict(summary_of([4])),
            "flag": 1,
            "phase": "WARM_UP",
            "path": "a/b",
            "names": ["x", "y"],
            "layers": {"0": {"norm": 2}},
            "3": 4,
        },
    }


def test_a_field_that_workers_or_keys_disagree_on_is_named_as_a_conflict(rig):
    a, b = rig.ranks(2)
    a.log_stats(stats_class("S", x=1, y=1, z=1))
    b.log_stats(stats_class("S", x="text", y=3, z=3))
    b.log_value("y", 10, reduce="sum")
    a.flush(0)
    b.flush(0)
    result = rig.drain().get(0)
    assert result == {"x": 1, "y": 10, "z": 2}
    assert result.conflicts == ["x", "y"]


def test_a_pickled_producer_can_still_log_stats(rig):
    producer = rig.producer(0, 1)
    producer.log_stats(TimingStats(update_speed=1))
    with pickle.loads(pickle.dumps(producer)) as copy:
        copy.log_stats(TimingStats(update_speed=2))
        copy.flush(0)
    producer.flush(0)
    assert rig.drain().get(0)["update_speed"] == 3


def looped():
    loop = {}
    loop["again"] = loop
    return loop


@pytest.mark.parametrize(
    ("stats", "problem"),
    [
        (3, "dataclass or pydantic model"),
        (TimingStats, "an instance"),
        ({"a/b": 1, "a": {"b": 2}}, "'a/b' appears twice"),
        ({":x": 1}, "starts with ':'"),
        ({"a\n": 1}, "not printable"),
        ({"x": SequenceSummaryStats(mean=0, std=-1, min=0, max=0)}, "'x': an impossible summary"),
        (dict.fromkeys(range(10_001), 1.0), "the limit is 10000"),
        (looped(), "nested more than 16"),
    ],
)
def test_what_cant_be_a_record_is_refused_at_the_call(rig, stats, problem):
    with pytest.raises((TypeError, ValueError), match=problem):
        rig.producer(0, 1).log_stats(stats)


def test_nothing_but_log_stats_makes_a_record(rig):
    producer = rig.producer(0, 1)
    producer.log_stats(TimingStats())
    for call in (
        lambda: Metric("record"),
        lambda: producer.log_value("x", 1, reduce="record"),
        lambda: producer.log_value("<TimingStats>", 1),
        lambda: producer.log_values("<TimingStats>", [1]),
    ):
        with pytest.raises(ValueError, match=r"unknown reducer|log_stats"):
            call()


def test_a_disabled_producer_ignores_stats():
    producer = Producer(enabled=False)
    producer.log_stats(object())
    assert producer.close().sent == 0


def test_a_mistyped_field_is_named():
    with pytest.raises(ValueError, match="train_steps"):
        InfoStats(train_steps=1)


class Clock:
    now = 100.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr("runfold.producer.epochs.perf_counter", clock := Clock())
    return clock


def test_the_tracker_times_phases_and_counts_steps(clock, rig):
    tracker = EpochTracker()
    for returns in ([1, 2], [6]):
        with tracker.collect():
            clock.now += 2
        tracker.collected(steps=50, returns=returns, lens=[25] * len(returns))
        with tracker.update(gradient_steps=4):
            clock.now += 2.5
    with tracker.test():
        clock.now += 7
    tracker.tested(steps=30, returns=torch.tensor([4.0, 8.0]))
    clock.now += 1
    merged(rig, tracker.end_epoch(0, {"loss": 0.5}))
    epoch = rig.reader().epoch(0)
    assert epoch.info_stat == InfoStats(
        gradient_step=8,
        best_score=6,
        best_reward=6,
        best_reward_std=2,
        train_step=100,
        train_episode=3,
        test_step=30,
        test_episode=2,
        timing=TimingStats(
            total_time=17,
            train_time=10,
            train_time_collect=4,
            train_time_update=5,
            test_time=7,
            update_speed=10,
        ),
    )
    assert epoch.train_collect_stat == {
        "n_collected_steps": 100,
        "n_collected_episodes": 3,
        "returns_stat": summary_of([1, 2, 6]),
        "lens_stat": summary_of([25, 25, 25]),
    }
    following = tracker.end_epoch(1)
    assert following.train_collect_stat is following.test_collect_stat is None
    assert following.info_stat == epoch.info_stat


def test_the_tracker_keeps_the_best_test_even_if_it_is_negative():
    tracker = EpochTracker()
    tests = [math.nan], [], [-9, -11], [-1, -5], [-3, -3], [-50, 0]
    is_best = [tracker.tested(steps=1, returns=returns) for returns in tests]
    assert is_best == [False, False, True, True, False, False]
    assert (tracker.info().best_reward, tracker.info().best_reward_std) == (-3, 2)
    assert tracker.tested(steps=1, returns=[-20], score=1)
    assert tracker.info().best_reward == -20


def test_the_tracker_goes_on_from_a_checkpoint_without_the_time_between(clock):
    tracker = EpochTracker()
    tracker.tested(steps=1, returns=[5])
    clock.now += 3
    saved = json.dumps(tracker.state_dict())
    resumed = EpochTracker()
    clock.now += 1000
    resumed.load_state_dict(json.loads(saved))
    clock.now += 1
    assert resumed.info().timing.total_time == 4
    assert not resumed.tested(steps=1, returns=[4])


def test_a_named_tuples_fields_stay_apart(rig):
    Step = collections.namedtuple("Step", "loss accuracy")
    for rank, producer in enumerate(rig.ranks(2)):
        producer.log_stats({"last": Step(rank, 80), "heads": [Step(2, 90)]})
        producer.flush(0)
    assert dict(rig.drain().get(0)) == {
        "last/loss": 0.5,
        "last/accuracy": 80,
        "heads/0/loss": 2,
        "heads/0/accuracy": 90,
    }


def test_numbers_merge_whatever_holds_them(rig):
    for rank, producer in enumerate(rig.ranks(2)):
        stats = {
            "n_collected_steps": torch.tensor([5]),
            "cost": decimal.Decimal(rank),
            "recent": collections.deque([torch.tensor(2.0 * rank, requires_grad=True)]),
            "valid": np.ma.array([4 * rank, 99], mask=[False, True]),
            "by_env": {"a": 6 * rank}.values(),
        }
        producer.log_stats(stats)
        producer.flush(0)
    result = rig.drain().get(0)
    names = "n_collected_steps", "cost", "recent/mean", "valid/mean", "by_env/mean"
    assert [result[name] for name in names] == [10, 0.5, 1, 2, 3]


def test_several_values_under_a_records_own_key_are_refused(rig):
    producer = rig.producer()
    producer.log_stats({"a": 1})
    with pytest.raises(ValueError, match="in use by log_stats"):
        producer.log_values("<dict>", [1])


def test_workers_that_agree_on_a_number_give_exactly_that_number(rig):
    for producer in rig.ranks(7):
        producer.log_stats({"lr": 0.1})
        producer.flush(0)
    assert rig.drain().get(0) == {"lr": 0.1}
