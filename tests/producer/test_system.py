"""System readings: what is read, by whom, and how much is kept."""

import os
import shutil
import socket
import subprocess
import sys
import threading
from dataclasses import asdict
from itertools import pairwise

import pynvml
import pytest

from runfold.core.stored.system import GpuReading, Reading, pack_series, series_length, thinned
from runfold.producer.system import duty, sensors
from runfold.producer.system.sensors import Sensors
from runfold.reader.hosts import concerns
from support.nvml import GIB, Card, Driver
from support.servers import poll

EVERY_S = 0.2


@pytest.fixture
def hurried(monkeypatch):
    monkeypatch.setenv("RUNFOLD_HEARTBEAT_S", "0.05")
    monkeypatch.setattr(duty, "READ_EVERY_S", EVERY_S)
    monkeypatch.setattr(duty, "_FIRST_AFTER_S", 0)
    monkeypatch.setattr(duty, "_GRACE_S", 2.0)
    monkeypatch.setattr(duty, "_FIRST_INTERVAL_S", 0.05)


def readings(rig, count):
    reader = rig.reader()
    return poll(lambda: len(rows := reader.system()) >= count and rows, 60)


def test_a_reading_agrees_with_the_operating_system():
    taker = Sensors()
    subprocess.run([sys.executable, "-c", "sum(range(10**7))"], check=True)
    reading = taker.read()
    assert reading.memory_total_bytes == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert 0 < reading.memory_used_bytes < reading.memory_total_bytes
    assert reading.disk_used_bytes == pytest.approx(shutil.disk_usage(".").used, rel=0.05)
    assert 0 <= reading.cpu_percent <= 100 and reading.network_sent_bytes_per_s >= 0


def test_gpus_are_read_through_nvml(monkeypatch):
    unsupported, lost = pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_GPU_IS_LOST
    cards = [
        Card(reasons=0x1 | 0x2 | 0x4),  # Idle, set by the application, and at its power cap.
        Card(reasons=0x8 | 0x40, uncorrected=2),
        Card(errors={"load": unsupported, "ecc": unsupported}),
        Card(errors={"": lost}),
        Card(errors={"handle": pynvml.NVML_ERROR_NO_PERMISSION}),
        Card(errors={"handle": lost}),
    ]
    Driver(monkeypatch, cards)
    reading = Sensors().read()
    assert reading.gpus == [
        GpuReading(0, 97, 60 * GIB, 80 * GIB, 71, 612, ["power"], 0),
        GpuReading(1, 97, 60 * GIB, 80 * GIB, 71, 612, ["heat", "hardware"], 2),
        GpuReading(2, None, 60 * GIB, 80 * GIB, 71, 612, [], None),
        GpuReading(3, error="GPU is lost"),
        GpuReading(5, error="GPU is lost"),
    ]
    assert concerns(Reading(0, gpus=reading.gpus[:4])) == [
        "GPU 1 has 2 uncorrected ECC errors",
        "GPU 1 is throttled (heat, hardware)",
        "GPU 3 does not answer (GPU is lost)",
    ]


def test_what_is_hidden_is_left_out_and_the_rest_is_read(monkeypatch):
    def hidden(*_, **__):
        raise PermissionError

    for name in ("cpu_times", "disk_io_counters", "disk_usage"):
        monkeypatch.setattr(sensors.psutil, name, hidden)
    reading = asdict(Sensors().read())
    assert reading["cpu_percent"] is reading["disk_used_bytes"] is None
    assert reading["memory_total_bytes"] > 0


def test_one_process_reads_a_host_and_passes_that_on_when_it_ends(rig, hurried, monkeypatch):
    made = []
    monkeypatch.setattr(sensors, "Sensors", lambda: made.append(1) or Sensors())
    first = rig.producer(0, 3)
    readings(rig, 1)
    for rank in (1, 2):
        rig.producer(rank, 3)
    readings(rig, len(rig.reader().system()) + 3)
    assert len(made) == 1

    first.close()
    before = rig.reader().system()
    after = readings(rig, len(before) + 3)
    assert after[: len(before)] == before and len(made) == 2
    assert {row["host"] for row in after} == {socket.gethostname()}
    assert all(a["time"] < b["time"] for a, b in pairwise(after))


def test_readings_are_in_no_result(rig, hurried):
    (producer,) = rig.ranks(1)
    readings(rig, 1)
    producer.log_value("loss", 1, reduce="max")
    producer.flush()
    assert dict(rig.drain().latest()) == {"loss": 1}


def test_with_watch_off_nothing_is_read(rig, hurried, monkeypatch):
    monkeypatch.setenv("RUNFOLD_WATCH", "false")
    rig.ranks(1)
    unwatched = rig.reader()
    monkeypatch.delenv("RUNFOLD_WATCH")
    rig.run = "watched"
    rig.ranks(1)
    readings(rig, 3)
    assert unwatched.system() == []


@pytest.mark.parametrize("fault", ["raises", "hangs"])
def test_a_driver_that_fails_holds_up_no_snapshot_and_no_close(
    rig, hurried, monkeypatch, caplog, fault
):
    entered, freed = threading.Event(), threading.Event()

    def read_gpus(_):
        entered.set()
        if fault == "raises":
            raise RuntimeError("the driver")
        freed.wait(60)
        return []

    monkeypatch.setattr(sensors, "read_gpus", read_gpus)
    (producer,) = rig.ranks(1)
    assert entered.wait(60)
    producer.log_value("loss", 1)
    producer.flush()
    assert producer.close().sent == 1
    freed.set()
    if fault == "raises":
        poll(lambda: caplog.text.count("no more system readings") == 1, 60)


def test_a_producer_does_not_import_nvml_until_it_is_on_duty():
    code = "from runfold import Producer; import sys; print('pynvml' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-P", "-c", code], text=True) == "False\n"


def test_a_series_covers_the_whole_run_and_is_densest_at_its_end():
    series = []
    for n in range(2_000):
        series = thinned([*series, Reading(15.0 * n)], 64)
    times = [each.time for each in series]
    assert len(times) == 64 and times[0] == 0
    assert times[-6:] == [15.0 * n for n in range(1_994, 2_000)]
    assert max(b - a for a, b in pairwise(times)) < times[-1] / 4


@pytest.mark.parametrize("world_size", [8, 256, 4_096, 10_000])
def test_all_hosts_of_a_job_take_a_few_megabytes(world_size):
    gpus = [GpuReading(n, 97, 60 * GIB, 80 * GIB, 71, 612, ["power"], 0) for n in range(8)]
    series = [Reading(1.7e9, 50, *[10**12] * 8, gpus)] * series_length(world_size)
    assert world_size / 8 * len(pack_series(series)) < 4e6
