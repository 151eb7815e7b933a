"""Where an attempt's results stand.

Resuming moves the later iterations to an archive and leaves the earlier ones in place. So an
attempt's history is its own archive, on top of what it shares with the attempts after it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from runfold.core.stored.keys import ResultKeys, RunKeys
from runfold.core.stored.records import Attempt


class Stretch(NamedTuple):
    keys: ResultKeys
    first: int
    last: float  # Included.


def stretches(keys: RunKeys, attempts: Sequence[Attempt], attempt: int) -> list[Stretch]:
    """In iteration order."""
    found, last = [], math.inf
    for number in range(attempt, len(attempts) - 1):
        kept = attempts[number + 1].resume_from
        assert kept is not None
        if kept < last:
            found.append(Stretch(keys.archive(number), kept + 1, last))
            last = kept
    return [Stretch(keys.current, 0, last), *reversed(found)]
