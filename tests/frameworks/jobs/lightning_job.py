"""Two ranks under Lightning's own launcher. Each writes down its losses, for the test to check."""

import json
import math
import time

import lightning
import torch

import runfold


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 1)
        self.ledger = {"train": [], "fit": [], "validate": []}

    def errors(self, batch):
        return (self.layer(batch).squeeze(1) - 5 * self.global_rank) ** 2

    def training_step(self, batch, batch_idx):
        errors = self.errors(batch)
        self.log("largest", errors.max())
        if (self.global_rank, batch_idx) == (1, 5):
            errors = errors + math.nan  # Added, so that the gradients stay finite.
        self.ledger["train"].append(errors.tolist())
        return errors.mean()

    def validation_step(self, batch):
        errors = self.errors(batch)
        self.log("val/loss", errors.mean())
        if not self.trainer.sanity_checking:
            self.ledger[self.trainer.state.fn] += errors.tolist()

    def batches(self, count):
        for number in range(count):
            if self.global_rank == 1:
                time.sleep(0.25)
            yield torch.randn(2 + 5 * self.global_rank + number, 3)

    def train_dataloader(self):
        return Loader(self.batches, 8)

    def val_dataloader(self):
        return Loader(self.batches, 2)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Loader:
    def __init__(self, batches, count):
        self.batches, self.count = batches, count

    def __iter__(self):
        return self.batches(self.count)

    def __len__(self):
        return self.count


model = Model()
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_epochs=1,
    accumulate_grad_batches=2,
    log_every_n_steps=2,
    num_sanity_val_steps=1,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    callbacks=[runfold.LightningCallback("run")],
)
trainer.fit(model)
trainer.validate(model, verbose=False)
with open(f"ledger-{trainer.global_rank}.json", "w") as file:
    json.dump(model.ledger, file)
torch.distributed.barrier()
