"""The System tab: each host's readings, as a few curves and a row. Pure."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from operator import attrgetter
from statistics import mean
from typing import Any

from runfold.core.stored.system import Reading
from runfold.reader.hosts import concerns, worst_first

_MOST_HOSTS = 64


def _of_gpus(name: str, pool: Callable[[list[int]], float]) -> Callable[[Reading], float | None]:
    def value(reading: Reading) -> float | None:
        known = [each for gpu in reading.gpus if (each := getattr(gpu, name)) is not None]
        return pool(known) if known else None

    return value


# By title: the unit, and the value in a reading.
_MEASURES: dict[str, tuple[str, Callable[[Reading], float | None]]] = {
    "GPU load": ("%", _of_gpus("load_percent", mean)),
    "Fullest GPU": ("B", _of_gpus("memory_used_bytes", max)),
    "Hottest GPU": ("°C", _of_gpus("temperature_c", max)),
    "CPU": ("%", attrgetter("cpu_percent")),
    "Memory used": ("B", attrgetter("memory_used_bytes")),
    "Disk free": ("B", attrgetter("disk_free_bytes")),
    "Disk read": ("B/s", attrgetter("disk_read_bytes_per_s")),
    "Disk written": ("B/s", attrgetter("disk_written_bytes_per_s")),
    "Received": ("B/s", attrgetter("network_received_bytes_per_s")),
    "Sent": ("B/s", attrgetter("network_sent_bytes_per_s")),
}


def system_view(readings: Mapping[str, Sequence[Reading]], text: str) -> dict[str, Any]:
    """Of the hosts whose names have `text`, the first few. Those with a concern come first."""
    matching = [host for host in worst_first(readings) if text.casefold() in host.casefold()]
    shown = {host: readings[host] for host in matching[:_MOST_HOSTS]}
    measures = {
        title: (unit, value)
        for title, (unit, value) in _MEASURES.items()
        if any(value(each) is not None for series in shown.values() for each in series)
    }
    hosts = [
        {
            "host": host,
            "times": [each.time for each in series],
            "curves": [[value(each) for each in series] for _, value in measures.values()],
            "concerns": concerns(series[-1]),
            "gpus": [asdict(gpu) for gpu in series[-1].gpus],
        }
        for host, series in shown.items()
    ]
    titles = [{"title": title, "unit": unit} for title, (unit, _) in measures.items()]
    return {"measures": titles, "hosts": hosts, "count": len(readings)}
