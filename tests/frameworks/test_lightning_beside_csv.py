"""Real jobs, with Lightning's own logger beside the callback."""

import copy
from pathlib import Path

import lightning
import pytest
import torch
import torchmetrics
import yaml
from lightning.pytorch import callbacks as stock
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner

import runfold
from support.beside import assert_shows, csv_points
from support.lightning_jobs import Model, batches, trainer_with

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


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


def test_the_throughput_monitors_plain_numbers_arrive(rig, failures):
    beside_csv(stock.ThroughputMonitor(len, window_size=2), max_epochs=1).fit(Ordinary())
    result = rig.drain().get(4)
    names = "train/batches", "train/samples", "logged/train/samples"
    assert [result[name] for name in names] == [4, 7, 7]
    assert failures() == []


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


def test_a_script_that_resumes_in_mid_epoch_shows_what_lightnings_own_logger_does(rig, apart):
    saver = stock.ModelCheckpoint(".", "{step}", save_top_k=-1, every_n_train_steps=3)
    apart(lambda: beside_csv(saver, enable_checkpointing=True).fit(Ordinary()))
    apart(lambda: beside_csv(version=1).fit(Ordinary(lr=0.01), ckpt_path="step=3.ckpt"))
    assert_shows_csv(rig, 0, 1)


def test_a_script_that_is_run_again_with_other_keys_shows_only_its_own(rig, apart):
    class Wordy(Ordinary):
        def training_step(self, batch, batch_idx):
            self.log_dict({f"more/{number}": batch.sum() for number in range(40)})
            return super().training_step(batch, batch_idx)

    apart(lambda: beside_csv().fit(Ordinary()))
    apart(lambda: beside_csv(version=1, max_epochs=1).fit(Wordy()))
    assert_shows_csv(rig, 1)
    assert rig.reader(attempt=0).latest().iteration == 8


def test_with_two_optimisers_each_batch_is_two_steps(rig, failures):
    class Adversarial(Model):
        def training_step(self, batch, batch_idx):
            for number, optimizer in enumerate(self.optimizers()):
                self.manual_backward(loss := batch.mean() + number * self.unused)
                optimizer.step()
                self.log(f"loss {number}", loss)

        def configure_optimizers(self):
            return [torch.optim.SGD(self.parameters(), lr=0.1) for _ in range(2)]

    model = Adversarial()
    model.automatic_optimization = False
    beside_csv(stock.LearningRateMonitor()).fit(model, batches(1, 2, 3))
    rows = csv_points("csv/version_0/metrics.csv", "step").items()
    points = {(2 * step + 2, name): value for (step, name), value in rows if name != "step"}
    assert_shows(rig.drain(), points, but_for=("train/samples", "time/"))
    assert failures() == []
