"""A torchrun job that is killed, and then resumed from its checkpoint.

    runfold run --run resumed -- torchrun --standalone --nproc-per-node 2 examples/resume.py --kill
    runfold run --run resumed -- torchrun --standalone --nproc-per-node 2 examples/resume.py

The first start saves after iteration 19 and is killed after iteration 25. The second goes on from
20, and leaves the results of a job that was never killed: no sample is counted twice, and the
moving average has no seam. The first start's iterations 20 to 25 are archived as attempt 0.
Delete checkpoint.pt to begin again.
"""

import argparse
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from runfold import Producer

CHECKPOINT = Path("checkpoint.pt")
ITERATIONS = 40
SAVE_EVERY = 10
KILL_AFTER = 25
BATCH_SIZE = 32


def make_batch(rank, iteration):
    rng = torch.Generator().manual_seed(1000 * iteration + rank)
    inputs = torch.randn(BATCH_SIZE, 8, generator=rng)
    return inputs, inputs.sum(dim=1, keepdim=True)


def save(iteration, model, metrics):
    # The next start keeps the results up to here, so they must not die with this process.
    metrics.drain(timeout=10)
    states = [None] * dist.get_world_size()  # Each rank has a moving average of its own.
    dist.all_gather_object(states, metrics.state_dict())
    if dist.get_rank() == 0:
        unfinished = CHECKPOINT.with_suffix(".tmp")
        checkpoint = {"iteration": iteration, "model": model.state_dict(), "metrics": states}
        torch.save(checkpoint, unfinished)
        unfinished.replace(CHECKPOINT)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kill", action="store_true", help=f"die after iteration {KILL_AFTER}")
    args = parser.parse_args()

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

    checkpoint = torch.load(CHECKPOINT) if CHECKPOINT.exists() else None
    last = checkpoint["iteration"] if checkpoint else -1
    with Producer(resume_from=last) as metrics:
        if checkpoint:
            model.load_state_dict(checkpoint["model"])
            metrics.load_state_dict(checkpoint["metrics"][rank])

        for iteration in range(last + 1, ITERATIONS):
            inputs, targets = make_batch(rank, iteration)
            loss = torch.nn.functional.mse_loss(model(inputs), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

            metrics.log_value("loss", loss)
            metrics.log_value("loss_ema", loss, ema_coeff=0.1)
            metrics.log_value("samples", len(inputs), reduce="lifetime_sum")
            metrics.flush(iteration)

            if (iteration + 1) % SAVE_EVERY == 0:
                save(iteration, model, metrics)
            if args.kill and iteration == KILL_AFTER:
                metrics.drain(timeout=10)  # These steps are quick; let there be some to archive.
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)

    dist.destroy_process_group()


if __name__ == "__main__":
    main()
