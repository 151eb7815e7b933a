"""Takes a host's readings. Only the process that is on duty imports this, and its libraries."""

import time
from contextlib import suppress

import psutil

from runfold.core.stored.system import Reading
from runfold.producer.system.gpus import count_gpus, read_gpus

# Sandboxes and containers hide parts of /proc and /sys, and a working directory may be deleted.
_HIDDEN = (OSError, psutil.Error, NotImplementedError)


class Sensors:
    """Keeps the last totals, from which the next reading gets its rates."""

    def __init__(self) -> None:
        self._gpus = count_gpus()
        self._totals, self._totalled_at = _totals(), time.monotonic()

    def read(self) -> Reading:
        before, elapsed_s = self._totals, time.monotonic() - self._totalled_at
        self._totals, self._totalled_at = _totals(), time.monotonic()
        # A total falls when a device is unplugged.
        grown = {n: max(0, total - before[n]) for n, total in self._totals.items() if n in before}
        busy_s, all_s = grown.pop("busy_s", 0), grown.pop("all_s", 0)
        reading = Reading(time.time(), min(100, round(100 * busy_s / all_s)) if all_s else None)
        for name, growth in grown.items():
            setattr(reading, f"{name}_bytes_per_s", round(growth / elapsed_s))
        with suppress(*_HIDDEN):
            memory = psutil.virtual_memory()
            reading.memory_used_bytes = memory.total - memory.available
            reading.memory_total_bytes = memory.total
        with suppress(*_HIDDEN):
            disk = psutil.disk_usage(".")
            reading.disk_used_bytes, reading.disk_free_bytes = disk.used, disk.free
        reading.gpus = read_gpus(self._gpus)
        return reading


def _totals() -> dict[str, float]:
    """With `nowrap` psutil would take a lock, which the script shares and a fork may inherit."""
    totals: dict[str, float] = {}
    with suppress(*_HIDDEN):
        cpu = psutil.cpu_times()._asdict()
        # Linux counts guests' time in `user` and `nice` too.
        totals["all_s"] = sum(seconds for name, seconds in cpu.items() if "guest" not in name)
        totals["busy_s"] = totals["all_s"] - cpu["idle"] - cpu.get("iowait", 0)
    with suppress(*_HIDDEN):
        if disks := psutil.disk_io_counters(nowrap=False):
            totals |= {"disk_read": disks.read_bytes, "disk_written": disks.write_bytes}
    with suppress(*_HIDDEN):
        cards = psutil.net_io_counters(pernic=True, nowrap=False)
        outward = [card for name, card in cards.items() if name not in ("lo", "lo0")]
        totals["network_received"] = sum(card.bytes_recv for card in outward)
        totals["network_sent"] = sum(card.bytes_sent for card in outward)
    return totals
