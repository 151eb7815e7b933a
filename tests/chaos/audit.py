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
    """What one worker process logged, and what was done to it."""

    file: Path
    rank: int
    closes: bool  # On SIGTERM, before it exits.
    has_ended: bool = False
    killed: bool = False
    may_be_refused: bool = False  # A full server seals early, and a run from history is sealed.
    saved_through: float = -1  # History had this much before Redis was wiped.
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
        """All that a worker logged is. A killed one's is once it was sent or spooled."""
        is_forfeit = self.saved_through < iteration <= self.forfeits_through
        return not is_forfeit and iteration <= (self.drained if self.killed else math.inf)


@dataclass(eq=False)
class Start:
    """One start of all workers. Each is an attempt, and has the iterations past `kept`."""

    parent: "Start | None" = None
    kept: int = -1
    ledgers: list[Ledger] = field(default_factory=list)

    def author(self, iteration):
        """The start whose values this one's attempt shows there."""
        is_own = iteration > self.kept or self.parent is None
        return self if is_own else self.parent.author(iteration)

    def last(self, rank=None):
        """The highest iteration that it has logged."""
        own = (each.refresh() for each in self.ledgers if rank in (None, each.rank))
        return max((n for each in own for n in each.flushes), default=self.kept)

    def is_promised(self, iteration):
        ledgers = self.author(iteration).ledgers
        return any(iteration in each.flushes and each.is_promised(iteration) for each in ledgers)


@dataclass
class Tally:
    exact: int = 0  # Snapshots that are in their result exactly once.
    refused: int = 0
    lost: int = 0  # Not promised, and in runfold's count of lost snapshots.
    with_worker: int = 0  # Not promised, and nothing later came from that process to show a gap.


def audit(starts, attempts, refusals, state, through, added_twice, has_history):
    """Raises AssertionError unless each attempt is as promised, the last one up to `through`."""
    if state.duplicates > added_twice:
        raise CountedTwiceError(f"{state.duplicates - added_twice} snapshots were appended twice")
    assert len(attempts) == len(starts), f"{len(starts)} starts made {len(attempts)} attempts"
    tally, gapped = Tally(), 0
    parts = {}  # By start and iteration: the values of each rank that counts there.
    for number, (start, results) in enumerate(zip(starts, attempts, strict=True)):
        last = through if start is starts[-1] else math.inf
        counted = {n: ranks_in(result) for n, result in results.items()}
        for ledger in start.ledgers:
            lost_before = tally.lost
            for iteration in _account_for(ledger, counted, refusals, last, tally):
                parts.setdefault((start, iteration), {})[ledger.rank] = ledger.flushes[iteration]
            gapped += tally.lost > lost_before
        for iteration, result in results.items():
            right = starts.index(start.author(iteration))
            assert result.attempt == right, f"attempt {number} shows {result.attempt}'s {iteration}"
        shown = {n: own for (by, n), own in parts.items() if by is start.author(n) and n <= last}
        assert shown.keys() == {n for n in results if n <= last}, f"attempt {number}'s iterations"
        total = 0
        for iteration, own in sorted(shown.items()):
            assert own.keys() == counted[iteration], f"{iteration} has unflushed values"
            total += sum(map(sum, own.values()))
            _compare(results[iteration], own, total)

    may_be_late = {each.rank for s in starts for each in s.ledgers if each.may_be_refused}
    assert {rank for rank, _, _ in refusals} <= may_be_late, f"needless refusals: {refusals}"
    assert all(reason.startswith("sealed") for _, _, reason in refusals), refusals
    assert state.refused == len(refusals), f"{state.refused} refusals counted: {refusals}"
    assert len(refusals) <= tally.refused, f"some were refused, and count too: {refusals}"
    # History knows which snapshots had come and were not merged yet, so those need no later one.
    gapped += tally.with_worker * has_history
    # A gap can take in the process's join, which has a sequence number too.
    assert 0 <= state.lost - tally.lost <= gapped, f"{tally.lost} lost; {state.lost} counted"
    return tally


def _account_for(ledger, counted, refusals, last, tally):
    """The iterations in which a ledger's values count. The rest must be refused, or unpromised."""
    refused = {n for rank, n, _ in refusals if rank == ledger.rank and ledger.may_be_refused}
    found, absent = [], 0
    for iteration in ledger.flushes:
        if iteration > last and not ledger.has_ended:
            break
        if ledger.rank in counted.get(iteration, ()):
            found.append(iteration)
        elif iteration in refused:
            tally.refused += 1
        else:
            problem = f"{ledger.file.stem}: rank {ledger.rank}'s iteration {iteration} is lost"
            assert not ledger.is_promised(iteration), problem
            absent += 1
            continue
        tally.lost, absent = tally.lost + absent, 0
    tally.exact += len(found)
    tally.with_worker += absent
    return found


def ranks_in(result):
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
