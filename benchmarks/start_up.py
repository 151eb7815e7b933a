"""From the start of a process: importing a Producer, and a whole short command."""

import os
import resource
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from harness import duration, race, ratio_heading, ratio_row, row

from support import releases

_ROUNDS = 9
_LIBRARIES = "import numpy, msgpack, redis"
_RLLIB = "from ray.rllib.utils.metrics.metrics_logger import MetricsLogger"
_WRITE_RUN = """
from runfold import Producer
with Producer("small", worker=0, world_size=1) as metrics:
    for iteration in range(100):
        metrics.log_dict({f"train/metric_{number}": iteration / 7 for number in range(10)})
        metrics.flush()
"""


def main(url: str) -> None:
    ratio_heading("Start-up, in CPU time")
    _imports()
    _show(url)


def _imports() -> None:
    statements = ("from runfold import Producer", _LIBRARIES)
    seconds = race({each: partial(_import_s, each) for each in statements}, 2 * _ROUNDS)
    ratio_row(f"`{statements[0]}`", seconds[statements[0]], f"`{_LIBRARIES}`", seconds[_LIBRARIES])
    row("", "", "RLlib's `MetricsLogger`, once", duration(_import_s(_RLLIB)), "")


def _import_s(statement: str) -> float:
    code = f"from time import process_time as now; t = now(); {statement}; print(now() - t)"
    return float(subprocess.check_output([sys.executable, "-c", code]).split()[-1])


def _show(url: str) -> None:
    """Each version shows a run that it has written itself."""
    with tempfile.TemporaryDirectory() as folder:
        old = releases.unpack(releases.FIRST, Path(folder, "old")).parent
        shared = os.environ | {"RUNFOLD_URL": url}
        versions = {
            "ours": shared | {"RUNFOLD_HISTORY": f"{folder}/history"},
            "theirs": shared | {"PYTHONPATH": str(old)},
        }
        shows = {}
        for name, environment in versions.items():
            python = partial(_python_s, environment | {"RUNFOLD_PREFIX": name})
            python("-c", _WRITE_RUN)
            python("-m", "runfold.cli", "aggregate", "--drain")
            shows[name] = partial(python, "-m", "runfold.cli", "show", "small")
        seconds = race(shows, _ROUNDS)
    work = "`runfold show` of a small run, start to exit"
    ratio_row(work, seconds["ours"], releases.FIRST, seconds["theirs"])


def _python_s(environment: dict[str, str], *arguments: str) -> float:
    def children_s() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    start = children_s()
    command = [sys.executable, "-P", *arguments]
    subprocess.run(command, env=environment, capture_output=True, check=True)
    return children_s() - start
