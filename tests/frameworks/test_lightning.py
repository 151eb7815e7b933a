import copy
import pickle
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
import torchmetrics
import yaml
from lightning.pytorch import callbacks as stock
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from pytest import approx

import runfold
from support.beside import assert_shows, csv_points
from support.pickles import unpickled
from support.servers import free_port

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Model(lightning.LightningModule):
    """Its loss is the mean of its batch, so the right answers are plain to see."""

    def __init__(self, rate=0.5):
        super().__init__()
        self.save_hyperparameters()
        self.unused = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch, batch_idx):
        self.log("mean", batch.mean(), on_step=False, on_epoch=True)
        if batch_idx == 0:
            self.log("first", batch.mean())
        return batch.mean() + 0 * self.unused

    def on_train_epoch_end(self):
        self.log("ended", float(self.current_epoch))

    def validation_step(self, batch):
        self.log("val/mean", batch.mean())

    def test_step(self, batch):
        self.log("test/mean", batch.mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def batches(*sizes):
    return torch.utils.data.DataLoader([torch.full((n,), float(n)) for n in sizes], batch_size=None)


def trainer_with(callback, *others, **arguments):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults = {"enable_checkpointing": False, "max_epochs": 1, "accelerator": "cpu"}
    return lightning.Trainer(callbacks=[callback, *others], **quiet | defaults | arguments)


@pytest.mark.timeout(300)
def test_two_ranks_with_unequal_batches_give_the_mean_over_all_samples(rig, two_ranks):
    ledgers = two_ranks("lightning_job.py", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    results = list(rig.drain().history())
    assert [(r.iteration, r.workers, r.status) for r in results] == [
        (2, 2, "complete"),
        (4, 2, "complete"),
    ]
    for result, start in zip(results, (0, 4), strict=True):
        own = [batch for ledger in ledgers for batch in ledger["train"][start : start + 4]]
        assert result["train/loss"] == approx(np.nanmean(np.concatenate(own)), rel=1e-5)
        assert result["train/samples:delta"] == sum(map(len, own))
        assert result["largest:count"] == 8
        assert result["time/data_wait:slowest"] == "1"
        assert result["time/step:count"] == result["time/forward:count"] == 8
    assert "train/loss:nan" not in results[0]
    assert results[1]["train/loss:nonfinite_workers"] == ["1"]
    assert "val/loss" not in results[0]
    for key, call in (("val/loss", "fit"), ("val/loss#2", "validate")):
        assert results[1][key] == approx(np.mean(ledgers[0][call] + ledgers[1][call]))


def test_each_logged_value_arrives_once_under_its_own_step(rig, failures):
    trainer = trainer_with(runfold.LightningCallback("run", every_n_steps=2), max_epochs=2)
    trainer.fit(Model(), batches(1, 2, 3), batches(1, 3))
    trainer.test(Model(), batches(4, 6), verbose=False)
    reader = rig.drain()
    names = "train/loss", "first", "mean", "ended", "val/mean", "test/mean"
    found = {r.iteration: {n: r[n] for n in names if n in r} for r in reader.history()}
    ends = {"mean": approx(14 / 6), "val/mean": 2.5}
    assert found == {
        2: {"train/loss": approx(5 / 3), "first": 1},
        3: {"train/loss": 3, "ended": 0, **ends},
        4: {"train/loss": 1, "first": 1},
        6: {"train/loss": approx(13 / 5), "ended": 1, "test/mean": approx(5.2), **ends},
    }
    assert reader.get(2)["first:count"] == reader.get(6)["val/mean:count"] == 1
    assert reader.latest().attempt == 0
    assert reader.config() == {"rate": 0.5}
    assert failures() == []


def test_a_resume_archives_what_came_after_the_checkpoint(rig, failures):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(".", "{step}", save_top_k=-1)
    first = trainer_with(runfold.LightningCallback("run"), max_epochs=3)
    first.callbacks.append(saver)
    first.fit(Model(), batches(1, 2))
    second = trainer_with(runfold.LightningCallback("run"), max_epochs=2)
    second.fit(Model(), batches(10, 20), ckpt_path="step=2.ckpt")
    tester = trainer_with(runfold.LightningCallback("run"))
    tester.test(Model(), batches(7), ckpt_path="step=2.ckpt", verbose=False)
    reader = rig.drain()
    assert {r.iteration: r["train/samples"] for r in reader.history()} == {2: 3, 4: 33}
    assert reader.get(2)["test/mean"] == 7
    assert rig.reader(attempt=0).get(6)["train/samples"] == 9
    assert failures() == []


def test_a_value_logged_before_the_first_batch_arrives(rig):
    class Sized(Model):
        def on_train_start(self):
            self.log("size", 7.0)

    trainer_with(runfold.LightningCallback("run")).fit(Sized(), batches(1))
    assert rig.drain().get(0)["size"] == 7


def test_the_steps_before_an_exception_are_kept(rig):
    class Failing(Model):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, 1 // (2 - batch_idx))

    with pytest.raises(ZeroDivisionError):
        trainer_with(runfold.LightningCallback("run")).fit(Failing(), batches(1, 2, 3))
    assert rig.drain().get(2)["train/samples"] == 3


def test_a_weight_of_ones_own_replaces_the_batch_size(rig):
    callback = runfold.LightningCallback("run", weight=torch.sum)
    trainer_with(pickle.loads(pickle.dumps(callback))).fit(Model(), batches(1, 3))
    assert rig.drain().get(2)["train/loss"] == approx((1 + 3 * 9) / 10)


@pytest.mark.parametrize("broken", [{"weight": lambda batch: 1 / 0}, {"world_size": -1}])
def test_an_error_in_the_callback_warns_once_and_training_goes_on(rig, failures, broken):
    trainer = trainer_with(runfold.LightningCallback("run", **broken))
    trainer.fit(Model(), batches(1, 2, 3))
    assert trainer.global_step == 3
    assert len(failures()) == 1


def test_mistakes_in_the_arguments_raise_before_training():
    with pytest.raises(ValueError, match="RUNFOLD_RUN"):
        runfold.LightningCallback()
    with pytest.raises(TypeError, match="wurld_size"):
        runfold.LightningCallback("run", wurld_size=2)


def test_the_callback_suits_the_standalone_package_too():
    script = (
        "import pytorch_lightning as pl, runfold\n"
        "assert issubclass(runfold.LightningCallback, pl.Callback)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=110)


def test_a_second_fit_goes_on_where_the_first_ended(rig, failures):
    class Sized(Model):
        def on_train_start(self):
            self.log("size", 7.0)

    model, trainer = Sized(), trainer_with(runfold.LightningCallback("run"))
    trainer.fit(model, batches(1, 2))
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, batches(10, 20))
    found = [
        (r.iteration, r.get("train/samples"), r.get("train/loss"))
        for r in rig.drain().history(start=1)
    ]
    assert found == [(2, 3, approx(5 / 3)), (4, 33, approx(500 / 30))]
    assert failures() == []


@pytest.mark.parametrize("alone", [False, True])
def test_a_validation_steps_value_is_the_mean_of_all_batches_of_its_loader(rig, failures, alone):
    class Stepwise(Model):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.log("val", batch.mean(), on_step=True, on_epoch=True)

    trainer = trainer_with(runfold.LightningCallback("run"))
    loaders = [batches(1, 3), batches(4, 6, 10)]
    if alone:
        trainer.validate(Stepwise(), loaders, verbose=False)
    else:
        trainer.fit(Stepwise(), batches(1), loaders)
    result = rig.drain().latest()
    for loader, (mean, count) in enumerate([(2.5, 2), (7.6, 3)]):
        step, epoch = (f"val_{kind}/dataloader_idx_{loader}" for kind in ("step", "epoch"))
        assert (result[step], result[f"{step}:count"]) == (approx(mean), count)
        assert (result[epoch], result[f"{epoch}:count"]) == (approx(mean), 1)
    assert failures() == []


def test_validating_within_an_epoch_repeats_no_value(rig, failures):
    trainer = trainer_with(runfold.LightningCallback("run"), val_check_interval=2, max_epochs=2)
    trainer.fit(Model(), batches(1, 2, 3, 4, 5), batches(1, 3))
    results = list(rig.drain().history())
    where = {
        name: [(r.iteration, r[f"{name}:count"]) for r in results if name in r]
        for name in ("first", "mean", "val/mean")
    }
    assert where == {
        "first": [(2, 1), (7, 1)],
        "mean": [(5, 1), (10, 1)],
        "val/mean": [(2, 1), (4, 1), (7, 1), (9, 1)],
    }
    assert results[-1]["mean"] == approx(55 / 15)
    assert failures() == []


def test_a_callback_pickled_by_the_first_release_works(pickled):
    trainer_with(unpickled("lightning")).fit(Model(), batches(1, 2, 3))
    assert {r.iteration: r["train/samples"] for r in pickled.drain().history()} == {2: 3, 3: 6}


class Ordinary(Model):
    """It logs in each of the usual ways and places, and its batch size can be tuned."""

    flops_per_batch = 1

    def __init__(self, lr=0.1, batch_size=2):
        super().__init__()
        self.lr, self.batch_size = lr, batch_size
        self.accuracy = torchmetrics.MeanMetric()

    def training_step(self, batch, batch_idx):
        loss = ((batch - self.unused) ** 2).mean()
        self.log("loss", loss, on_step=True, on_epoch=True)
        self.log("peak", batch.max(), on_step=False, on_epoch=True, reduce_fx="max")
        self.log("hidden", loss, logger=False)
        return loss

    def on_train_batch_end(self, *_):
        self.log("weight", self.unused)
        self.logger.log_metrics({"by hand": self.unused * 2}, step=self.global_step - 1)

    def validation_step(self, batch):
        self.accuracy.update(batch - self.unused)
        self.log_dict({"val/accuracy": self.accuracy, "val/first": batch[0] + self.unused})

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.arange(7.0), self.batch_size)

    def val_dataloader(self):
        return batches(1, 3)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=self.lr)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def beside_csv(*others, version=0, **arguments):
    own = {"logger": CSVLogger(".", "csv", version), "log_every_n_steps": 1, "max_epochs": 2}
    return trainer_with(runfold.LightningCallback("run"), *others, **own | arguments)


def assert_shows_csv(rig, *versions):
    """Lightning counts steps from 0, and `global_step` from 1. A later version's rows stand."""
    rows = {}
    for version in versions:
        rows |= csv_points(f"csv/version_{version}/metrics.csv", "step")
    points = {(step + 1, name): value for (step, name), value in rows.items() if name != "step"}
    assert_shows(rig.drain(), points, but_for=("train/loss", "train/samples", "time/"))


STOCK = {
    "none": list,
    "monitors": lambda: [
        stock.LearningRateMonitor(log_momentum=True),
        stock.DeviceStatsMonitor(),
        stock.ModelCheckpoint(every_n_train_steps=3),
    ],
    "by epoch": lambda: [
        stock.LearningRateMonitor("epoch"),
        stock.EarlyStopping("val/first", patience=0),
        stock.StochasticWeightAveraging(0.01, swa_epoch_start=1),
    ],
    "finders": lambda: [
        stock.BatchSizeFinder(steps_per_trial=1, max_trials=1),
        stock.LearningRateFinder(num_training_steps=5, update_attr=False),
    ],
}


@pytest.mark.parametrize("others", STOCK.values(), ids=STOCK)
def test_every_key_and_step_of_lightnings_own_logger_is_there(rig, failures, others):
    checks = 0 if others is STOCK["monitors"] else 2  # A monitor would log the sanity check too.
    validating = {"val_check_interval": 2, "num_sanity_val_steps": checks}
    trainer = beside_csv(*others(), enable_checkpointing=True, **validating)
    trainer.fit(Ordinary())
    assert_shows_csv(rig, 0)
    assert failures() == []


def test_the_tuners_trial_steps_and_a_fast_dev_run_leave_no_trace(rig, failures):
    model, trainer = Ordinary(), beside_csv()
    Tuner(trainer).scale_batch_size(model, steps_per_trial=1, max_trials=1)
    Tuner(trainer).lr_find(model, num_training=5, update_attr=False)
    trainer.fit(model)
    beside_csv(version=1, fast_dev_run=True).fit(Ordinary())
    assert_shows_csv(rig, 0)
    assert rig.reader().latest().attempt == 0
    assert failures() == []


def test_a_resumed_job_and_a_second_fit_show_what_lightnings_own_logger_does(rig, failures):
    saver = stock.ModelCheckpoint(".", "{step}", save_top_k=-1)
    beside_csv(saver, enable_checkpointing=True).fit(Ordinary())
    model, trainer = Ordinary(batch_size=2), beside_csv(stock.LearningRateMonitor(), version=1)
    trainer.fit(model, ckpt_path="step=4.ckpt")
    trainer.fit_loop.max_epochs = 3
    trainer.fit(model)
    assert_shows_csv(rig, 0, 1)
    assert failures() == []


def test_a_new_trainer_in_the_same_process_starts_the_run_afresh(rig, failures):
    trainer_with(runfold.LightningCallback("run")).fit(Model(), batches(1, 2))
    trainer_with(runfold.LightningCallback("run")).fit(Model(), batches(1, 2, 3))
    assert {r.iteration: r["train/samples"] for r in rig.drain().history()} == {3: 6}
    assert rig.reader(attempt=0).get(2)["train/samples"] == 3
    assert failures() == []


def test_the_throughput_monitors_plain_numbers_arrive(rig, failures):
    beside_csv(stock.ThroughputMonitor(len, window_size=2), max_epochs=1).fit(Ordinary())
    result = rig.drain().get(4)
    names = "train/batches", "train/samples", "logged/train/samples"
    assert [result[name] for name in names] == [4, 7, 7]
    assert failures() == []


def test_later_evaluations_at_a_step_get_keys_of_their_own(rig, failures):
    callback = runfold.LightningCallback("run")
    trainer = trainer_with(callback)
    trainer.fit(Model(), batches(1, 2), batches(2))
    for size in (5, 100):
        trainer.validate(Model(), batches(size), verbose=False)
        trainer.test(Model(), batches(size + 1), verbose=False)
    callback.metrics.log_value("by hand", 9)
    callback.metrics.close()
    result = rig.drain().get(2)
    names = "val/mean", "val/mean#2", "val/mean#3", "test/mean", "test/mean#2", "by hand"
    assert [result[name] for name in names] == [2, 5, 100, 6, 101, 9]
    assert failures() == []


def test_values_of_ones_own_go_to_the_step_at_which_training_or_a_test_ends(rig, failures):
    callback = runfold.LightningCallback("run")
    own = stock.LambdaCallback(
        on_fit_end=lambda *_: callback.metrics.log_value("fitted", 1),
        on_test_batch_end=lambda *_: callback.metrics.log_value("tested", 2),
    )
    trainer = trainer_with(callback, own)
    trainer.fit(Model(), batches(1, 2))
    trainer.test(Model(), batches(1), verbose=False)
    (result,) = rig.drain().history()
    assert (result.iteration, result["fitted"], result["tested"]) == (2, 1, 2)
    assert failures() == []


def test_an_evaluation_in_another_script_leaves_the_curve_alone(rig, failures):
    with rig.producer(0, 1) as earlier:
        earlier.log_value("val/mean", 2, weight=1)
        earlier.flush(0)
    rig.drain()
    trainer_with(runfold.LightningCallback("run")).validate(Model(), batches(5), verbose=False)
    result = rig.drain().get(0)
    assert (result["val/mean"], result["val/mean#2"]) == (2, 5)
    assert failures() == []


def test_a_name_that_both_training_and_validation_log_is_not_averaged(rig):
    class Same(Model):
        def validation_step(self, batch):
            self.log("first", batch.mean())

    trainer_with(runfold.LightningCallback("run")).fit(Same(), batches(1), batches(9))
    result = rig.drain().get(1)
    assert (result["first"], result["first#2"]) == (1, 9)


@pytest.mark.parametrize(("model", "data"), [(False, True), (True, False), (True, True)])
def test_the_config_has_the_hyperparameters_that_a_logger_gets(rig, model, data):
    class Net(Model):
        def __init__(self, depth=3):
            super().__init__()
            self.save_hyperparameters("depth", logger=model)

    class Data(lightning.LightningDataModule):
        def __init__(self, shards=4):
            super().__init__()
            self.save_hyperparameters(logger=data)

        def train_dataloader(self):
            return batches(1)

    trainer = beside_csv(max_epochs=1)
    trainer.fit(Net(), Data())
    config = rig.drain().config()
    assert config == yaml.safe_load(Path("csv/version_0/hparams.yaml").read_text())
    assert ("depth" in config, "shards" in config) == (model, data)


def test_a_hyperparameter_that_is_a_config_object_keeps_its_structure(rig):
    trainer_with(runfold.LightningCallback("run")).fit(Model([Namespace(warmup=5)]), batches(1))
    assert rig.drain().config() == {"rate": [{"warmup": 5}]}


def test_a_stated_batch_size_is_the_weight(rig, failures):
    class Detector(Model):
        def training_step(self, images):
            loss = (1 if len(images) == 4 else 6) + 0 * self.unused
            self.log("own", loss, on_step=True, on_epoch=True, batch_size=len(images))
            self.log("boxes", loss, batch_size=10 * len(images) ** 2)
            return loss

    lists = [[torch.zeros(3, 5, 5)] * count for count in (4, 1)]
    loader = torch.utils.data.DataLoader(lists, batch_size=None)
    trainer_with(runfold.LightningCallback("run")).fit(Detector(), loader)
    result = rig.drain().get(2)
    names = "train/loss", "train/samples", "own_step", "own_epoch", "own_epoch:weight", "boxes"
    assert [result[name] for name in names] == approx([2, 5, 2, 2, 5, 220 / 170])
    assert failures() == []


def test_an_epochs_sum_or_maximum_is_that_of_all_workers(rig):
    class Counting(Model):
        def validation_step(self, batch):
            self.log("seen", float(len(batch)), reduce_fx="sum")
            self.log("most", float(len(batch)), reduce_fx=torch.max)

    for rank, sizes in enumerate([(1, 2), (10,)]):
        callback = runfold.LightningCallback("run", worker=rank, world_size=2)
        trainer_with(callback).fit(Counting(), batches(1), batches(*sizes))
    result = rig.drain().get(1)
    assert (result["seen"], result["most"]) == (13, 10)


def test_a_trainer_can_be_copied_in_mid_training_and_is_left_as_it_was(rig, failures):
    copies = []
    copier = stock.LambdaCallback(
        on_train_epoch_end=lambda trainer, _: copies.append(copy.deepcopy(trainer.logger))
    )
    trainer = beside_csv(copier, max_epochs=1)
    trainer.fit(Ordinary())
    assert copies[0].log_metrics.__self__ is copies[0]
    assert "log_metrics" not in vars(trainer.logger)
    assert_shows_csv(rig, 0)


def test_a_compiled_modules_values_arrive(rig, failures):
    model = torch.compile(Model(), backend="eager")
    trainer_with(runfold.LightningCallback("run")).validate(model, batches(1, 3), verbose=False)
    assert rig.drain().get(0)["val/mean"] == 2.5
    assert failures() == []
