"""A host's system readings, as a series of fixed size that covers the whole run.

As in `records.py`, fields are only ever added at the end. None stands for what could not be read.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import msgpack

from runfold.core.stored.records import Packable
from runfold.core.stored.reports import unstamped

READ_EVERY_S = 15.0
DUTY = ":"  # In a run's hash of hosts, this begins the fields that say who reads each host.

_FEWEST, _MOST = 8, 128
_READINGS_FOR_WORKERS = 32_768  # The length of a series times the world size.
_USUAL_WORLD_SIZE = 512


@dataclass(slots=True)
class GpuReading(Packable):
    """One GPU at one moment."""

    index: int  # As in nvidia-smi, which ignores CUDA_VISIBLE_DEVICES.
    load_percent: int | None = None
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None
    temperature_c: int | None = None
    power_w: int | None = None
    throttled: list[str] | None = None  # Why its clocks are held down: "heat", "power", "hardware".
    ecc_errors: int | None = None  # Those not corrected, since its driver was loaded.
    error: str | None = None  # Why it does not answer.


@dataclass(slots=True)
class Reading(Packable):
    """One host at one moment. The load and the rates are since the reading before."""

    time: float  # In Unix seconds, by the host's clock.
    cpu_percent: int | None = None
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None
    disk_used_bytes: int | None = None  # Of the file system that has the working directory.
    disk_free_bytes: int | None = None
    disk_read_bytes_per_s: int | None = None
    disk_written_bytes_per_s: int | None = None
    network_received_bytes_per_s: int | None = None
    network_sent_bytes_per_s: int | None = None
    gpus: list[GpuReading] = field(default_factory=list)

    @classmethod
    def from_list(cls, values: list[Any]) -> Self:
        reading: Any = cls(*values[: len(cls.__slots__)])
        reading.time = float(reading.time)
        reading.gpus = [GpuReading.from_list(each) for each in reading.gpus]
        return reading  # type: ignore[no-any-return]


def series_length(world_size: int | None) -> int:
    """Shorter in a larger job, so that all its hosts together take about the same room."""
    return min(max(_READINGS_FOR_WORKERS // (world_size or _USUAL_WORLD_SIZE), _FEWEST), _MOST)


def thinned(series: Sequence[Reading], length: int) -> list[Reading]:
    """Keeps the first and the last, and between them leaves gaps that grow with their age."""
    kept = list(series)

    def gap_without(at: int) -> float:
        age_s = abs(kept[-1].time - kept[at].time) + READ_EVERY_S
        return abs(kept[at + 1].time - kept[at - 1].time) / age_s

    while len(kept) > length:
        del kept[min(range(1, len(kept) - 1), key=gap_without)]
    return kept


def pack_series(series: Sequence[Reading]) -> bytes:
    packed: bytes = msgpack.packb([reading.pack() for reading in series])
    return packed


def stored_series(stored: bytes) -> list[Reading]:
    """From a field of a run's hash of hosts. Empty if it can't be decoded."""
    try:
        return [Reading.unpack(each) for each in msgpack.unpackb(unstamped(stored)[1])]
    except (ValueError, TypeError, KeyError):
        return []


def stored_readings(stored: Mapping[bytes, bytes]) -> dict[str, list[Reading]]:
    """By host, from a run's hash of hosts."""
    names = {name.decode(errors="replace"): data for name, data in stored.items()}
    hosts = sorted(name for name in names if not name.startswith(DUTY))
    return {host: series for host in hosts if (series := stored_series(names[host]))}
