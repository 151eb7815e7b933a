"""The names of the Redis keys. docs/redis.md says which are public."""

from dataclasses import dataclass
from typing import Literal, get_args

# The hashes in which workers post what they tell of themselves, by their names in `RunKeys`.
Board = Literal["reports", "hosts", "endings"]
BOARDS: tuple[Board, ...] = get_args(Board)

GROUP = "aggregators"
LAYOUT_VERSION = 2


def runs_key(prefix: str) -> str:
    """Sorted set: run name → when a worker last asked for an aggregator."""
    return f"{prefix}:runs"


def aggregators_key(prefix: str) -> str:
    """Hash: aggregator id → Presence."""
    return f"{prefix}:aggregators"


def alias_key(prefix: str) -> str:
    """Hash: digest of a W&B id or a log folder → its run. Named so that a worker may write it."""
    return f"{prefix}:{{}}:{{aliases}}:beats"


@dataclass(frozen=True)
class ResultKeys:
    """Where results stand: those of the run as it stands, or an archive of layout 1."""

    base: str

    @property
    def iterations(self) -> str:
        return f"{self.base}:iterations"

    @property
    def latest(self) -> str:
        return f"{self.base}:latest"

    def result(self, iteration: int) -> str:
        return f"{self.base}:iter:{iteration}"


class RunKeys:
    """Every key of one run. They share a hash tag, so one script can touch them all."""

    def __init__(self, prefix: str, run: str) -> None:
        self.prefix = prefix
        self.run = run
        self.base = base = f"{prefix}:{{{run}}}"
        self.current = ResultKeys(base)
        self.snapshots = f"{base}:snapshots"
        self.notices = f"{base}:results"
        self.dead = f"{base}:dead"
        # Written by workers.
        # Hash: process → the last sequence number appended; `:full` → when memory last ran out.
        self.marks = f"{base}:marks"
        self.beats = f"{base}:beats"  # Hash: process → its last heartbeat, or 0 if it died.
        # Hashes of bulletins: worker → WorkerReport, and the hosts' readings. The odd names match
        # `{*}:beats`, so a worker's ACL that was written for the first release allows them.
        self.reports = f"{base}:{{reports}}:beats"
        self.hosts = f"{base}:{{hosts}}:beats"
        self.endings = f"{base}:{{endings}}:beats"  # See `endings.py`.
        self.edits = f"{base}:edits"  # Hash, written by `runfold edit`; see `run_record.py`.
        self.claim = (
            f"{base}:{{claim}}:beats"  # Hash: the launch to which a stand-in's name belongs.
        )
        # Written by the aggregator that holds the lease. The records are in `records.py`.
        self.lease = f"{base}:lease"  # Hash: token, owner, until, pass:PROCESS.
        self.meta = f"{base}:meta"  # Hash: layout, commit, cursor, due, state, tree, config:….
        self.processes = f"{base}:processes"  # Hash: process → Process.
        self.windows = f"{base}:windows"  # Hash: unsealed iteration → WindowRecord.
        self.waiting = f"{base}:waiting"  # Set: iterations with unpublished snapshots.
        self.unsealed = f"{base}:unsealed"  # Sorted set: iteration → when it was published.
        self.layers = f"{base}:layers"  # Sorted set: Stack → its iteration.
        self.shelf = f"{base}:shelf"  # Hash: `shelf_field` → a layer's body or remainder.
        self.totals = f"{base}:totals"  # Sorted set: Totals → its iteration.
        self.sources = f"{base}:sources"  # Hash: metric in `latest` → Source.
        # Sorted set: iterations that have lost their result since history saved it. See `tiers.py`.
        self.withdrawn = f"{base}:withdrawn"
        self.unsaved = f"{base}:unsaved"  # Sorted set: iteration → the stamp of its last change.
        self.spared = f"{base}:spared"  # Set: entries that stay only until history has answered.

    def own(self, iteration: int) -> str:
        """String: workers' own values that history has yet to save; see `own_values.py`."""
        return f"{self.base}:own:{iteration}"

    @staticmethod
    def shelf_field(iteration: int, layer: int) -> str:
        return f"{iteration} {layer}"

    def held(self, iteration: int) -> str:
        """String: an unsealed iteration's stream entries; see `held.py`."""
        return f"{self.base}:held:{iteration}"

    def archive(self, attempt: int) -> ResultKeys:
        """Where layout 1 put the results that a resume replaced."""
        return ResultKeys(f"{self.base}:attempt:{attempt}")
