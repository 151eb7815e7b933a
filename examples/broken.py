"""A DistributedDataParallel job in which rank 1 goes wrong, in the way that you choose.

    runfold run --run broken -- torchrun --standalone --nproc-per-node 3 examples/broken.py hung
    runfold why broken

It has no timers and no error handling: a Producer is all that `runfold why` needs.
"""

import argparse
import math
import os
import signal
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from runfold import Producer

FAULTS = ("failed", "hung", "silent", "slow", "nonfinite", "diverged")
BROKEN_RANK, BROKEN_FROM = 1, 100
WIDTH = 32


def read_shard(fault):
    time.sleep(0.01)
    if fault == "failed":
        raise OSError("shard-0017.tar is truncated")
    if fault == "hung":
        time.sleep(3600)  # As on a mount that has stopped answering.
    if fault == "silent":
        os.kill(os.getpid(), signal.SIGKILL)  # As by the kernel, when memory runs out.
    if fault == "slow":
        time.sleep(0.1)
    inputs = torch.randn(64, WIDTH)
    if fault == "nonfinite":
        inputs[0, 0] = math.nan
    return inputs, inputs.sum(1, keepdim=True)


def checksum(model):
    """A sum of the weights' bits, which is exact. On a GPU it would stay there."""
    return sum(weights.detach().view(torch.int32).sum() for weights in model.parameters())


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("fault", choices=[*FAULTS, "none"])
    parser.add_argument("--iterations", type=int, default=300)
    args = parser.parse_args()

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)
    model = DistributedDataParallel(nn.Linear(WIDTH, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    with Producer() as metrics:
        for iteration in range(args.iterations):
            fault = args.fault if rank == BROKEN_RANK and iteration >= BROKEN_FROM else "none"
            inputs, targets = read_shard(fault)
            loss = nn.functional.mse_loss(model(inputs), targets)
            optimizer.zero_grad()
            loss.backward()
            if fault == "diverged":  # DDP keeps gradients equal, and never looks at the weights.
                optimizer.param_groups[0]["lr"] = 0.02
            optimizer.step()

            metrics.log_value("loss", loss)
            metrics.log_value("weights", checksum(model), reduce="same")
            metrics.flush(iteration)

    dist.destroy_process_group()


if __name__ == "__main__":
    main()
