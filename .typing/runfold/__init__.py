"""One right number per iteration from many training workers, through Redis.

The names below are the whole public interface; every submodule is private. Each name is imported on
first use, so a worker never pays for the libraries of a reader, nor for a framework it doesn't use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runfold.aggregator.local.context import local as local
    from runfold.core.epochs.stats import EpochStats as EpochStats
    from runfold.core.epochs.stats import InfoStats as InfoStats
    from runfold.core.epochs.stats import SequenceSummaryStats as SequenceSummaryStats
    from runfold.core.epochs.stats import TimingStats as TimingStats
    from runfold.core.metric import Metric as Metric
    from runfold.core.result import Result as Result
    from runfold.producer.epochs import EpochTracker as EpochTracker
    from runfold.producer.integrations.gymnasium import log_episodes as log_episodes
    from runfold.producer.integrations.lightning import LightningCallback as LightningCallback
    from runfold.producer.integrations.rllib import RLlibCallback as RLlibCallback
    from runfold.producer.integrations.sb3 import SB3Callback as SB3Callback
    from runfold.producer.integrations.tianshou import TianshouLogger as TianshouLogger
    from runfold.producer.integrations.transformers import (
        TransformersCallback as TransformersCallback,
    )
    from runfold.producer.producer import Producer as Producer
    from runfold.producer.standins import wandb as wandb
    from runfold.producer.standins.imports import stand_in as stand_in
    from runfold.producer.standins.writer import SummaryWriter as SummaryWriter
    from runfold.reader.reader import Reader as Reader

_HOMES = {
    "EpochStats": "runfold.core.epochs.stats",
    "EpochTracker": "runfold.producer.epochs",
    "InfoStats": "runfold.core.epochs.stats",
    "Metric": "runfold.core.metric",
    "Producer": "runfold.producer.producer",
    "Reader": "runfold.reader.reader",
    "Result": "runfold.core.result",
    "SequenceSummaryStats": "runfold.core.epochs.stats",
    "SummaryWriter": "runfold.producer.standins.writer",
    "TimingStats": "runfold.core.epochs.stats",
    "local": "runfold.aggregator.local.context",
    "stand_in": "runfold.producer.standins.imports",
}

# Each imports its framework, so `import *`, `dir` and `help` leave them out.
_INTEGRATIONS = {
    "LightningCallback": "runfold.producer.integrations.lightning",
    "RLlibCallback": "runfold.producer.integrations.rllib",
    "SB3Callback": "runfold.producer.integrations.sb3",
    "TianshouLogger": "runfold.producer.integrations.tianshou",
    "TransformersCallback": "runfold.producer.integrations.transformers",
    "log_episodes": "runfold.producer.integrations.gymnasium",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "wandb":  # Not in `import *`, where it would hide the original.
        return import_module("runfold.producer.standins.wandb")
    home = _HOMES.get(name) or _INTEGRATIONS.get(name)
    if home is None:
        raise AttributeError(f"module 'runfold' has no attribute {name!r}")
    return getattr(import_module(home), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
