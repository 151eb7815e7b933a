"""RLlib's own env runners and MetricsLogger, none of which needs a Ray cluster."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import ray
import torch
from pytest import approx
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger
from ray.tune.logger import TBXLoggerCallback

import runfold
from support.beside import tensorboard_points
from support.pickles import unpickled


@pytest.fixture(autouse=True)
def no_cluster(monkeypatch):
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("this would start Ray"))


class Trial:
    """As much of one as Tune's loggers need."""

    local_path, evaluated_params = "board", None

    def init_local_path(self):
        pass


def report(callback, root, iteration, trial="default", **more):
    """Hands over a result as `Algorithm.train` does."""
    result = {**root.compile(), "training_iteration": iteration, **more}
    algorithm = SimpleNamespace(trial_id=trial)
    callback.on_train_result(algorithm=algorithm, metrics_logger=root, result=result)
    return result


def test_returns_from_real_env_runners_give_exact_percentiles(rig, failures):
    config = PPOConfig().environment("CartPole-v1").callbacks(lambda: runfold.RLlibCallback("run"))
    config.rl_module(model_config={"fcnet_hiddens": [8]})
    runners = [SingleAgentEnvRunner(config=config, worker_index=index) for index in (1, 2)]
    callback, root = config.callbacks_class(), MetricsLogger(root=True)
    so_far, returns = {}, {1: [], 2: []}
    for iteration in returns:
        for runner in runners:
            for _ in range(30):  # Short samples, so that episodes come in several chunks.
                for chunk in runner.sample(num_timesteps=7):
                    so_far[chunk.id_] = so_far.get(chunk.id_, 0) + chunk.get_return()
                    returns[iteration] += [so_far[chunk.id_]] * bool(chunk.is_done)
        root.aggregate([runner.get_metrics() for runner in runners], key="env_runners")
        last = report(callback, root, iteration)
    callback.metrics.close()
    for result in (results := list(rig.drain().history())):
        own = returns[result.iteration]
        assert result["env_runners/episode_return:count"] == len(own)
        assert result["env_runners/episode_return:p90"] == approx(np.percentile(own, 90))
        assert result["env_runners/episode_len"] == np.median(own)
        assert result["env_runners/num_env_steps_sampled_lifetime"] == 420 * result.iteration
    rllibs = last["env_runners"]["episode_return_mean"]
    assert results[1]["env_runners/episode_return_mean"] == approx(rllibs)
    assert "runfold_episodes" not in last["env_runners"]
    assert failures() == []


def test_empty_metrics_and_bookkeeping_are_skipped_and_totals_are_not_added_again(rig, failures):
    callback, root = runfold.RLlibCallback("run"), MetricsLogger(root=True)
    root.log_value("loss", 2.0, reduce="mean")
    root.log_value("spread", 4.0, reduce="percentiles", percentiles=[50])
    root.log_value(("env_runners", "runfold_episodes", "episode_len"), 9, reduce="item_series")
    for iteration in (1, 2):
        root.log_value("steps_lifetime", 10, reduce="lifetime_sum")
        report(callback, root, iteration, config={"lr": 1}, done=False, date="today", pid=1)
    callback.metrics.close()
    first, second = rig.drain().history()
    own = {name: value for name, value in first.items() if ":" not in name}
    assert own == {"loss": 2, "spread/50": 4, "steps_lifetime": 10, "env_runners/episode_len": 9}
    assert second == {"steps_lifetime": 20}
    assert rig.reader().config() == {"lr": 1}
    assert failures() == []


def test_a_restored_algorithm_resumes_the_run(rig):
    for iterations in ((1, 2, 3, 4), (3,)):
        callback, root = runfold.RLlibCallback("run"), MetricsLogger(root=True)
        for iteration in iterations:
            report(callback, root, iteration, length=len(iterations))
        callback.metrics.close()
    assert [(r["length"], r.attempt) for r in rig.drain().history()] == [(4, 0), (4, 0), (1, 1)]


def test_each_tune_trial_is_a_run_of_its_own(rig):
    callback = runfold.RLlibCallback("run")
    report(callback, MetricsLogger(root=True), 1, trial="a1", loss=3)
    callback.metrics.close()
    rig.drain()
    assert runfold.Reader("run-a1").get(1)["loss"] == 3


def test_an_error_in_the_callback_warns_once_and_the_rest_is_logged(rig, failures):
    callback, root = runfold.RLlibCallback("run"), MetricsLogger(root=True)
    for iteration in (1, 2):
        report(callback, root, iteration, **{":odd": 1, "loss": 3})
    callback.metrics.close()
    assert rig.drain().get(2)["loss"] == 3
    assert len(failures()) == 1


def test_a_callback_pickled_by_the_first_release_works(pickled):
    report(callback := unpickled("rllib"), MetricsLogger(root=True), 1, loss=3)
    callback.metrics.close()
    assert pickled.drain().get(1)["loss"] == 3


def test_every_key_and_step_of_tunes_own_logger_is_there(rig, failures):
    """Real env runners train and evaluate; after iteration 3 the job goes back to 1."""
    config = PPOConfig().environment("CartPole-v1").callbacks(lambda: runfold.RLlibCallback("run"))
    config.rl_module(model_config={"fcnet_hiddens": [8]})
    trains, evaluates = (SingleAgentEnvRunner(config=config, worker_index=n) for n in (1, 2))
    callback, root, results = config.callbacks_class(), MetricsLogger(root=True), {}
    for iteration in (1, 2, 3, 2):
        trains.sample(num_timesteps=100)
        root.aggregate([trains.get_metrics()], key="env_runners")
        root.log_value(("learners", "loss"), torch.tensor(1 / iteration), reduce="mean")
        if iteration == 2:
            evaluates.sample(num_episodes=2)
            root.aggregate([evaluates.get_metrics()], key=("evaluation", "env_runners"))
        results[iteration] = report(callback, root, iteration, config={"lr": 1})
    callback.metrics.close()

    board, trial = TBXLoggerCallback(), Trial()
    for iteration in (1, 2):
        board.log_trial_result(iteration, trial, results[iteration])
    board.log_trial_end(trial)
    shown = tensorboard_points(trial.local_path).items()
    points = {(step, tag.removeprefix("ray/tune/")): value for (step, tag), value in shown}
    assert (2, "evaluation/env_runners/episode_return_mean") in points
    ours = {
        (r.iteration, key): r[key] for r in rig.drain().history() for key in r if ":" not in key
    }
    exact = [key for key in ours if key[1].endswith(("/episode_return", "/episode_len"))]
    assert len(exact) == 6
    assert {key: ours[key] for key in ours.keys() - exact} == approx(points, rel=1e-5)
    assert failures() == []


def test_a_series_is_logged_as_its_values(rig, failures):
    callback, root = runfold.RLlibCallback("run"), MetricsLogger(root=True)
    report(callback, root, 1, heights=[1.0, 5.0], names=["a"], loss=np.array(2.0))
    callback.metrics.close()
    result = rig.drain().get(1)
    assert (result["heights"], result["heights:count"], result["loss"]) == (3, 2, 2)
    assert failures() == []


def both(rig, iterations, **options):
    """Feeds each iteration's values, a list for each worker, to RLlib and to runfold."""
    producers = rig.ranks(len(iterations[0]))
    loggers, root = [MetricsLogger() for _ in producers], MetricsLogger(root=True)
    theirs = []
    for by_worker in iterations:
        for producer, logger, values in zip(producers, loggers, by_worker, strict=True):
            for value in values:
                logger.log_value("x", value, **options)
                producer.log_value("x", value, **options)
            producer.flush()
        root.aggregate([logger.reduce() for logger in loggers])
        theirs.append(root.compile()["x"])
    return theirs, list(rig.drain().history())


def random_iterations(workers):
    random = np.random.default_rng(0)
    return [
        [random.normal(size=random.integers(2, 40)).tolist() for _ in range(workers)]
        for _ in range(4)
    ]


@pytest.mark.parametrize(
    "options",
    [
        *({"reduce": name} for name in ("mean", "sum", "min", "max", "item_series")),
        *({"reduce": name, "window": 5} for name in ("mean", "sum", "min", "max", "item_series")),
        {"reduce": "lifetime_sum"},
        {"reduce": "ema"},
        {"ema_coeff": 0.3},
        {"window": 5},
    ],
    ids=str,
)
def test_the_same_values_give_the_same_result_as_in_rllib(rig, options):
    theirs, ours = both(rig, random_iterations(workers=3), **options)
    assert [result["x"] for result in ours] == [approx(value) for value in theirs]


@pytest.mark.parametrize("window", [None, 5])
def test_percentiles_are_the_same_as_in_rllib(rig, window):
    options = {"reduce": "percentiles", "percentiles": [0, 10, 50, 99.9, 100], "window": window}
    theirs, ours = both(rig, random_iterations(workers=3), **options)
    for expected, result in zip(theirs, ours, strict=True):
        assert {p: result[f"x:p{p}"] for p in options["percentiles"]} == approx(expected)


def test_one_workers_item_is_the_same_as_in_rllib(rig):
    theirs, ours = both(rig, random_iterations(workers=1), reduce="item")
    assert [result["x"] for result in ours] == theirs


# The differences that docs/rllib.md lists.


def test_the_default_reducer_is_mean_where_rllibs_is_ema(rig):
    (theirs,), (ours,) = both(rig, [[[0.0, 100.0]]])
    assert (theirs, ours["x"]) == (1, 50)


def test_an_infinity_is_counted_where_rllib_takes_it_in(rig):
    (theirs,), (ours,) = both(rig, [[[1.0, 3.0], [math.inf]]], reduce="mean")
    assert (theirs, ours["x"], ours["x:inf"]) == (math.inf, 2, 1)


def test_a_nan_is_counted_where_rllib_drops_it_unseen(rig):
    (theirs,), (ours,) = both(rig, [[[1.0, math.nan]]], reduce="mean")
    assert (theirs, ours["x"], ours["x:nan"]) == (1, 1, 1)


def test_an_empty_metric_is_absent_where_rllibs_is_nan(rig):
    theirs, ours = both(rig, [[[1.0]], [[]]], reduce="mean")
    assert math.isnan(theirs[1]) and ours[1] == {}


def test_the_latest_of_several_workers_items_stands_where_rllib_raises(rig):
    with pytest.raises(AssertionError, match="only be merged with one"):
        both(rig, [[["a"], ["b"]]], reduce="item")
    assert rig.drain().get(0)["x"] == "b"
