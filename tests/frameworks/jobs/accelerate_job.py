"""Two ranks under torchrun, with Accelerate's TensorBoard tracker beside ours."""

import json

import torch
from accelerate import Accelerator

import runfold


def train(run, steps, *, on_every_rank=False, resumes=False):
    """It saves after step 4, and evaluates after every fourth. Returns this rank's losses."""
    tracker = runfold.AccelerateTracker(run)
    accelerator = Accelerator(cpu=True, log_with=["tensorboard", tracker], project_dir="logs")
    accelerator.init_trackers(f"{run}-{resumes}", config={"lr": 0.05, "resumes": resumes})
    model = torch.nn.Linear(3, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.05))
    if resumes:
        accelerator.load_state(f"checkpoint-{run}")
    losses = []
    for step in steps:
        loss = (model(torch.randn(4, 3)) - 5 * accelerator.process_index).square().mean()
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if on_every_rank:
            tracker.log({"own/loss": loss}, step=step)
        accelerator.log({"loss": loss.item(), "lr": 0.05}, step=step)
        if step % 4 == 0:
            score = accelerator.gather_for_metrics(loss.detach()).mean()
            accelerator.log({"eval/score": score.item(), "eval/note": "fine"}, step=step // 4)
        if step == 4:
            accelerator.save_state(f"checkpoint-{run}")
    for each in [*accelerator.trackers, tracker]:  # `end_training` would also end the launch.
        each.finish()
    accelerator.wait_for_everyone()
    return accelerator, losses


train("main", range(1, 9))
train("resumed", range(1, 9))
train("resumed", range(5, 7), resumes=True)
accelerator, ledger = train("all", range(1, 9), on_every_rank=True)
with open(f"ledger-{accelerator.process_index}.json", "w") as file:
    json.dump(ledger, file)
accelerator.end_training()
