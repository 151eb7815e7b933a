"""A new Weights & Biases run. W&B's own settings say where it goes, and whether it is offline."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from runfold.config.extras import import_extra
from runfold.reader.export.points import Binned, Matrix
from runfold.reader.export.sink import Curves, ExportError, Names, as_text
from runfold.reader.fields import as_number

# W&B drops whatever comes with a step lower than the last, so the iteration is an axis of its own.
_AXIS = "iteration"


class WandB(Curves):
    """A row of W&B's history for each result, charted against the iteration."""

    def __init__(self, out: str, run: str) -> None:
        super().__init__()
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        wandb = import_extra("wandb", extra="wandb")
        self._histogram = wandb.Histogram
        self.faults = (wandb.Error,)
        self._names = Names(_clean, self.renamed, reserved=[_AXIS])
        folder = Path(out).expanduser().absolute()
        folder.mkdir(parents=True, exist_ok=True)
        try:
            # This process and its machine say nothing about the training.
            settings = wandb.Settings(
                console="off",
                quiet=True,
                save_code=False,
                disable_git=True,
                x_disable_meta=True,
                x_disable_stats=True,
                x_disable_machine_info=True,
                x_save_requirements=False,
            )
            project = os.environ.get("WANDB_PROJECT") or "runfold"
            self._run = wandb.init(dir=folder, project=project, name=run, settings=settings)
        except (wandb.Error, ValueError) as error:
            raise ExportError(f"W&B can't start a run: {error}") from None
        self._run.define_metric("*", step_metric=_AXIS)

    def describe(self, config: Mapping[str, Any], time: float) -> None:
        names = Names(_clean, self.renamed)
        self._run.config.update({names[key]: value for key, value in config.items()})

    def add(self, iteration: int, time: float, points: Mapping[str, Any]) -> None:
        values = {self._names[key]: self._value(value) for key, value in points.items()}
        self._run.log({**values, _AXIS: iteration, "_timestamp": time})

    def _value(self, value: Any) -> Any:
        if isinstance(value, Binned):
            counts, edges = value.histogram
            firsts = np.arange(0, len(counts), -(-len(counts) // self._histogram.MAX_LENGTH))
            joined = np.add.reduceat(counts, firsts), edges[[*firsts, -1]]
            return self._histogram(np_histogram=joined)
        if isinstance(value, Matrix):
            return as_text(value.counts)
        # A mapping goes as text too: W&B would take one with a `_type` for media.
        return as_text(value) if (number := as_number(value)) is None else number

    def close(self) -> None:
        self._run.finish()


def _clean(key: str) -> str:
    """Names that start with `_` are W&B's own."""
    return key.lstrip("_") or "key"
