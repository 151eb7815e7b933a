"""What the tests of outages, spools and aggregators share."""

import logging
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from textwrap import dedent

from runfold.aggregator.service.daemon import Aggregator
from runfold.config.settings import load_settings
from runfold.producer.delivery.sync import sync
from support.servers import poll


def flush_numbers(producer, iterations):
    """At each iteration, logs its number plus one."""
    for iteration in iterations:
        producer.log_value("x", iteration + 1, reduce="sum")
        producer.flush(iteration)


def close_at_once(producer):
    """Gives Redis no time, but waits for the disk. Returns the counts."""
    producer.close(0)
    return producer.close(30)


def last_sent(producer, client, keys):
    """How many of its snapshots Redis has had. The join is the first."""
    return int(client.hget(keys.marks, _process_of(producer)) or 0)


def wait_until_sent(producer, client, keys):
    """After `drain`, which on a busy machine may have been content with the spool."""
    spool_dir, files = load_settings().spool_dir, f"{_process_of(producer)}.*.spool"

    def is_sent():
        return last_sent(producer, client, keys) and not any(spool_dir.glob(files))

    poll(lambda: repr(producer).endswith("closed>") or is_sent())


def _process_of(producer):
    return re.search(r"process ([\w-]+)", repr(producer))[1]


def numbers(reader):
    return [result["x"] for result in reader.history()]


def complaints(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def sync_spools(rig):
    settings = rig.settings()
    return sync(settings, lambda prefix, run: Aggregator(settings, only_run=run).drain())


def spool_files(rig):
    return sorted(rig.settings().spool_dir.glob("*.spool"))


def fill(server):
    """Puts the server over its memory limit, until the key `ballast` is deleted."""
    server.client.setrange("ballast", 16 << 20, "x")
    server.client.config_set("maxmemory", 16 << 20)


@contextmanager
def python(*arguments, **options):
    process = subprocess.Popen([sys.executable, *arguments], text=True, **options)
    with process:
        try:
            yield process
        finally:
            process.kill()


def run_script(script, *arguments, status=0):
    """Runs it as a program of its own, and returns what it printed and warned of."""
    Path("script.py").write_text(dedent(script))
    command = [sys.executable, "script.py", *map(str, arguments)]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=100, check=False)
    assert ended.returncode == status, ended.stderr
    assert "Traceback" not in ended.stderr
    return ended


def published(rig):
    """Like `rig.drain`, for when a producer has had to drop snapshots."""
    Aggregator(rig.settings()).drain()
    return rig.reader()
