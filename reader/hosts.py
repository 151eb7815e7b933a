"""System readings as rows, and what in one deserves a look. Pure."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from runfold.core.stored.system import Reading
from runfold.reader.wording import counted

_NEARLY_FULL = 0.95


def reading_rows(readings: Mapping[str, Sequence[Reading]]) -> list[dict[str, Any]]:
    return [{"host": host, **asdict(each)} for host, series in readings.items() for each in series]


def concerns(reading: Reading) -> list[str]:
    """A GPU at its power limit is none: that is where a busy one runs."""
    found = []
    for gpu in reading.gpus:
        if gpu.error:
            found.append(f"GPU {gpu.index} does not answer ({gpu.error})")
        if gpu.ecc_errors:
            found.append(f"GPU {gpu.index} has {counted(gpu.ecc_errors, 'uncorrected ECC error')}")
        if reasons := [each for each in gpu.throttled or () if each != "power"]:
            found.append(f"GPU {gpu.index} is throttled ({', '.join(reasons)})")
    if (reading.memory_used_bytes or 0) > _NEARLY_FULL * (reading.memory_total_bytes or 0):
        found.append("memory is nearly full")
    used = reading.disk_used_bytes or 0
    if used > _NEARLY_FULL * (used + (reading.disk_free_bytes or 0)):
        found.append("the disk is nearly full")
    return found


def worst_first(readings: Mapping[str, Sequence[Reading]]) -> list[str]:
    """The hosts, with those ahead whose newest reading has a concern."""
    return sorted(readings, key=lambda host: not concerns(readings[host][-1]))
