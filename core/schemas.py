"""Limits on a dataclass's fields, for pydantic to check where the class is read from outside.

A worker only makes such objects, so declaring them must not import pydantic.
"""

from typing import Any


class Strict:
    """In `Annotated`: nothing is converted to the type. The limits have pydantic-core's names."""

    def __init__(self, **limits: Any) -> None:
        self._limits = limits

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        return {**handler(source), "strict": True, **self._limits}
