import pickle
from collections import defaultdict
from statistics import fmean

import lightning
import pytest
import torch
from lightning.pytorch import callbacks as stock
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from pytest import approx

import runfold
from support.beside import assert_shows, csv_points
from support.lightning_jobs import Model, batches, trainer_with

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def in_csv(name):
    points = csv_points(f"csv/{name}/version_0/metrics.csv", "step")
    return {at: value for at, value in points.items() if at[1] != "step"}


def beside_csv(name, *callbacks, **arguments):
    loggers = [runfold.LightningLogger("run"), CSVLogger("csv", name, 0)]
    arguments = {"logger": loggers, "log_every_n_steps": 1} | arguments
    return trainer_with(stock.LearningRateMonitor(), *callbacks, **arguments)


@pytest.mark.timeout(300)
def test_two_ranks_beside_the_csv_logger_and_beside_the_callback(rig, torchrun):
    ledgers = torchrun("lightning_logger_job.py")
    reader = rig.drain()

    def expected(name):
        """CSVLogger's points, but the mean over the ranks where they differ."""
        own = defaultdict(list)
        for step, metrics in (row for ledger in ledgers for row in ledger[name]):
            own[step, "own/loss"] += [metrics["own/loss"]] if "own/loss" in metrics else []
        means = {at: fmean(values) for at, values in own.items() if values}
        assert means.keys() <= in_csv(name).keys() and means != approx(
            {at: in_csv(name)[at] for at in means}
        )
        return in_csv(name) | means

    assert_shows(rig.reader(attempt=0), expected("first"))
    kept = {at: value for at, value in expected("first").items() if at[0] < 4}
    resumed = {at: value for at, value in expected("resumed").items() if at != (8, "epoch")}
    assert_shows(reader, kept | resumed)
    assert {result.status for result in reader.history(stop=8)} == {"complete"}
    assert reader.by_worker(7, "own/loss").keys() == {"0", "1"}
    assert reader.config() == {"rate": 0.01}

    both = runfold.Reader("both")
    assert [(r.iteration, r.workers) for r in both.history()] == [(n, 2) for n in range(2, 13, 2)]
    for result in both.history():
        assert (result["own/loss:count"], result["lr-SGD:count"], result.attempt) == (4, 1, 0)
    validated = {at[0] + 1: value for at, value in in_csv("both").items() if at[1] == "val/loss"}
    assert {r.iteration: r["val/loss"] for r in both.history() if "val/loss" in r} == approx(
        validated
    )


@pytest.mark.parametrize("saved", [{"every_n_train_steps": 3}, {"save_on_train_epoch_end": True}])
def test_a_resume_keeps_each_step_once(rig, failures, saved):
    saving = stock.ModelCheckpoint("saved", "{step}", save_top_k=-1, **saved)
    data = batches(1, 2, 3)
    beside_csv("first", saving, enable_checkpointing=True, max_epochs=3).fit(Model(), data, data)
    beside_csv("second", max_epochs=2).fit(Model(), data, data, ckpt_path="saved/step=3.ckpt")
    kept = {at: value for at, value in in_csv("first").items() if at[0] < 3}
    assert_shows(rig.drain(), kept | in_csv("second"))
    assert failures() == []


def test_a_second_training_replaces_the_first_and_evaluations_are_added(rig, failures):
    beside_csv("first", max_epochs=3).fit(Model(), batches(1, 2, 3))
    trainer, model = beside_csv("second", max_epochs=2), Model(0.25)
    Tuner(trainer).lr_find(
        model, batches(1, 2), num_training=3, attr_name="rate", update_attr=False
    )
    trainer.fit(model, batches(4, 5))
    trained = in_csv("second")
    trainer.test(model, batches(6), verbose=False)
    trainer.test(model, batches(7), verbose=False)
    trainer.logger.log_metrics({"final": 9.0})
    trainer.logger.finalize("success")
    reader = rig.drain()
    assert_shows(reader, trained | {(4, "test/mean"): 6, (4, "test/mean#2"): 7, (4, "final"): 9})
    assert reader.config() == {"rate": 0.25} and failures() == []


def test_values_before_the_first_step_and_a_failure_are_kept(rig, failures):
    class Failing(Model):
        def on_fit_start(self):
            self.logger.log_metrics({"parameters": 1})

        def on_train_epoch_end(self):
            self.logger.experiment.log_value("own", 2)
            raise RuntimeError("no more")

    logger = pickle.loads(pickle.dumps(runfold.LightningLogger("run")))
    with pytest.raises(RuntimeError, match="no more"):
        trainer_with(stock.Timer(), logger=logger, log_every_n_steps=1).fit(
            Failing(), batches(4, 5)
        )
    reader = rig.drain()
    assert [reader.get(0)["parameters"], reader.get(0)["first"], reader.get(1)["own"]] == [1, 4, 2]
    assert [finding.kind for finding in reader.findings()] == ["failed"] and failures() == []


def test_beside_the_callback_it_hands_over_its_hyperparameters(rig, failures):
    logger = runfold.LightningLogger("run")
    logger.log_hyperparams({"seed": 3})
    trainer_with(runfold.LightningCallback("run"), logger=logger).fit(Model(), batches(1, 2))
    logger.log_metrics({"final": 9.0})
    logger.finalize("success")
    reader = rig.drain()
    (result,) = reader.history()
    assert [result.iteration, result["mean:count"], result["final"]] == [2, 1, 9]
    assert reader.config() == {"seed": 3, "rate": 0.5} and failures() == []


def test_with_fabric(rig, failures):
    for name, steps in (("first", range(6)), ("second", range(3, 5))):
        loggers = [
            runfold.LightningLogger("run"),
            lightning.fabric.loggers.CSVLogger("csv", name, 0),
        ]
        fabric = lightning.Fabric(accelerator="cpu", loggers=loggers)
        for step in steps:
            fabric.log_dict({"loss": torch.tensor(step / len(steps)), "lr": 0.5}, step)
        for logger in loggers:
            logger.finalize("success")
    kept = {at: value for at, value in in_csv("first").items() if at[0] < 3}
    assert_shows(rig.drain(), kept | in_csv("second"))
    assert failures() == []
