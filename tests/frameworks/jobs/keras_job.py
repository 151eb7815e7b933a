"""Two ranks under torchrun, with CSVLogger beside the callback. Each writes down its losses."""

import gc
import json

import keras
import numpy as np
import torch

import runfold

torch.distributed.init_process_group("gloo")
RANK = torch.distributed.get_rank()
ledger = {"losses": [], "tests": []}


class Model(keras.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        if training and not y_pred.is_meta and self.train_function:
            ledger["losses"].append((y_pred - y).detach().square().ravel().tolist())
        return super().compute_loss(x, y, y_pred, sample_weight, training)


class Crash(keras.callbacks.Callback):
    epoch = 0

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_end(self, batch, logs=None):
        if (self.epoch, batch) == (1, 3):
            raise RuntimeError("crash")


def fit(run, *others):
    """Rank 1's batches are larger, and each rank's last is short: five to an epoch."""
    model = Model([keras.Input((3,)), keras.layers.Dense(1, activation="sigmoid")])
    model.compile(keras.optimizers.SGD(0.1), "mse", metrics=["mae", keras.metrics.AUC(name="auc")])
    x = np.random.default_rng(RANK).normal(size=(9 + 9 * RANK, 3)).astype("float32")
    y = (x[:, :1] > RANK).astype("float32")
    callback = runfold.KerasCallback(run, every_n_steps=2)
    beside = keras.callbacks.CSVLogger(f"{run}-{RANK}.csv", append=True)
    schedule = keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 / (1 + epoch))
    model.fit(
        x,
        y,
        batch_size=2 + 2 * RANK,
        epochs=3,
        validation_data=(-x, y),
        callbacks=[schedule, callback, beside, *others],
        verbose=0,
    )
    return lambda: model.evaluate(2 * x, y, callbacks=[callback], verbose=0, return_dict=True)


evaluate = fit("run")
ledger["tests"] = [evaluate(), evaluate()]
with open(f"ledger-{RANK}.json", "w") as file:
    json.dump(ledger, file)

try:
    fit("resumed", keras.callbacks.BackupAndRestore(f"backup-{RANK}"), Crash())
except RuntimeError as error:
    crash = error  # Its traceback holds the model, whose metrics have the last step.
    torch.distributed.barrier()
gc.collect()
fit("resumed", keras.callbacks.BackupAndRestore(f"backup-{RANK}"))
torch.distributed.barrier()
