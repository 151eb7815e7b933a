"""The longest that one command keeps Redis from all others, by its SLOWLOG.

BENCH_SHARE=0.05 makes the run that share of its size.
"""

import os
import time
from collections.abc import Callable

import numpy as np
from harness import duration, heading, row
from workloads import Served

from runfold.aggregator.service.housekeeping import remove_run
from runfold.core.options import Options
from runfold.core.wire.snapshot import Body

_ITERATIONS = int(100_000 * float(os.environ.get("BENCH_SHARE", 1)))
_KEYS = 10
_BURST = 2_000
_DAY_S = 86_400.0


def main(url: str) -> None:
    """With no history, so that all of the run is in Redis."""
    title = f"The longest command on {_ITERATIONS:,} iterations of {_KEYS} lifetime sums"
    heading(title, "Work", "Blocks Redis for", "Command")
    served = Served(url, seal_bytes="4 GiB", lease_s=600)
    client, body = served.client, Body()
    client.config_set("slowlog-log-slower-than", 500)
    client.config_set("slowlog-max-len", 50_000)
    states = np.tile([[1.0], [1.0], [0.0]], _KEYS)
    body.add_columns([f"key_{n}" for n in range(_KEYS)], Options("lifetime_sum").resolve(), states)

    def send(iterations: range, **said: int) -> None:
        header = {"worker": "0", "process": os.urandom(8).hex(), "started": time.time()}
        header |= {"world_size": 1, **said}
        for first in range(0, len(iterations), _BURST):
            own = enumerate(iterations[first : first + _BURST], first + 1)
            served.append(
                body.encode(header | {"seq": seq, "iteration": n, "time": time.time()})
                for seq, n in own
            )
            served.catch_up()

    def measure(name: str, work: Callable[[], object]) -> None:
        client.slowlog_reset()
        work()
        longest = max(client.slowlog_get(50_000), key=lambda each: each["duration"], default=None)
        if longest:
            row(name, duration(longest["duration"] / 1e6), longest["command"].split()[0].decode())
        else:
            row(name, "under 0.5 ms", "")

    measure("Publishing a backlog", lambda: send(range(_ITERATIONS)))
    assert served.reader.get(_ITERATIONS - 1)["key_0"] == _ITERATIONS
    measure("Sealing all", lambda: served.feed.run.tend(served.store.now() + _DAY_S))
    assert client.xlen(served.keys.snapshots) == 0
    measure("A resume from the first", lambda: send(range(1, 2), resume_from=0))
    assert [result.iteration for result in served.reader.history()] == [0, 1]
    measure("`runfold rm`", lambda: remove_run(served.settings, served.keys.run))
    assert not client.keys(f"{served.keys.base}:*")
