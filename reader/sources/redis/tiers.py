"""What Redis says of how a run is split between itself and the run's history."""

import math
from typing import NamedTuple

import numpy as np

from runfold.config.redis.client import Server
from runfold.core.stored.keys import RunKeys
from runfold.core.stored.records import stored_state
from runfold.core.stored.tiers import MARK_FIELD, HistoryMark
from runfold.reader.sources.values import Flags, Iterations, Span


class Split(NamedTuple):
    """One look at it. It holds for whatever was read from Redis before."""

    has_state: bool  # Otherwise Redis has lost the run, or has never had it.
    mark: HistoryMark | None
    floor: int  # `keep_iterations` has removed the results up to this one.
    withdrawn: Iterations
    unsaved: Iterations | None  # None if it was not asked.

    @property
    def left(self) -> Span:
        """Where iterations may have left Redis."""
        if not self.has_state:
            return Span()
        return Span(self.floor + 1, self.mark.left_through + 1 if self.mark else 0)

    def has_left(self, iterations: Iterations) -> Flags:
        """For which, if Redis lacked them, history has the last word."""
        return self.left.holds_each(iterations) & ~np.isin(iterations, self.withdrawn)

    def records_have_left(self, iterations: Iterations) -> Flags:
        """The same for layers. An earlier attempt's outlast what `keep_iterations` removes."""
        return self._replace(floor=-1).has_left(iterations)

    def is_saved(self, iterations: Iterations) -> Flags:
        """Which of them history has as they stand, whether or not Redis has them too."""
        if not (self.mark and self.mark.serial) or self.unsaved is None:
            return np.zeros(len(iterations), bool)
        listed = Span(self.floor + 1, self.mark.unlisted_from)
        return listed.holds_each(iterations) & ~np.isin(iterations, self.unsaved)


def read_split(server: Server, keys: RunKeys, span: Span, with_unsaved: bool) -> Split:
    pipe = server.client.pipeline(transaction=False)
    # The sets first: by the time that an iteration is off them, the mark names a save that has it.
    pipe.zrangebyscore(keys.withdrawn, span.start, math.inf if span.stop is None else span.stop)
    if with_unsaved:
        pipe.zrangebyscore(keys.unsaved, -math.inf, math.inf)
    *listed, (layout, state, mark) = pipe.hmget(keys.meta, "layout", "state", MARK_FIELD).execute()
    withdrawn, *unsaved = (np.array(list(map(int, each)), np.int64) for each in listed)
    return Split(
        state is not None,
        HistoryMark.unpack(mark) if mark else None,
        stored_state(layout, state).floor,
        withdrawn,
        unsaved[0] if unsaved else None,
    )
