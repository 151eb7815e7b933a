"""Small jobs that go wrong, and what their hosts would report."""

import time
from contextlib import suppress

from runfold.core.stored.reports import stamped
from runfold.core.stored.system import GpuReading, Reading, pack_series

# Markup for rich, a browser and Slack, and an escape sequence that would clear a terminal.
HOSTILE = "[red]<img src=x>[/red] <!channel> \x1b[2J"


def fail(rig, error, rank=0, world_size=1, **arguments):
    """One worker that flushes iteration 0, and then raises."""
    with suppress(type(error)), rig.producer(rank, world_size, **arguments) as producer:
        producer.log_value("loss", 1)
        producer.flush(0)
        raise error


def post_readings(rig, host, count=3, **gpu):
    """Of a host with one GPU, as its worker would."""
    now, card = time.time(), {"load_percent": 97, "temperature_c": 71, **gpu}
    series = [
        Reading(now - 15 * (count - n), 40 + n, 2**30, 2**32, gpus=[GpuReading(0, **card)])
        for n in range(count)
    ]
    rig.client.hset(rig.keys.hosts, host, stamped(now, pack_series(series)))
