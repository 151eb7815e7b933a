import gymnasium
import numpy as np
import pytest
import torch
from pytest import approx
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.callbacks import (
    BaseCallback,
    CheckpointCallback,
    ConvertCallback,
    EvalCallback,
)
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import HParam, configure

import runfold
from support.beside import assert_shows, csv_points
from support.pickles import unpickled


def ppo(seed=0, n_envs=1):
    env = make_vec_env("CartPole-v1", n_envs, seed)
    return PPO("MlpPolicy", env, n_steps=64 // n_envs, n_epochs=1, seed=seed, device="cpu")


def callback(**options):
    return runfold.SB3Callback("run", every_n_steps=128, **options)


def finish(rig, *callbacks):
    for each in callbacks:
        each.metrics.close()
    return rig.drain()


def test_two_seeds_line_up_with_exact_percentiles_and_each_update_in_its_iteration(rig, failures):
    models = ppo(0), ppo(1, n_envs=2)
    callbacks = [callback(worker=rank, world_size=2) for rank in range(2)]
    episodes = {1: [], 2: []}
    for model, each in zip(models, callbacks, strict=True):
        model.learn(256, each)
        for monitor in model.env.envs:
            ends = np.cumsum(monitor.episode_lengths) * model.n_envs
            for end, total in zip(ends, monitor.episode_returns, strict=True):
                episodes[1 if end <= 128 else 2].append(total)
    results = list(finish(rig, *callbacks).history())
    assert [(r.iteration, r.workers, r["steps"]) for r in results] == [(1, 2, 256), (2, 2, 256)]
    for result in results:
        assert result["episode/return:count"] == len(episodes[result.iteration])
        assert result["episode/return:p75"] == approx(np.percentile(episodes[result.iteration], 75))
        assert result["train/n_updates"] == 2 * result.iteration
        assert result["train/loss:count"] == result["time/update:count"] == 4
    assert failures() == []


def test_an_off_policy_model_logs_each_update_once(rig, failures):
    model = DQN("MlpPolicy", gymnasium.make("CartPole-v1"), learning_starts=100, buffer_size=200)
    model.learn(128, used := callback())
    result = finish(rig, used).get(1)
    assert result["train/loss:count"] == result["time/update:count"] == model._n_updates == 7
    assert failures() == []


def test_learning_in_several_calls_loses_nothing(rig, failures):
    model = ppo()
    for _ in range(3):
        model.learn(64, used := callback(), reset_num_timesteps=False)
    results = finish(rig, used).history()
    assert [(r.iteration, r["steps"], r.attempt) for r in results] == [(1, 128, 0), (2, 64, 0)]
    assert failures() == []


def test_a_resume_archives_what_came_after_the_checkpoint(rig, failures):
    model = ppo()
    model.learn(128, callback()).save("saved")
    model.learn(256, callback(), reset_num_timesteps=False)
    resumed = PPO.load("saved", make_vec_env("CartPole-v1"), device="cpu")
    resumed.learn(64, used := callback(), reset_num_timesteps=False)
    results = finish(rig, used).history()
    assert [(r["timesteps"], r.attempt) for r in results] == [(128, 0), (192, 1)]
    assert rig.reader(attempt=0).latest()["timesteps"] == 384
    assert failures() == []


def test_an_error_in_the_callback_warns_once_and_training_goes_on(rig, failures):
    class Odd(gymnasium.Wrapper):
        def step(self, action):
            *outcome, info = super().step(action)
            return *outcome, {**info, "episode": {"r": 1, "l": 1}, "is_success": "perhaps"}

    model = PPO("MlpPolicy", Odd(gymnasium.make("CartPole-v1")), n_steps=64, device="cpu")
    assert model.learn(128, used := callback(), log_interval=None).num_timesteps == 128
    assert finish(rig, used).get(1)["steps"] == 128
    assert len(failures()) == 1


def test_a_callback_pickled_by_the_first_release_works(pickled):
    ppo().learn(64, used := unpickled("sb3"))
    assert {r.iteration: r["steps"] for r in finish(pickled, used).history()} == {1: 32, 2: 32}


OWN_KEYS = ("episode/", "steps", "timesteps", "time/collect", "time/update")


class Recorder(BaseCallback):
    """As SB3's guide to TensorBoard logs values of one's own."""

    def _on_training_start(self):
        self.logger.record("hparams", HParam({"lr": 1}, {"x": 0}), exclude=("csv", "log", "json"))

    def _on_step(self):
        self.logger.record_mean("own/mean", self.num_timesteps)
        self.logger.record("own/last", float(self.num_timesteps))
        return True


def shown_by_sb3(folder, every):
    """SB3 shows an update's `train/*` at its next dump, and runfold in the update's iteration."""
    points = csv_points(f"{folder}/progress.csv", "time/total_timesteps")
    return {
        (-(-step // every) - key.startswith("train/"), key): value
        for (step, key), value in points.items()
    }


@pytest.mark.parametrize("comes_first", [True, False])
def test_every_key_and_step_of_sb3s_own_logger_is_there(rig, failures, comes_first):
    model, ours = ppo(), runfold.SB3Callback("run", every_n_steps=64)
    model.set_logger(configure("log", ["csv"]))
    evaluator = EvalCallback(
        make_vec_env("CartPole-v1"), n_eval_episodes=1, eval_freq=65, verbose=0
    )
    others = [evaluator, CheckpointCallback(100, "saved")]
    for resets in (True, False):
        used = [ours, *others] if comes_first else [*others, ours]
        model.learn(128, used, reset_num_timesteps=resets)
    model.logger.record("time/total_timesteps", 257)
    model.logger.dump()  # For the last update.
    points = shown_by_sb3("log", 64)
    del points[5, "time/total_timesteps"]
    assert (2, "eval/mean_reward") in points
    assert_shows(finish(rig, ours), points, but_for=OWN_KEYS)
    assert failures() == []


def test_an_off_policy_models_dumps_are_all_there(rig, failures):
    model = DQN("MlpPolicy", gymnasium.make("CartPole-v1"), learning_starts=20, seed=0)
    model.set_logger(configure("log", ["csv"]))
    model.learn(150, ours := runfold.SB3Callback("run", every_n_steps=1), log_interval=1)
    shown, reader = csv_points("log/progress.csv", "time/total_timesteps"), finish(rig, ours)
    updates = {at: shown.pop(at) for at in list(shown) if at[1].startswith("train/")}
    assert_shows(reader, shown, but_for=(*OWN_KEYS, "train/"))
    assert updates
    for (step, key), value in updates.items():  # A dump has the last update before it.
        assert [r[key] for r in reader.history(stop=step) if key in r][-1] == approx(value)
    assert failures() == []


def test_values_that_a_callback_records_arrive_as_the_logger_shows_them(rig, failures, caplog):
    model = ppo()
    model.set_logger(configure("log", ["csv"]))
    tensors = ConvertCallback(
        lambda *_: model.logger.record("own/t", torch.ones(()), "csv") or True
    )
    model.learn(128, [Recorder(), tensors, ours := runfold.SB3Callback("run", every_n_steps=64)])
    shown = shown_by_sb3("log", 64)
    for result in finish(rig, ours).history():
        for key in ("own/mean", "own/last"):
            assert result[key] == approx(shown[result.iteration, key])
        assert result["own/t"] == 1
    assert "'hparams' is left out: a HParam is no number or text" in caplog.text
    assert "dump" not in vars(model.logger)
    assert failures() == []


def test_a_second_learn_starts_the_run_afresh_and_a_failed_one_keeps_its_steps(rig, failures):
    model, used = ppo(), callback()
    with pytest.raises(ZeroDivisionError):
        model.learn(256, [used, ConvertCallback(lambda *_: 1 / (model.num_timesteps - 200))])
    model.learn(64, used)
    assert [(r.iteration, r["steps"]) for r in finish(rig, used).history()] == [(1, 64)]
    assert [r["steps"] for r in rig.reader(attempt=0).history()] == [128, 72]
    assert failures() == []
