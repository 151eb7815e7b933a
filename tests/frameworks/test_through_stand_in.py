"""Libraries' own W&B and TensorBoard loggers, reached by `stand_in()` with no edit to them."""

import json
from pathlib import Path

import pytest

from support.standins import curves, drained, fresh_stand_ins, launch  # noqa: F401

pytestmark = pytest.mark.timeout(300)

# As if none of the originals were installed.
WITHOUT_ORIGINALS = """
import importlib.machinery, importlib.metadata, runfold

finder, absent = importlib.machinery.PathFinder, ("wandb", "tensorboard", "tensorboardX")
find_spec, find_distributions = finder.find_spec, finder.find_distributions
finder.find_spec = lambda name, *rest: None if name in absent else find_spec(name, *rest)
finder.find_distributions = lambda context=importlib.metadata.DistributionFinder.Context(): (
    iter(()) if context.name in absent else find_distributions(context)
)
runfold.stand_in()
"""

LIGHTNING = """
import lightning, torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger, WandbLogger

class Model(lightning.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch):
        self.log("loss", loss := self.layer(batch).square().mean())
        return loss

    def test_step(self, batch):
        self.log("score", 7.0)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)

data = torch.utils.data.DataLoader(torch.rand(8, 2), 2)
loggers = [CSVLogger("csv"), TensorBoardLogger("tb"), WandbLogger("w", log_model=True)]
trainer = lightning.Trainer(
    logger=loggers, max_epochs=1, log_every_n_steps=1, accelerator="cpu", enable_progress_bar=False
)
trainer.fit(model := Model(0.1), data)
loggers[2].log_image("samples", [torch.zeros(2, 2)])
trainer.test(model, data, verbose=False)
"""

TRANSFORMERS = """
import json, torch, transformers

config = transformers.LlamaConfig(
    vocab_size=20, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
)
arguments = transformers.TrainingArguments(
    "out", use_cpu=True, ddp_backend="gloo", max_steps=4, logging_steps=2, save_strategy="no",
    per_device_train_batch_size=2, report_to=["wandb", "tensorboard"], run_name="w",
)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(20, (16, 4))]
trainer = transformers.Trainer(transformers.LlamaForCausalLM(config), arguments, train_dataset=rows)
trainer.train()
if trainer.is_world_process_zero():
    json.dump(trainer.state.log_history, open("logged.json", "w"))
"""

SB3 = """
from stable_baselines3 import PPO
from stable_baselines3.common.logger import HParam, configure

model = PPO("MlpPolicy", "CartPole-v1", n_steps=64, n_epochs=1, seed=0, device="cpu")
model.set_logger(configure("runs/ppo", ["json", "tensorboard"]))
model.logger.record("hparams", HParam({"gamma": model.gamma}, {"time/fps": 0}), exclude="json")
model.learn(192)
"""


def test_lightning_s_loggers_give_what_its_csv_logger_has(rig):
    launch(WITHOUT_ORIGINALS + LIGHTNING)
    import pandas

    table = pandas.read_csv("csv/lightning_logs/version_0/metrics.csv").set_index("step")
    loss = pytest.approx(table["loss"].dropna().to_dict())
    board, wandb = curves("tb/lightning_logs/version_0"), curves("w")
    assert (board["loss"], board["score"], len(wandb["loss"])) == (loss, {4: 7}, 4)
    assert {wandb["trainer/global_step"][n]: each for n, each in wandb["loss"].items()} == loss
    for run in ("tb/lightning_logs/version_0", "w"):
        assert (drained(run).config(), drained(run).latest().attempt) == ({"lr": 0.1}, 0)


def test_transformers_callbacks_on_two_ranks_give_its_log_history(rig, two_ranks):
    Path("job.py").write_text(WITHOUT_ORIGINALS + TRANSFORMERS)
    for rank in range(2):
        Path(f"ledger-{rank}.json").write_text("null")
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"
    two_ranks(
        Path("job.py").absolute(), *torchrun, "--nproc-per-node", "2", TENSORBOARD_LOGGING_DIR="tb"
    )
    history = json.loads(Path("logged.json").read_text())
    loss = {row["step"]: row["loss"] for row in history if "loss" in row}
    board, wandb = curves("tb"), curves("w")
    assert len(loss) == 2 and board["train/loss"] == loss
    assert {wandb["train/global_step"][n]: each for n, each in wandb["train/loss"].items()} == loss
    assert list(wandb["summary/train_loss"].values()) == [history[-1]["train_loss"]]
    assert drained("w").config()["hidden_size"] == 8


def test_stable_baselines3_s_writer_gives_what_its_json_logger_has(rig):
    launch("import runfold; runfold.stand_in()" + SB3)
    rows = map(json.loads, Path("runs/ppo/progress.json").read_text().splitlines())
    returns = {row["time/total_timesteps"]: row["rollout/ep_rew_mean"] for row in rows}
    assert len(returns) == 3 and curves("ppo")["rollout/ep_rew_mean"] == returns
    assert drained("ppo").config() == {"gamma": 0.99}
