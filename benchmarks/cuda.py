"""Logging a loss that the GPU is still working on, against reading it with `.item()`."""

from collections.abc import Callable
from typing import Any

import torch
from harness import race, ratio_heading, ratio_row, timed

from runfold import Producer

_STEPS = 200


def main(url: str) -> None:
    if not torch.cuda.is_available():
        print("\nThere is no CUDA device, so the CUDA benchmark was left out.")
        return
    matrix = torch.randn(1024, 1024, device="cuda")
    producer = Producer("cuda", url=url, worker=0, world_size=1)

    def train(log: Callable[[Any], object]) -> float:
        def steps() -> None:
            for _ in range(_STEPS):
                log((matrix @ matrix).mean())
            producer.flush()
            torch.cuda.synchronize()

        return timed(steps) / _STEPS

    seconds = race(
        {
            "tensor": lambda: train(lambda loss: producer.log_value("kept", loss)),
            "item": lambda: train(lambda loss: producer.log_value("read", loss.item())),
        },
        rounds=11,
    )
    ratio_heading(torch.cuda.get_device_name())
    ratio_row("A step that logs its loss", seconds["tensor"], "`.item()`", seconds["item"])
