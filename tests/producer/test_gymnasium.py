"""Episode returns and lengths, from real gymnasium environments."""

import itertools
import math
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

import runfold
from support.needs import torch


class Corridor(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(1)

    def __init__(self, length, reward=2.0):
        self.length, self.reward = length, reward

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        ended, is_even = self.steps == self.length, self.length % 2 == 0
        return 0, self.reward, ended and is_even, ended and not is_even, {}


def spread(result, key):
    return result[f"{key}:p0"], result[f"{key}:p100"], result[f"{key}:count"]


def test_percentiles_are_over_the_episodes_of_all_workers(rig):
    returns = []
    for seed, producer in enumerate(rig.ranks(2)):
        env = runfold.log_episodes(gymnasium.make("CartPole-v1"), producer)
        env = gymnasium.wrappers.RecordEpisodeStatistics(env)
        env.action_space.seed(seed)
        for episode in range(5 + 10 * seed):
            env.reset(seed=episode)
            while not any(env.step(env.action_space.sample())[2:4]):
                pass
        returns += env.return_queue
        producer.flush(0)
    result = rig.drain().get(0)
    assert result["episode/return:count"] == 20
    assert result["episode/return:p90"] == pytest.approx(np.percentile(returns, 90))
    assert result["episode/length"] == np.median(returns)


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_a_vector_environment_is_counted_right_in_every_autoreset_mode(rig, mode):
    producer = rig.producer(0, 1)
    makers = [partial(Corridor, 2), partial(Corridor, 5)]
    env = gymnasium.vector.SyncVectorEnv(makers, autoreset_mode=mode)
    env = runfold.log_episodes(env, producer, key="test")
    env.reset()
    ends = 0
    for _ in range(12):
        ended = np.logical_or(*env.step(np.zeros(2, dtype=int))[2:4])
        ends += ended.sum()
        if mode is AutoresetMode.DISABLED and ended.any():
            env.reset(options={"reset_mask": ended})
    producer.flush(0)
    result = rig.drain().get(0)
    assert spread(result, "test/length") == (2, 5, ends)
    assert spread(result, "test/return") == (4, 10, ends)


def test_an_autoreset_step_and_an_abandoned_episode_do_not_count(rig):
    producer = rig.producer(0, 1)
    env = runfold.log_episodes(gymnasium.wrappers.Autoreset(Corridor(3)), producer)
    env.reset()
    env.step(0)
    env.reset()
    for _ in range(7):
        env.step(0)
    producer.flush(0)
    assert spread(rig.drain().get(0), "episode/length") == (3, 3, 2)


def test_environments_in_processes_of_their_own_flush_by_themselves(rig):
    producer = rig.producer(0, 1)
    rig.serve()
    env = gymnasium.vector.AsyncVectorEnv([lambda: runfold.log_episodes(Corridor(2), producer)])
    try:
        env.reset()
        reader = rig.reader()
        for iteration in itertools.count():
            env.step(np.zeros(1, dtype=int))
            producer.flush(iteration)
            reader.wait(iteration, timeout=60)
            if "episode/return" in reader.latest():
                break
    finally:
        env.close()
    assert reader.latest()["episode/return"] == 4


def test_a_nan_reward_is_traced_to_its_worker(rig):
    for producer, reward in zip(rig.ranks(2), (1.0, math.nan), strict=True):
        env = runfold.log_episodes(Corridor(1, reward), producer)
        env.reset()
        env.step(0)
        producer.flush(0)
    result = rig.drain().get(0)
    assert (result["episode/return"], result["episode/return:nonfinite_workers"]) == (1, ["1"])


def test_a_reward_that_is_no_number_warns_once_and_the_steps_go_on(rig, caplog):
    env = runfold.log_episodes(Corridor(9, {"agent": 1}), rig.producer(0, 1))
    env.reset()
    assert [env.step(0)[1] for _ in range(3)] == [{"agent": 1}] * 3
    assert caplog.text.count("training goes on") == 1


def test_each_iteration_has_the_episodes_that_gymnasiums_own_wrapper_reports(rig):
    producer = rig.producer(0, 1)
    env = runfold.log_episodes(gymnasium.make_vec("CartPole-v1", 3, "sync"), producer)
    env = gymnasium.wrappers.vector.RecordEpisodeStatistics(env)
    env.action_space.seed(0)
    reported = []
    for iteration in range(3):
        env.reset(seed=iteration)  # This abandons the episodes under way.
        infos = [env.step(env.action_space.sample())[4] for _ in range(60)]
        ended = [(info["episode"], info["_episode"]) for info in infos if "episode" in info]
        reported.append({n: np.concatenate([each[n][mask] for each, mask in ended]) for n in "rl"})
        producer.flush(iteration)
    for result, own in zip(rig.drain().history(), reported, strict=True):
        for key, values in (("episode/return", own["r"]), ("episode/length", own["l"])):
            assert spread(result, key) == (values.min(), values.max(), len(values))
            assert result[key] == np.median(values)


def test_a_reward_may_be_a_tensor_that_numpy_cant_read(rig):
    producer = rig.producer(0, 1)
    reward = torch.tensor(1.5, dtype=torch.bfloat16, requires_grad=True)
    env = runfold.log_episodes(Corridor(2, reward), producer)
    env.reset()
    for _ in range(2):
        env.step(0)
    producer.flush(0)
    assert rig.drain().get(0)["episode/return"] == 3
