"""A small language model under DistributedDataParallel, with unequal token counts.

    runfold run -- torchrun --standalone --nproc-per-node 2 examples/ddp.py

`loss` is the mean over every token of every rank, and logging it needs no all_reduce.
`loss_unweighted` is the plain mean of the ranks' losses, which overrates the short batches.
"""

import argparse
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from runfold import Producer

VOCABULARY = 256
WIDTH = 256
LEARNING_RATE = 1e-3


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Embedding(VOCABULARY, WIDTH),
        nn.Linear(WIDTH, 2 * WIDTH),
        nn.GELU(),
        nn.Linear(2 * WIDTH, VOCABULARY),
    )


def make_batch(rank, iteration):
    """Tokens, and the token that follows each. Odd ranks get longer and noisier batches."""
    rng = torch.Generator().manual_seed(1000 * iteration + rank)
    shortest, noise = (2000, 0.4) if rank % 2 else (500, 0.1)
    size = (shortest + int(torch.randint(500, (), generator=rng)),)
    tokens, typos = torch.randint(VOCABULARY, (2, *size), generator=rng)
    is_typo = torch.rand(size, generator=rng) < noise
    return tokens, torch.where(is_typo, typos, (tokens + 1) % VOCABULARY)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--iterations", type=int, default=100)
    parser.add_argument("--no-metrics", dest="metrics", action="store_false")
    args = parser.parse_args()

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    model = DistributedDataParallel(make_model())
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE)

    # The rank and the world size come from torch.distributed.
    with Producer(config={"learning_rate": LEARNING_RATE}, enabled=args.metrics) as metrics:
        dist.barrier()
        started = time.perf_counter()
        for iteration in range(args.iterations):
            tokens, targets = make_batch(rank, iteration)
            # Only the forward pass shows the slow rank: in the backward pass all wait for it.
            with metrics.log_time("time/forward"):
                loss = nn.functional.cross_entropy(model(tokens), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

            metrics.log_value("loss", loss, weight=len(tokens))
            metrics.log_value("loss_unweighted", loss)
            metrics.log_value("tokens", len(tokens), reduce="lifetime_sum", with_throughput=True)
            metrics.flush(iteration)
        elapsed_s = time.perf_counter() - started

    dist.destroy_process_group()
    if rank == 0:
        print(f"trained in {elapsed_s:.3f} s")


if __name__ == "__main__":
    main()
