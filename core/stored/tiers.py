"""How a run is split between Redis and its history, and how a reader joins the two.

Read Redis first, and what it has of an iteration stands. Read the run's `HistoryMark` and its
`withdrawn` set after that, and history last. An iteration that Redis lacked is in history, as it
stands, if `mark.has_left(iteration)` and it is neither withdrawn nor removed by `keep_iterations`.
Otherwise the run does not have it, whatever history says.

That order leaves no gap and needs no retry: an iteration is saved before it leaves Redis, and it
leaves in the commit that raises the mark. It leaves whole, with its layers and its totals, and
late data or a resume brings it back whole, so the same rule finds those records.

A run with a state in Redis and no mark is all in Redis. A run with no state in Redis, because
Redis has lost it or never had it, is all in history, if the reader's settings name one.
"""

from dataclasses import dataclass

from runfold.core.stored.records import Packable

MARK_FIELD = "history"  # Of the run's `meta` hash.


@dataclass(slots=True)
class HistoryMark(Packable):
    """What Redis knows of a run's history."""

    url: str  # With no credentials. A reader's own setting `history` overrides it.
    origin: str = ""  # Tells this run's folder from that of another run with the same name.
    serial: int = 0  # Of the last save. A folder with a lower one may lack what has left Redis.
    left_through: int = -1  # No later iteration has ever left Redis.
    fault: str = ""  # Why the last save failed; empty if it did not.

    def has_left(self, iteration: int) -> bool:
        return iteration <= self.left_through
