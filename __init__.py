"""One right number per iteration from many training workers, through Redis.

The names in `__all__` are the whole public interface; every submodule is private. Each name is
imported on first use, so a worker never pays for the libraries of a reader.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runfold.aggregator.local import local as local
    from runfold.core.metric import Metric as Metric
    from runfold.core.result import Result as Result
    from runfold.producer.producer import Producer as Producer
    from runfold.reader.reader import Reader as Reader

_HOMES = {
    "Metric": "runfold.core.metric",
    "Producer": "runfold.producer.producer",
    "Reader": "runfold.reader.reader",
    "Result": "runfold.core.result",
    "local": "runfold.aggregator.local",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'runfold' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
