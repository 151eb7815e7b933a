"""`runfold import` against TensorBoard's own loading of the same event files."""

import itertools
import os
import random
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import google_crc32c
from harness import ratio_heading, ratio_row, timed
from tensorboard.compat.proto.event_pb2 import Event

from runfold import Reader
from support.event_files import EPOCH, EventLog, data_server

POINTS = int(os.environ.get("POINTS", 1_000_000))
TAGS = 10

_LOAD = """
import sys
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
events = EventAccumulator(sys.argv[1], size_guidance={"scalars": 0}).Reload()
assert sum(len(events.Scalars(tag)) for tag in events.Tags()["scalars"]) == int(sys.argv[2])
"""


def main(url: str) -> None:
    ratio_heading(f"Importing {POINTS:,} points")
    with tempfile.TemporaryDirectory() as scratch:
        logs, history = Path(scratch, "logs"), Path(scratch, "history")
        _write(logs)

        def imported(to: str, name: str) -> float:
            command = [sys.executable, "-m", "runfold.cli", "import", logs, "--run", name]
            seconds = timed(lambda: _run(*command, "--url", to))
            with Reader(name, url=to) as reader:
                assert reader.latest().iteration == POINTS // TAGS - 1
            return seconds

        def served() -> None:
            with data_server(logs, scratch):
                pass

        history.mkdir()
        to_files, by_server = [], []
        for number in range(2):
            to_files.append(imported(history.as_uri(), f"run-{number}"))
            by_server.append(timed(served))
        to_redis = imported(url, "run")
        # Once, as it takes most of this section's time.
        in_python = timed(lambda: _run(sys.executable, "-c", _LOAD, logs, str(POINTS)))
    ratio_row("To a history", to_files, "`EventAccumulator`", [in_python] * 2)
    ratio_row("", to_files, "the data server, in Rust, which stores nothing", by_server)
    ratio_row("To a Redis that has none", [to_redis] * 2, "`EventAccumulator`", [in_python] * 2)


def _run(*command: object) -> None:
    subprocess.run(command, check=True, capture_output=True)


def _write(folder: Path) -> None:
    """An event for each point, as `add_scalar` writes them. TensorBoard's writer takes a minute."""

    def checksum(data: bytes) -> bytes:
        crc = google_crc32c.value(data)
        return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    rng, event = random.Random(0), Event()
    value = event.summary.value.add()
    with EventLog(folder).path.open("ab") as file:
        for step, tag in itertools.product(range(POINTS // TAGS), range(TAGS)):
            event.step, event.wall_time = step, EPOCH + step
            value.tag, value.simple_value = f"train/metric_{tag}", rng.random()
            data = event.SerializeToString()
            length = struct.pack("<Q", len(data))
            file.write(length + checksum(length) + data + checksum(data))
