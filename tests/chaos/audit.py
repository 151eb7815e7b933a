"""Results against the workers' own ledgers. Pure, and it shares no arithmetic with runfold."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from chaos.roles import RANKS


class CountedTwiceError(AssertionError):
    """Unlike a snapshot that is missing, this can't be mended by waiting."""


@dataclass
class Ledger:
    """What one worker process flushed, and what was done to it."""

    file: Path
    rank: int
    killed: bool = False
    killed_while_full: bool = False
    forfeits_through: float = -1  # Redis lost what it had acknowledged, and the worker is dead.
    flushes: dict[int, list[int]] = field(default_factory=dict)
    drained: int = -1
    closed: list[int] | None = None

    def refresh(self):
        lines = self.file.read_text().split("\n")[:-1] if self.file.exists() else []
        for line in map(json.loads, lines):
            if "values" in line:
                self.flushes[line["iteration"]] = line["values"]
            self.drained = line.get("drained", self.drained)
            self.closed = line.get("closed")
        return self

    def is_promised(self, iteration):
        """All that a live worker flushed is. A killed one's is once it was sent or spooled."""
        return not self.killed or self.forfeits_through < iteration <= self.drained


@dataclass
class Tally:
    exact: int = 0  # Snapshots that are in their result exactly once.
    refused: int = 0
    lost: int = 0  # Not promised, and in runfold's count of lost snapshots.
    with_worker: int = 0  # Not promised, and nothing later came from that process to show a gap.


def audit(ledgers, results, refusals, state, through, added_twice):
    """Raises AssertionError unless the iterations up to `through` are as promised."""
    tally, counted = Tally(), {n: _ranks_in(result) for n, result in results.items()}
    if state.duplicates > added_twice:
        raise CountedTwiceError(f"{state.duplicates - added_twice} snapshots were appended twice")
    parts = {iteration: {} for iteration in results}
    gapped = 0
    for ledger in ledgers:
        absent, lost_before = 0, tally.lost
        for iteration, values in ledger.flushes.items():
            if iteration > through and not ledger.killed:
                break
            if ledger.rank in counted.get(iteration, ()):
                parts[iteration][ledger.rank] = values
                tally.exact += 1
            elif (ledger.rank, iteration) in refusals:
                assert refusals[ledger.rank, iteration].startswith("sealed"), refusals
                tally.refused += 1
            else:
                problem = f"rank {ledger.rank}'s snapshot of iteration {iteration} is lost"
                assert not ledger.is_promised(iteration), problem
                absent += 1
                continue
            tally.lost, absent = tally.lost + absent, 0
        tally.with_worker += absent
        gapped += tally.lost > lost_before

    may_be_late = {ledger.rank for ledger in ledgers if ledger.killed_while_full}
    assert {rank for rank, _ in refusals} <= may_be_late, f"needless refusals: {refusals}"
    assert state.refused == len(refusals), f"{state.refused} refusals counted: {refusals}"
    # A gap can take in the process's join, which has a sequence number too.
    assert 0 <= state.lost - tally.lost <= gapped, f"{tally.lost} lost; {state.lost} counted"
    total = 0
    for iteration in sorted(n for n in results if n <= through):
        assert parts[iteration].keys() == counted[iteration], f"{iteration} has unflushed values"
        total += sum(map(sum, parts[iteration].values()))
        _compare(results[iteration], parts[iteration], total)
    return tally


def _ranks_in(result):
    times = {rank: int(result["who"]) // 10**rank % 10 for rank in range(RANKS)}
    if max(times.values()) > 1:
        raise CountedTwiceError(f"iteration {result.iteration} counts its ranks {times} times")
    return {rank for rank in times if times[rank]}


def _compare(result, parts, total):
    values = [value for part in parts.values() for value in part]
    exact = {
        "sum": sum(values),
        "lifetime_sum": total,
        "lifetime_sum:delta": sum(values),
        "mean:count": len(values),
        "percentiles:count": len(values),
    }
    levels = 0, 50, 75, 90, 95, 99, 100
    rounded = {
        "mean": sum(sum(part) / len(part) for part in parts.values()) / len(parts),
        "mean:pooled": sum(values) / len(values),
        **{
            f"percentiles:p{p}": q
            for p, q in zip(levels, np.percentile(values, levels), strict=True)
        },
    }
    for name, right in (exact | rounded).items():
        is_right = math.isclose(result[name], right, rel_tol=0 if name in exact else 1e-12)
        assert is_right, f"iteration {result.iteration}: {name} is {result[name]}, not {right}"
    missing = [str(rank) for rank in range(RANKS) if rank not in parts]
    about = result.status, list(result.missing)
    assert about == ("partial" if missing else "complete", missing), (result.iteration, about)
