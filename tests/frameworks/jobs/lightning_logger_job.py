"""Two ranks under torchrun. Each has a CSVLogger of its own, to show what loggers are given."""

import json
import os

import lightning
import torch
from lightning.pytorch import callbacks as stock
from lightning.pytorch.loggers import CSVLogger, Logger

import runfold

RANK = int(os.environ["RANK"])
ledger = {}


class EveryRank(Logger):
    name, version = "every", 0

    def __init__(self, name):
        self.rows = ledger.setdefault(name, [])

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, metrics))


class Model(lightning.LightningModule):
    def __init__(self, rate=0.01):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(3, 1)

    def error(self, batch):
        return (self.layer(batch) - 5 * RANK).square().mean()

    def training_step(self, batch, batch_idx):
        loss = self.error(batch)
        self.log("synced", loss, on_step=True, on_epoch=True, sync_dist=True)
        self.log("own/loss", loss)
        if RANK == 0 and batch_idx == 0:
            self.logger.log_metrics({"by hand": 1.5}, step=self.global_step)
            for logger in self.loggers[1:]:
                logger.log_metrics({"by hand": 1.5}, step=self.global_step)
        return loss

    def validation_step(self, batch):
        self.log("val/loss", self.error(batch), sync_dist=True)

    def test_step(self, batch):
        self.log("test/loss", self.error(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.hparams.rate)


def trainer_for(run, name, *callbacks, **arguments):
    return lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        log_every_n_steps=2,
        logger=[runfold.LightningLogger(run), CSVLogger("csv", name, 0), EveryRank(name)],
        callbacks=[stock.LearningRateMonitor("step"), *callbacks],
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"max_epochs": 3} | arguments,
    )


torch.manual_seed(0)
data = torch.utils.data.DataLoader(torch.randn(16, 3), 2)  # Four batches for each rank.
saving = stock.ModelCheckpoint(filename="{epoch}", save_top_k=-1)
trainer = trainer_for("run", "first", saving)
trainer.fit(Model(), data, data)

trainer = trainer_for("run", "resumed", max_epochs=2)
trainer.fit(model := Model(), data, data, ckpt_path="runfold/run/checkpoints/epoch=0.ckpt")
trainer.test(model, data, verbose=False)

callback = runfold.LightningCallback("both")
trainer_for("both", "both", callback, enable_checkpointing=False).fit(Model(), data, data)

with open(f"ledger-{RANK}.json", "w") as file:
    json.dump(ledger, file)
torch.distributed.barrier()
