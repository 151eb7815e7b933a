"""A situation in, its findings out, root cause first. Pure."""

import math
from collections.abc import Callable

from runfold.reader.findings.finding import Finding
from runfold.reader.findings.halts import find_halts
from runfold.reader.findings.situation import Situation
from runfold.reader.findings.slow import find_slow
from runfold.reader.findings.spoiled import find_spoiled
from runfold.reader.findings.state import of_failed_command

_JUDGES: tuple[Callable[[Situation], list[Finding]], ...] = (find_halts, find_spoiled, find_slow)


def judge(situation: Situation) -> list[Finding]:
    found = [finding for find in _JUDGES for finding in find(situation)]
    if all(each._began is None for each in found):
        found += of_failed_command(situation)
    if (until := situation.until) is not None:
        found = [each for each in found if each.since is None or each.since <= until]
    return sorted(found, key=_precedence)


def _precedence(finding: Finding) -> tuple[int, bool, float]:
    """What halts a worker, then what spoils numbers, then what costs time; the earliest first."""
    if finding._began is not None:
        return 0, not finding.workers, finding._began
    if finding.kind == "slow":  # These come in the order of their cost.
        return 2, False, 0
    return 1, not finding.workers, math.inf if finding.since is None else finding.since
