"""pyarrow, imported when it is first used.

It takes longer to load than NumPy, and much reading needs no file.
"""

from importlib import import_module
from typing import Any


class _OnDemand:
    """Stands for a module. Unlike importlib's LazyLoader before Python 3.12, it is thread-safe."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(import_module(self._module), name)


pa = _OnDemand("pyarrow")
pc = _OnDemand("pyarrow.compute")
pq = _OnDemand("pyarrow.parquet")
fs = _OnDemand("pyarrow.fs")
