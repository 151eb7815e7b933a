"""Runs the benchmarks, or the sections named, and prints the tables of docs/performance.md.

It needs `tests` on PYTHONPATH, for the server; `make bench` sees to that.
"""

import logging
import os
import sys
import tempfile
from importlib import import_module

from support.servers import RedisServer

SECTIONS = {
    "logging": "hot_loop.main",
    "stand-ins": "stand_ins.main",
    "trackers": "trackers.main",
    "merging": "merging.main",
    "latency": "live.latency",
    "examples": "live.examples",
    "scaling": "growth.scaling",
    "sealing": "growth.sealing",
    "sizes": "growth.sizes",
    "history": "long_runs.reading",
    "history-cpu": "long_runs.cpu",
    "history-memory": "long_runs.memory",
    "runs": "live.many_runs",
    "crowd": "crowd.main",
    "joining": "crowd.joining",
    "blocking": "blocking.main",
    "sweeps": "sweeps.main",
    "start-up": "start_up.main",
    "import": "importing.main",
    "findings": "findings.main",
    "evaluation": "evaluation.main",
    "cuda": "cuda.main",
    "release": "release.main",
    "throughput": "throughput.main",  # Last, since it tunes this process as the daemon does.
}


def main(names: list[str]) -> None:
    if unknown := set(names) - SECTIONS.keys():
        sys.exit(f"unknown sections {sorted(unknown)}; choose from {', '.join(SECTIONS)}")
    logging.getLogger("runfold").setLevel(logging.ERROR)  # Most runs here have no aggregator.
    for name in names or SECTIONS:
        module, function = SECTIONS[name].split(".")
        with tempfile.TemporaryDirectory() as folder, RedisServer(folder) as server:
            os.environ["RUNFOLD_SPOOL_DIR"] = folder
            getattr(import_module(module), function)(server.url)
            import_module("runfold.producer.process.lifecycle").close_all()


if __name__ == "__main__":
    main(sys.argv[1:])
