"""Optional libraries."""

from importlib import import_module
from typing import Any


class MissingExtraError(ImportError):
    """Says what to install."""


def import_extra(module: str, *, extra: str | None = None, package: str | None = None) -> Any:
    """Imports `module`, which comes with runfold's `extra`, or else with pip's `package`."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        install = f"'runfold[{extra}]'" if extra else package or module
        raise MissingExtraError(f"{error.name} is not installed: pip install {install}") from None
