import dataclasses
from collections import defaultdict
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from pytest import approx
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tianshou import data
from tianshou.algorithm import DQN, PPO, DiscreteCQL
from tianshou.algorithm.algorithm_base import TrainingStatsWrapper
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.modelfree.qrdqn import QRDQNPolicy
from tianshou.algorithm.modelfree.reinforce import DiscreteActorPolicy, SimpleLossTrainingStats
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.env import DummyVectorEnv
from tianshou.trainer import OfflineTrainerParams, OffPolicyTrainerParams, OnPolicyTrainerParams
from tianshou.utils import TensorboardLogger
from tianshou.utils.net.common import Net
from tianshou.utils.net.discrete import DiscreteActor, DiscreteCritic
from torch.utils.tensorboard import SummaryWriter

import runfold
from support.beside import tensorboard_points
from support.pickles import unpickled


class Job:
    """DQN on CartPole. gymnasium's own wrapper writes down the episodes."""

    def __init__(self, logger, *, finalize=True, tests=True, **params):
        self.train_env, self.test_env = (
            gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make("CartPole-v1"), 1000)
            for _ in range(2)
        )
        policy = DiscreteQLearningPolicy(
            model=Net(state_shape=4, action_shape=2, hidden_sizes=[8]),
            action_space=self.train_env.action_space,
            eps_training=1.0,
        )
        algorithm = DQN(policy=policy, optim=AdamOptimizerFactory())
        train, test = (DummyVectorEnv([lambda e=e: e]) for e in (self.train_env, self.test_env))
        params = OffPolicyTrainerParams(
            training_collector=data.Collector(
                algorithm, train, data.VectorReplayBuffer(1000, 1), exploration_noise=True
            ),
            test_collector=data.Collector(algorithm, test) if tests else None,
            epoch_num_steps=200,
            collection_step_num_env_steps=20,
            update_step_num_gradient_steps_per_sample=0.05,
            test_step_num_episodes=3,
            batch_size=8,
            logger=logger,
            verbose=False,
            show_progress=False,
            **{"max_epochs": 1, **params},
        )
        self.info = algorithm.run_training(params)
        if finalize:  # No trainer calls it.
            logger.finalize()


def test_two_workers_give_one_report_with_every_episode_in_it(rig, failures):
    jobs = [Job(runfold.TianshouLogger("run", worker=rank, world_size=2)) for rank in range(2)]
    reader = rig.drain()
    trained = [each for job in jobs for each in job.train_env.return_queue]
    before, after = np.hsplit(np.array([job.test_env.return_queue for job in jobs]), 2)
    assert reader.get(0)["test/return"] == np.median(before)
    result, epoch = reader.get(1), reader.epoch(1)
    assert result["test/return"] == np.median(after)
    assert result["train/return:p90"] == approx(np.percentile(trained, 90))
    assert result["update/loss:count"] == result["time/update:count"] == 20
    times = reader.by_worker(1, "time/collect")
    assert result["time/collect:slowest"] == max(times, key=times.get)
    assert result["train/steps"] == epoch.train_collect_stat["n_collected_steps"] == 400
    summary = runfold.SequenceSummaryStats.from_sequence(trained)
    assert dict(epoch.train_collect_stat["returns_stat"]) == approx(dict(summary))
    assert epoch.info_stat.gradient_step == 10
    assert epoch.info_stat.train_episode == len(trained)
    best = max((job.info for job in jobs), key=lambda info: info.best_score)
    assert epoch.info_stat.best_reward == best.best_reward
    assert epoch.info_stat.best_reward_std == best.best_reward_std
    assert failures() == []


def test_checkpoints_are_saved_and_a_resume_goes_on_from_the_last(rig, failures):
    saved = []
    logger = runfold.TianshouLogger("run", save_interval=2)
    Job(logger, max_epochs=3, save_checkpoint_fn=lambda *counters: saved.append(counters))
    assert saved == [(2, 400, 20)]
    rig.drain()
    job = Job(runfold.TianshouLogger("run"), max_epochs=4, resume_from_log=True)
    assert job.info.update_step == 40
    history = rig.drain().history(start=1)
    assert [(r["train/steps"], r["test/return:count"], r.attempt) for r in history] == [
        (200, 3, 0),
        (400, 3, 0),
        (600, 3, 1),
        (800, 3, 1),
    ]
    assert failures() == []


def test_with_no_server_a_resume_warns_and_training_goes_on(failures, monkeypatch):
    monkeypatch.setattr(runfold.TianshouLogger, "finalize", lambda self: self.metrics.close(0.3))
    assert Job(runfold.TianshouLogger("run"), resume_from_log=True).info.train_step == 200
    (warning,) = failures()
    assert "start at 0" in warning


def test_an_error_in_the_users_own_checkpoint_function_is_not_hidden():
    with pytest.raises(ZeroDivisionError):
        runfold.TianshouLogger(enabled=False).save_data(1, 1, 1, lambda *_: 1 / 0)


def test_log_stats_takes_tianshous_own_dataclasses(rig):
    class Curious(TrainingStatsWrapper):
        def __init__(self, wrapped):
            self.curiosity = 7
            super().__init__(wrapped)

    for rank, (producer, returns) in enumerate(zip(rig.ranks(2), ([1, 2, 3], [10]), strict=True)):
        counters = dict.fromkeys((f.name for f in dataclasses.fields(data.InfoStats)), 1 + rank)
        stats = data.EpochStats(
            epoch=1,
            train_collect_stat=data.CollectStats(
                returns_stat=data.SequenceSummaryStats.from_sequence([])
            ),
            test_collect_stat=data.CollectStats.with_autogenerated_stats(
                np.array(returns), np.array(returns), n_collected_episodes=len(returns)
            ),
            training_stat=Curious(SimpleLossTrainingStats(loss=rank)),
            info_stat=data.InfoStats(**counters | {"timing": data.TimingStats(total_time=rank)}),
        )
        producer.log_stats(stats)
        producer.log_stats(runfold.EpochStats.model_validate(stats), key="converted")
        producer.flush(1)
    epoch = rig.drain().epoch(1)
    assert epoch == rig.reader().epoch(1, key="converted")
    assert epoch.test_collect_stat["returns_stat"].mean == 4
    assert epoch.test_collect_stat["n_collected_episodes"] == 4
    assert "returns_stat" not in epoch.train_collect_stat
    assert epoch.training_stat == {"loss": 0.5, "curiosity": 7, "train_time": 0}
    info = epoch.info_stat
    assert (info.update_step, info.train_step, info.timing.total_time) == (2, 3, 1)


@pytest.mark.parametrize("tests", [True, False])
def test_a_logger_used_for_a_second_training_starts_the_run_afresh(rig, failures, tests):
    logger = runfold.TianshouLogger("run")
    Job(logger, finalize=False, tests=tests, max_epochs=2)
    Job(logger, tests=tests)
    result = rig.drain().latest()
    assert (result.iteration, result.attempt, result["train/steps"]) == (1, 1, 200)
    assert result["update/loss:count"] == 10
    assert result.get("test/return:count") == (3 if tests else None)
    assert rig.reader(attempt=0).latest()["train/steps"] == 400
    assert failures() == []


def test_a_value_written_before_training_leaves_the_first_test_in_iteration_0(rig, failures):
    logger = runfold.TianshouLogger("run")
    logger.write("setup", 0, {"parameters": 58})
    Job(logger)
    reader = rig.drain()
    assert [r["test/return:count"] for r in reader.history()] == [3, 3]
    assert reader.get(0)["parameters"] == 58
    assert failures() == []


def test_a_logger_pickled_by_the_first_release_works(pickled):
    saved = []
    Job(unpickled("tianshou"), max_epochs=2, save_checkpoint_fn=lambda *each: saved.append(each))
    assert (saved, pickled.drain().get(2)["train/steps"]) == ([(2, 400, 20)], 400)


class Both(TensorboardLogger):
    """Tianshou's own logger, which hands each call to runfold's too: a trainer takes only one."""

    def __init__(self, ours):
        super().__init__(SummaryWriter("board"), training_interval=1, update_interval=1)
        self.finalize = ours.finalize
        for name in ("log_training_data", "log_test_data", "log_update_data", "log_info_data"):
            both = getattr(self, name), getattr(ours, name)
            setattr(self, name, lambda *arguments, both=both: [f(*arguments) for f in both])


def test_every_key_and_step_of_tianshous_own_logger_is_accounted_for(rig, failures):
    Job(Both(runfold.TianshouLogger("run")), max_epochs=2)
    reader, by_epoch = rig.drain(), defaultdict(lambda: defaultdict(list))
    steps_in_epoch = {"training": 200, "test": 200, "update": 10, "info": 1}
    for (step, tag), value in sorted(tensorboard_points("board").items()):
        by_epoch[-(-step // steps_in_epoch[tag.split("/")[0]])][tag].append(value)
    assert list(by_epoch) == [result.iteration for result in reader.history()] == [0, 1, 2]
    first_test = [reader.get(0)[f"test/return:p{percent}"] for percent in (0, 100)]
    assert first_test == by_epoch[0]["test/returns_stat/min"] + by_epoch[0]["test/returns_stat/max"]
    for epoch in (1, 2):
        result, shown = reader.get(epoch), by_epoch[epoch]
        episodes = [n for n in shown["training/n_collected_episodes"] if n]
        for tag, values in shown.items():
            scope, _, name = tag.partition("/")
            if name in ("env_step", "update_step", "epoch") and tag != "info/update_step":
                continue  # The x axis.
            if name == "collect_speed" or (tag.startswith("training/") and name.endswith("/std")):
                continue  # They follow from the rest, and don't pool by a simple rule.
            if scope == "training":
                pools = {"min": min, "max": max, "mean": partial(np.average, weights=episodes)}
                own = values if "/" not in name else [value for value in values if value]
                wanted = pools.get(name.rpartition("/")[2], sum)(own)
                assert result[f"train_collect_stat/{name}"] == approx(wanted, rel=1e-5), tag
            else:
                section = {"test": "test_collect", "update": "training", "info": "info"}[scope]
                assert result[f"{section}_stat/{name}"] == approx(values[-1], rel=1e-5), tag
        assert result["update/loss"] == approx(np.mean(shown["update/loss"]), rel=1e-5)
    assert failures() == []


def collector(algorithm, *buffer):
    env = DummyVectorEnv([partial(gymnasium.make, "CartPole-v1")])
    return data.Collector(algorithm, env, *buffer)


def on_policy(**params):
    """Its losses are summaries of several batches, and it ends early."""
    net = Net(state_shape=4, hidden_sizes=[8])
    actor = DiscreteActor(preprocess_net=net, action_shape=2)
    policy = DiscreteActorPolicy(actor=actor, action_space=gymnasium.spaces.Discrete(2))
    ppo = PPO(
        policy=policy, critic=DiscreteCritic(preprocess_net=net), optim=AdamOptimizerFactory()
    )
    epochs = []
    ppo.run_training(
        OnPolicyTrainerParams(
            training_collector=collector(ppo, data.VectorReplayBuffer(100, 1)),
            test_collector=collector(ppo),
            epoch_num_steps=100,
            collection_step_num_env_steps=50,
            max_epochs=9,
            training_fn=lambda epoch, _: epochs.append(epoch),
            stop_fn=lambda _: 2 in epochs,
            **params,
        )
    )


def offline(**params):
    net = Net(state_shape=4, action_shape=2, num_atoms=3)
    policy = QRDQNPolicy(model=net, action_space=gymnasium.spaces.Discrete(2))
    cql = DiscreteCQL(policy=policy, optim=AdamOptimizerFactory(), num_quantiles=3)
    source = collector(cql, data.VectorReplayBuffer(100, 1))
    source.collect(n_step=50, random=True, reset_before_collect=True)
    sizes = {"epoch_num_steps": 2, "max_epochs": 2}
    cql.run_training(
        OfflineTrainerParams(buffer=source.buffer, test_collector=collector(cql), **sizes | params)
    )


@pytest.mark.parametrize(("train", "loss"), [(on_policy, "loss/mean"), (offline, "loss")])
def test_other_trainers_losses_and_tests_are_those_of_tianshous_own_logger(
    rig, failures, train, loss
):
    both = Both(runfold.TianshouLogger("run"))
    both.test_interval = 0
    train(logger=both, batch_size=16, test_step_num_episodes=3, verbose=False, show_progress=False)
    both.finalize()
    events = EventAccumulator("board").Reload()
    results = list(rig.drain().history())
    assert [(r.iteration, r.attempt) for r in results] == [(0, 0), (1, 0), (2, 0)]
    best = [event.value for event in events.Scalars("test/returns_stat/max")]
    assert [r["test/return:p100"] for r in results] == best
    losses = np.reshape([event.value for event in events.Scalars(f"update/{loss}")], (2, -1))
    assert [r["update/loss"] for r in results[1:]] == approx(list(losses.mean(1)), rel=1e-5)
    assert failures() == []


def test_a_new_logger_in_the_same_process_ends_the_last_ones_training(rig, failures):
    first, second = (runfold.TianshouLogger("run") for _ in range(2))
    Job(first, finalize=False, max_epochs=2)
    Job(second)
    second.write("final", 0, {"score": torch.tensor(3.0)})
    second.metrics.close()
    result = rig.drain().latest()
    assert (result.iteration, result.attempt, result.status) == (1, 1, "complete")
    assert (result["train/steps"], result["score"]) == (200, 3)
    assert failures() == []


def test_an_epoch_that_fails_keeps_its_own_number(rig, failures):
    logger = runfold.TianshouLogger("run")
    with pytest.raises(ZeroDivisionError):
        Job(logger, max_epochs=2, training_fn=lambda epoch, step: 1 / (step - 260))
    logger.finalize()
    steps = {r.iteration: r["train/steps:delta"] for r in rig.drain().history(start=1)}
    assert steps == {1: 200, 2: 60}
    assert failures() == []
