"""Where a run, read result by result, turns to another attempt. Pure."""


class Turns:
    """Which attempt each stretch of iterations was last seen from.

    A resume or a rerun raises the attempt. It falls where a run goes back to an older attempt's
    results, or where later snapshots have shown that a start did not fork after all.
    """

    def __init__(self) -> None:
        self._stretches = [(0, 0)]  # Each one's first iteration, and its attempt.

    def is_turn(self, iteration: int, attempt: int) -> bool:
        """Takes a result. True if what was seen from its iteration on may no longer stand."""
        seen = next(each for first, each in reversed(self._stretches) if first <= iteration)
        if seen <= attempt <= self._stretches[-1][1]:
            return False
        before = [(first, each) for first, each in self._stretches if first < iteration]
        self._stretches = [*before, (iteration, attempt)]
        return True
