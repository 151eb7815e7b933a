import pickle
import subprocess
import sys

import lightning
import numpy as np
import pytest
import torch
from pytest import approx

import runfold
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


def trainer_with(callback, **arguments):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults = {"enable_checkpointing": False, "max_epochs": 1, "accelerator": "cpu"}
    return lightning.Trainer(callbacks=[callback], **quiet, **defaults | arguments)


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
    assert results[1]["val/loss"] == approx(np.mean(ledgers[0]["val"] + ledgers[1]["val"]))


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
