"""How long to wait after a fault."""

import random

_FIRST_S = 0.05


class Backoff:
    """Doubles up to `longest_s`, with jitter so that a thousand workers don't return at once."""

    def __init__(self, longest_s: float = 2.0) -> None:
        self._longest_s = longest_s
        self._next_s = _FIRST_S
        self._random = random.Random()  # The global one is seeded by the training script.

    def next_s(self) -> float:
        ceiling_s, self._next_s = self._next_s, min(2 * self._next_s, self._longest_s)
        return self._random.uniform(ceiling_s / 2, ceiling_s)

    def reset(self) -> None:
        self._next_s = _FIRST_S
