"""One right number per iteration from many training workers, through Redis.

The names below are the whole public interface; every submodule is private. Each name is imported on
first use, so a worker never pays for the libraries of a reader, nor for a framework it doesn't use.
"""

import sys
from importlib import import_module
from types import ModuleType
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
    from runfold.producer.integrations.accelerate import AccelerateTracker as AccelerateTracker
    from runfold.producer.integrations.gymnasium import log_episodes as log_episodes
    from runfold.producer.integrations.keras import KerasCallback as KerasCallback
    from runfold.producer.integrations.lightning import LightningCallback as LightningCallback
    from runfold.producer.integrations.lightning_logger import LightningLogger as LightningLogger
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
    from runfold.reader.runs import runs as runs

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
    "runs": "runfold.reader.runs",
    "stand_in": "runfold.producer.standins.imports",
}

# Each imports its framework, so `import *`, `dir` and `help` leave them out.
_INTEGRATIONS = {
    "AccelerateTracker": "runfold.producer.integrations.accelerate",
    "KerasCallback": "runfold.producer.integrations.keras",
    "LightningCallback": "runfold.producer.integrations.lightning",
    "LightningLogger": "runfold.producer.integrations.lightning_logger",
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


# Where the pickles of earlier releases look for a class, and where it is now. A class that is only
# baggage, since its owner's `__setstate__` makes it anew, loads as a plain namespace.
_BAGGAGE = "types.SimpleNamespace"
_STATS = ("EpochStats", "InfoStats", "SequenceSummaryStats", "TimingStats")
_MOVED = {
    "runfold.config.address": {"Address": _BAGGAGE},
    "runfold.config.server": {"Server": _BAGGAGE},
    "runfold.core.keys": {"ResultKeys": _BAGGAGE, "RunKeys": _BAGGAGE},
    "runfold.core.stats": {name: f"runfold.{name}" for name in _STATS},
    "runfold.producer.identity": {"Identity": _BAGGAGE},
    "runfold.producer.integrations.hookup": {
        "Hookup": "runfold.producer.integrations.managed.ManagedProducer"
    },
    "runfold.producer.pipeline": {"Plan": _BAGGAGE},
    "runfold.producer.timer": {"Timer": "runfold.producer.recording.timer.Timer"},
    "runfold.producer.tracks": {"Track": _BAGGAGE},
}


class _FormerModule(ModuleType):
    """Stands where a module was, and imports nothing until a pickle asks it for a class."""

    def __getattr__(self, name: str) -> Any:
        if name not in _MOVED[self.__name__]:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        home, _, current_name = _MOVED[self.__name__][name].rpartition(".")
        return getattr(import_module(home), current_name)


class _WandbFinder:
    """For `import runfold.wandb`. A file of that name would hide W&B from a Python run here."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> Any:
        if f"{name}.".startswith("runfold.wandb."):
            return import_module("runfold.producer.standins.imports").spec_of(name)
        return None


sys.meta_path.append(_WandbFinder)
sys.modules.update({name: _FormerModule(name) for name in _MOVED})
