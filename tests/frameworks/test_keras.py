import copy

import numpy as np
import pytest
from pytest import approx

import runfold
from support.beside import assert_shows, csv_points

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")

X = np.random.default_rng(0).normal(size=(10, 3)).astype("float32")
Y = X[:, :1]


@pytest.fixture(autouse=True)
def keras(monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_HOME", str(tmp_path / "keras"))  # Its import writes a file there.
    import keras

    keras.utils.set_random_seed(0)
    return keras


@pytest.fixture
def model(keras):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


def fit(model, *callbacks, **arguments):
    arguments = {"batch_size": 2, "verbose": 0, "shuffle": False} | arguments
    return model.fit(X, Y, callbacks=list(callbacks), **arguments).history


def curve(reader, key):
    return {result.iteration: result[key] for result in reader.history() if key in result}


def by_step(run):
    """What CSVLogger has, at the step that ends each epoch."""
    points = csv_points(f"{run}-0.csv", "epoch")
    return {(5 * epoch + 5, name): value for (epoch, name), value in points.items()}


@pytest.mark.timeout(300)
def test_two_ranks_with_unequal_batches_beside_the_csv_logger(rig, torchrun):
    ledgers = torchrun("keras_job.py")
    reader = rig.drain()
    names = "test/{}", "test/{}#2"
    tests = zip(names, ledgers[0]["tests"], strict=True)
    tested = {(15, name.format(key)): logs[key] for name, logs in tests for key in logs}
    assert_shows(reader, by_step("run") | tested, but_for="train/")
    results, start = list(reader.history()), 0
    assert [result.iteration for result in results] == [2, 4, 5, 6, 8, 10, 12, 14, 15]
    for result in results:
        own = [np.concatenate(each["losses"][start : result.iteration]) for each in ledgers]
        errors, start = np.concatenate(own), result.iteration
        assert (result.status, result.workers) == ("complete", 2)
        assert result["train/loss"] == approx(errors.mean(), rel=1e-4)
        assert result["train/mae"] == approx(np.sqrt(errors).mean(), rel=1e-4)
        by_rank = reader.by_worker(result.iteration, "train/loss")
        assert list(by_rank.values()) == approx([each.mean() for each in own], rel=1e-4)
        assert result["train/samples:delta"] == len(errors) and "train/auc" not in result
        assert result["train/learning_rate"] == approx(0.1 / (1 + (start - 1) // 5))
    assert reader.config()["optimizer"]["learning_rate"] == approx(0.1)

    resumed = runfold.Reader("resumed")
    assert_shows(resumed, by_step("resumed"), but_for="train/")
    assert [r.attempt for r in resumed.history()] == [0] * 3 + [1] * 6
    assert resumed.latest()["train/samples"] == 3 * 27
    assert list(curve(runfold.Reader("resumed", attempt=0), "train/loss")) == [2, 4, 5, 6, 8, 9]


def test_another_callbacks_evaluation_spoils_no_mean(rig, failures, keras, model):
    def evaluate(*_, **__):
        model.evaluate(X, Y + 3, verbose=0)

    model.compile(keras.optimizers.SGD(0.0), "mse")
    other = keras.callbacks.LambdaCallback(on_epoch_end=evaluate, on_train_batch_end=evaluate)
    fit(model, other, runfold.KerasCallback("run", every_n_steps=3), epochs=2)
    errors = (model.predict(X, verbose=0) - Y) ** 2
    spans = {3: errors[:6], 5: errors[6:], 6: errors[:2], 9: errors[2:8], 10: errors[8:]}
    means = {step: each.mean() for step, each in spans.items()}
    assert curve(rig.drain(), "train/loss") == approx(means, rel=1e-3)
    assert failures() == [] and "reset_metrics" not in vars(model)


@pytest.mark.parametrize("way", ["loaded", "compiled anew", "fitted again"])
def test_a_later_fit_goes_on(rig, failures, keras, model, way):
    saving = keras.callbacks.ModelCheckpoint("{epoch}.keras")
    first = fit(model, runfold.KerasCallback("run"), saving, epochs=2)["loss"]
    arguments = {"initial_epoch": 2, "epochs": 3}
    if way == "loaded":
        model, first = keras.models.load_model("1.keras"), first[:1]
        arguments = {"initial_epoch": 1, "epochs": 3}
    elif way == "compiled anew":
        model.compile("adam", "mse")
    else:
        arguments = {}
    second = fit(model, copy.deepcopy(runfold.KerasCallback("run")), **arguments)["loss"]
    model.save("last.keras")
    loaded, callback = keras.models.load_model("last.keras"), runfold.KerasCallback("run")
    score = loaded.evaluate(X, Y, callbacks=[callback], verbose=0)
    reader = rig.drain()
    assert curve(reader, "loss") == approx(dict(zip((5, 10, 15), first + second, strict=True)))
    assert curve(reader, "train/loss") == approx(curve(reader, "loss"))
    assert curve(reader, "test/loss") == approx({5 if way == "compiled anew" else 15: score})
    assert failures() == []


def test_several_outputs_and_several_steps_at_once(rig, failures, keras):
    inputs = keras.Input((3,))
    model = keras.Model(inputs, [keras.layers.Dense(1, name=name)(inputs) for name in "ab"])
    metrics = [["mae", keras.metrics.RootMeanSquaredError()], ["mae"]]
    model.compile("sgd", ["mse", "mse"], metrics=metrics, steps_per_execution=2)
    callback = runfold.KerasCallback("run")
    history = model.fit(X, [Y, -Y], 2, epochs=2, callbacks=[callback], verbose=0).history
    result = rig.drain().get(10)
    assert {key: result[key] for key in history} == approx({k: v[1] for k, v in history.items()})
    means = {key for key in history if "root" not in key}
    assert len(means) == 5 and "train/a_root_mean_squared_error" not in result
    assert [result[f"train/{key}"] for key in means] == approx([result[key] for key in means])
    assert failures() == []


def test_it_leaves_keras_free_not_to_wait_for_the_device(keras, rig):
    assert keras.callbacks.CallbackList([runfold.KerasCallback("run")])._async_train
