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
from harness import duration, figure, heading, row, timed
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
    title = f"Importing {POINTS:,} points"
    heading(title, "Into", "runfold", "`EventAccumulator`", "TensorBoard's data server, in Rust")
    with tempfile.TemporaryDirectory() as scratch:
        logs, history = Path(scratch, "logs"), Path(scratch, "history")
        _write(logs)

        def imported(to: str) -> float:
            command = [sys.executable, "-m", "runfold.cli", "import", logs]
            seconds = timed(lambda: _run(*command, "--url", to))
            with Reader(logs.name, url=to) as reader:
                assert reader.latest().iteration == POINTS // TAGS - 1
            return seconds

        def served() -> None:
            with data_server(logs, scratch):
                pass

        history.mkdir()
        # Once each, as TensorBoard's loading takes most of a minute.
        ours = {"a history": imported(history.as_uri()), "a Redis with no history": imported(url)}
        theirs = timed(lambda: _run(sys.executable, "-c", _LOAD, logs, str(POINTS))), timed(served)
    for place, seconds in ours.items():
        row(place, duration(seconds), *(f"{duration(t)}: {figure(t / seconds)}×" for t in theirs))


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
