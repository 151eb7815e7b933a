"""Each host's newest system reading, as a table."""

from collections.abc import Mapping, Sequence
from statistics import mean

from rich.table import Table
from rich.text import Text

from runfold.cli.display.format import ALARM, QUIET, cell, table
from runfold.core.stored.system import Reading
from runfold.reader.hosts import concerns, worst_first
from runfold.reader.wording import counted, duration, size

_MOST_HOSTS = 40


def hosts_table(readings: Mapping[str, Sequence[Reading]], now: float) -> Table:
    hosts = worst_first(readings)
    has_gpus = any(series[-1].gpus for series in readings.values())
    numbers = ["read", "CPU", "memory", "disk free", "disk in, out /s", "net in, out /s"]
    numbers += ["GPU load", "GPU memory", "hottest"] if has_gpus else []
    rows = table("host", *numbers, "", right=numbers)
    for host in hosts[:_MOST_HOSTS]:
        last = readings[host][-1]
        cells = [
            f"{duration(now - last.time)} ago",
            "" if last.cpu_percent is None else f"{last.cpu_percent}%",
            _sizes(last.memory_used_bytes, last.memory_total_bytes, joint=" of "),
            _sizes(last.disk_free_bytes),
            _sizes(last.disk_read_bytes_per_s, last.disk_written_bytes_per_s),
            _sizes(last.network_received_bytes_per_s, last.network_sent_bytes_per_s),
            *(_gpu_cells(last) if has_gpus else ()),
        ]
        rows.add_row(cell(host), *cells, cell("; ".join(concerns(last)), ALARM))
    if len(hosts) > _MOST_HOSTS:
        rows.add_row(Text(f"and {counted(len(hosts) - _MOST_HOSTS, 'more host')}", QUIET))
    return rows


def _sizes(*counts: int | None, joint: str = ", ") -> str:
    return joint.join(size(count) for count in counts if count is not None)


def _gpu_cells(reading: Reading) -> list[str]:
    """The mean load, and the most that any one GPU has of the rest."""
    loads = [gpu.load_percent for gpu in reading.gpus if gpu.load_percent is not None]
    heats = [gpu.temperature_c for gpu in reading.gpus if gpu.temperature_c is not None]
    fullest = max(reading.gpus, key=lambda gpu: gpu.memory_used_bytes or 0, default=None)
    return [
        f"{mean(loads):.0f}%" if loads else "",
        _sizes(fullest.memory_used_bytes, fullest.memory_total_bytes, joint=" of ")
        if fullest
        else "",
        f"{max(heats)} °C" if heats else "",
    ]
