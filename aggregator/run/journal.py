"""A mapping that knows which of its values have changed."""

from collections.abc import Hashable
from typing import TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Journal(dict[K, V]):
    """Whoever means to change a value gets it through `edit`, so no change goes unstored."""

    def __init__(self, stored: dict[K, V]) -> None:
        super().__init__(stored)
        self.edited: set[K] = set()

    def edit(self, key: K) -> V:
        self.edited.add(key)
        return self[key]

    def edit_all(self) -> None:
        self.edited.update(self)

    def put(self, key: K, value: V) -> V:
        self.edited.add(key)
        self[key] = value
        return value

    def take(self, key: K) -> V:
        self.edited.add(key)
        return self.pop(key)

    def take_edits(self) -> dict[K, V | None]:
        """The values that have changed since the last call; None for those that were taken."""
        edited, self.edited = self.edited, set()
        return {key: self.get(key) for key in edited}
