"""Where an attempt's results, `latest`, snapshots and config stand. Pure.

Resuming moves the later iterations to an archive and leaves the earlier ones in place. So an
attempt's history is its own archive, on top of what it shares with the attempts after it.
No other module of reader/ or cli/ knows this.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from runfold.core.stored.keys import ResultKeys, RunKeys
from runfold.core.stored.records import Attempt


class Stretch(NamedTuple):
    """Consecutive iterations whose results stand under the same keys."""

    keys: ResultKeys
    first: int
    last: float  # Included.


class Timeline(NamedTuple):
    """The places that make up one attempt, or the run as it stands."""

    stretches: list[Stretch]  # In iteration order, from 0 and without end.
    latest: str  # The key of its `latest` hash.

    def result_key(self, iteration: int) -> str:
        return next(s for s in self.stretches if iteration <= s.last).keys.result(iteration)

    def has_snapshots_of(self, iteration: int) -> bool:
        """Whether the snapshots held for an iteration are this attempt's, and not a later one's."""
        return 0 <= iteration <= self.stretches[0].last


def as_it_stands(keys: RunKeys) -> Timeline:
    return Timeline([Stretch(keys.current, 0, math.inf)], keys.current.latest)


def as_it_was_left(keys: RunKeys, attempts: Sequence[Attempt], attempt: int) -> Timeline:
    archived, last = [], math.inf
    for number in range(attempt, len(attempts) - 1):
        kept = attempts[number + 1].resume_from
        assert kept is not None
        if kept < last:
            archived.append(Stretch(keys.archive(number), kept + 1, last))
            last = kept
    own = keys.archive(attempt) if archived else keys.current
    return Timeline([Stretch(keys.current, 0, last), *reversed(archived)], own.latest)


def config_fields(attempts: Sequence[Attempt], attempt: int | None) -> list[str]:
    """The fields of `meta` that may hold an attempt's config. The first that is there stands."""
    newest = len(attempts) - 1 if attempt is None else attempt
    return [f"config:{number}" for number in range(newest, -1, -1)]
