"""The dashboard's long run as an event file, and how soon TensorBoard shows it."""

import json
import os
import re
import signal
import struct
import subprocess
import sys
import time
from contextlib import contextmanager
from typing import NamedTuple
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import numpy as np

from support.servers import poll

_BLOCK = 10_000  # Events that are made at once.
_STEP_AT, _STEP_BYTES = 10, 3  # After the wall time's nine bytes and the step's own tag.
_PATIENCE_S = 300

_CARDS = """[...document.querySelectorAll("scalar-card")].filter((card) => {
  const { top, height } = card.getBoundingClientRect();
  return height && top < innerHeight;
})"""
_IS_DRAWN = """(card) => !card.querySelector("mat-spinner") &&
  card.querySelector("line-chart canvas, line-chart .series-view path")"""


class Look(NamedTuple):
    """`first_s` and `all_s` count from the navigation, which waits for `loaded_s`."""

    loaded_s: float
    first_s: float
    all_s: float
    charts: int
    points: dict[int, float]


def write_events(folder, curves):
    """One event for each iteration, which TensorBoard reads sooner than one for each value.

    They differ only in their numbers, so they are copies of one. Its own writer would take minutes.
    """
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    marker, event = 12345.678, Event(wall_time=1.7e9, step=1 << 7 * (_STEP_BYTES - 1))
    for key in curves:
        event.summary.value.add(tag=key, simple_value=marker)
    data = event.SerializeToString()
    places = [each.start() for each in re.finditer(re.escape(struct.pack("<f", marker)), data)]
    places = np.add.outer(places, range(4)).ravel()
    values = np.column_stack(list(curves.values())).astype("<f4")
    length = np.array([[len(data)]], "<u8").view(np.uint8)
    head = np.hstack([length, _checksums(length)])
    folder.mkdir()
    with open(folder / "events.out.tfevents.1700000000.bench", "wb") as file:
        RecordWriter(file).write(Event(file_version="brain.Event:2").SerializeToString())
        for start in range(0, len(values), _BLOCK):
            own = values[start : start + _BLOCK]
            events = np.tile(np.frombuffer(data, np.uint8), (len(own), 1))
            events[:, places] = own.view(np.uint8)
            for at in range(_STEP_BYTES):  # A varint, whose top bits the copies already have.
                bits = np.arange(start, start + len(own)) >> 7 * at & 0x7F
                events[:, _STEP_AT + at] = events[:, _STEP_AT + at] & 0x80 | bits
            file.write(np.hstack([head.repeat(len(own), 0), events, _checksums(events)]).data)


def _checksums(rows):
    """The masked CRC-32C of each row, as four bytes."""
    table = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        table = table >> 1 ^ (table & 1) * np.uint32(0x82F63B78)
    crc = np.full(len(rows), 0xFFFFFFFF, np.uint32)
    for column in np.ascontiguousarray(rows.T):
        crc = table.take(crc.astype(np.uint8) ^ column) ^ crc >> 8
    masked = (~crc >> 15 | ~crc << 17) + np.uint32(0xA282EAD8)
    return masked.astype("<u4").view(np.uint8).reshape(-1, 4)


@contextmanager
def _tensorboard(logdir, samples):
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", str(logdir)]
    command += ["--host", "127.0.0.1", "--port", "0", "--load_fast", "true"]
    command += ["--samples_per_plugin", f"scalars={samples}"] if samples else []
    log = logdir.with_suffix(".log")
    with (
        log.open("w") as output,
        subprocess.Popen(command, stderr=output, start_new_session=True) as process,
    ):
        try:
            address = re.compile(r"http://127\.0\.0\.1:\d+/")
            yield poll(lambda: address.search(log.read_text()), _PATIENCE_S)[0]
        finally:
            os.killpg(process.pid, signal.SIGTERM)  # With its data server.


def look(page, logdir, key, last, samples):
    """`page` needs the dashboard benchmark's `seenAt`. `last` is the run's highest iteration."""
    opener, began = build_opener(ProxyHandler({})), time.perf_counter()

    def get(route, **query):
        with opener.open(f"{url}data/plugin/scalars/{route}?{urlencode(query)}") as response:
            return json.load(response)

    def whole_curve():
        found = get("scalars", run=".", tag=key) if get("tags").get(".") else []
        return found and found[-1][1] == last and {step: value for _, step, value in found}

    with _tensorboard(logdir, samples) as url:
        points = poll(whole_curve, _PATIENCE_S, every_s=0.5)
        loaded_s = time.perf_counter() - began
        page.add_init_script(f"""
          window.first = seenAt(() => {_CARDS}.some({_IS_DRAWN}));
          window.all = first.then(() => seenAt(() => {_CARDS}.every({_IS_DRAWN})));""")
        page.goto(url, wait_until="commit")
        shown = page.evaluate("first"), page.evaluate("all")
        return Look(loaded_s, *shown, page.evaluate(f"{_CARDS}.length"), points)
