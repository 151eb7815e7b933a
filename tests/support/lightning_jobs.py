"""A small Lightning job."""

import lightning
import torch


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
