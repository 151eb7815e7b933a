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

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from runfold.core.stored.records import Packable, Stack, Totals

MARK_FIELD = "history"  # Of the run's `meta` hash.

# The names of an iteration's records in history. The last two are followed by a layer's number.
LAYERS, TOTALS, SHELF, OWN = "layers", "totals", "shelf ", "own "


@dataclass(slots=True)
class HistoryMark(Packable):
    """What Redis knows of a run's history."""

    url: str  # With no credentials. A reader's own setting `history` overrides it.
    origin: str = ""  # Tells this run's folder from that of another run with the same name.
    serial: int = 0  # Of the last save. A folder with a lower one may lack what has left Redis.
    left_through: int = -1  # No later iteration has ever left Redis.
    fault: str = ""  # Why the last save failed; empty if it did not.
    # The rest is the aggregator's. Each save holds a copy of the mark as it was at that cut.
    is_behind: bool = True  # History lacks something that Redis has.
    unlisted_from: int | None = None  # From here on, `unsaved` has yet to list the iterations.
    line: str = ""  # Drawn at the first cut, before there is an origin.
    cuts: int = 0  # Counts the saves that were begun. Redis has this before any file does.
    saved_cut: int = 0  # The last that is known to have ended.
    is_apart: bool = False  # Snapshots have left the stream while history could not be asked.
    first_total: int | None = None  # No earlier iteration has lifetime totals.
    has_had_totals: bool = False  # In any attempt.
    behind_since: float = 0.0  # For `status`: history lacks no change from before this time.
    beating: int = 0  # Live processes. A change is saved, so that files show a job as stopped.
    liveness: int = 0  # A digest of the heartbeats and endings at the last cut.

    def has_left(self, iteration: int) -> bool:
        return 0 <= iteration <= self.left_through


class Lines(NamedTuple):
    """A result hash as two texts, which is far cheaper to hold and to take apart than a mapping."""

    names: str  # A line each. Neither a name nor a value has a line break.
    values: str

    @classmethod
    def of(cls, fields: Mapping[str, str]) -> "Lines":
        return cls("\n".join(fields), "\n".join(fields.values()))

    @classmethod
    def of_bytes(cls, fields: Mapping[bytes, bytes]) -> "Lines":
        return cls(b"\n".join(fields).decode(), b"\n".join(fields.values()).decode())


class SavedRecords(NamedTuple):
    """What is stored about one iteration beside its result, packed."""

    iteration: int
    by_name: Mapping[str, bytes]

    @property
    def stack(self) -> Stack:
        packed = self.by_name.get(LAYERS)
        return Stack.unpack(packed) if packed else Stack(self.iteration, [])

    @property
    def totals(self) -> Totals | None:
        packed = self.by_name.get(TOTALS)
        return Totals.unpack(packed) if packed else None

    def by_layer(self, kind: str) -> dict[int, bytes]:
        """Those of the kind `SHELF` or `OWN`."""
        named = self.by_name.items()
        return {int(name[len(kind) :]): data for name, data in named if name.startswith(kind)}
