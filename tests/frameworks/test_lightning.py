import pickle
import subprocess
import sys
from argparse import Namespace

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch import callbacks as stock
from pytest import approx

import runfold
from support.lightning_jobs import Model, batches, trainer_with
from support.pickles import unpickled
from support.ports import free_port

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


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


def test_a_new_trainer_in_the_same_process_starts_the_run_afresh(rig, failures):
    trainer_with(runfold.LightningCallback("run")).fit(Model(), batches(1, 2))
    trainer_with(runfold.LightningCallback("run")).fit(Model(), batches(1, 2, 3))
    assert {r.iteration: r["train/samples"] for r in rig.drain().history()} == {3: 6}
    assert rig.reader(attempt=0).get(2)["train/samples"] == 3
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


def test_a_compiled_modules_values_arrive(rig, failures):
    model = torch.compile(Model(), backend="eager")
    trainer_with(runfold.LightningCallback("run")).validate(model, batches(1, 3), verbose=False)
    assert rig.drain().get(0)["val/mean"] == 2.5
    assert failures() == []


def test_a_script_that_is_run_again_replaces_steps_at_which_it_does_not_flush(rig, apart):
    def script(every, *sizes):
        trainer = trainer_with(runfold.LightningCallback("run", every_n_steps=every))
        trainer.fit(Model(), batches(*sizes))

    apart(lambda: script(3, *[1] * 7))
    apart(lambda: script(2, *[2] * 4))
    assert {r.iteration: r["train/samples"] for r in rig.drain().history()} == {2: 4, 4: 8}
    assert rig.reader(attempt=0).latest()["train/samples"] == 7


def test_a_training_leaves_what_was_logged_before_it_and_beside_it(rig, apart):
    def script():
        with runfold.Producer("run") as own:
            own.log_value("files", 5)
            own.flush(0)
            trainer = trainer_with(runfold.LightningCallback("run"))
            trainer.validate(Model(), batches(3), verbose=False)
            trainer.fit(Model(), batches(1, 2))
            own.log_value("score", 9)
            own.flush(2)

    apart(script)
    first, last = rig.drain().history()
    assert (first["files"], first["val/mean"], last["train/samples"], last["score"]) == (5, 3, 3, 9)


def test_an_evaluation_that_cannot_see_its_steps_keys_warns(own_rig, own_server, caplog):
    own_server.start()
    own_rig.client.execute_command("ACL", "SETUSER", "default", "-hkeys")
    trainer_with(runfold.LightningCallback("run")).validate(Model(), batches(5), verbose=False)
    assert "can't read which keys step 0 has" in caplog.text
    assert own_rig.drain().get(0)["val/mean"] == 5
