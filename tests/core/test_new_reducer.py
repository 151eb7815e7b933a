"""A new reducer is one file and one line in the registry: a copy of runfold gets just those."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from support.examples import ROOT

REDUCER = '''
from runfold.core.reducers.base import Columnar, add_up


class Energy(Columnar):
    """The weighted sum of squares, over all iterations."""

    name = "energy"
    columns = ("count", "total")
    takes_weights = True
    suffixes = (":delta", ":pushes")
    accumulates = True

    def lift(self, values, weights):
        return super().lift(values**2 * (1 if weights is None else weights), None)

    def pool(self, states, starts):
        return add_up(states, starts)

    def fields(self, totals):
        count, total = totals
        return {"": total.tolist(), ":delta": total.tolist(), ":pushes": count.tolist()}
'''

JOB = """
import json
import runfold
from runfold.aggregator.service.daemon import Aggregator
from runfold.cli.main import execute
from runfold.config.settings import load_settings

ranks = [runfold.Producer("run", worker=rank, world_size=2) for rank in range(2)]
for iteration in range(2):
    ranks[0].log_value("e", 3, reduce="energy", weight=2)
    ranks[1].log_values("e", [1, 2], reduce="energy")
    for producer in ranks:
        producer.log_value("other", 1)
        producer.flush(iteration)
own = ranks[0].peek("e")
for producer in ranks:
    producer.close(timeout=60)
Aggregator(load_settings()).drain()
history = runfold.Reader("run").history(keys=["e"])
print(json.dumps([own, [dict(result) for result in history]]))
execute(["export", "run", "--to", "jsonl", "--out", "rows.jsonl", "--key", "e"])
execute(["show", "run"])
"""


def copy_with_new_reducer(package):
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    for folder in {name.split(".")[1] for name in listed if "." in name}:
        shutil.copytree(ROOT / folder, package / folder)
    shutil.copy(ROOT / "__init__.py", package)
    reducers = package / "core" / "reducers"
    (reducers / "energy.py").write_text(REDUCER)
    registry = reducers / "__init__.py"
    source = registry.read_text().replace("    Mean(),\n", "    Mean(),\n    Energy(),\n")
    registry.write_text(f"from runfold.core.reducers.energy import Energy\n{source}")


def test_a_new_reducer_with_a_new_field_works_from_logging_to_reading(rig, tmp_path):
    copy_with_new_reducer(tmp_path / "copy" / "runfold")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "copy")}
    printed = subprocess.check_output([sys.executable, "-c", JOB], env=environment, text=True)
    first, *shown = printed.splitlines()
    own, history = json.loads(first)
    assert own == 36
    assert history == [{"e": total, "e:delta": 23, "e:pushes": 3} for total in (23, 46)]
    row = json.loads(Path("rows.jsonl").read_text().splitlines()[1])
    assert {name: value for name, value in row.items() if name[0] != ":"} == history[1]
    assert ["e", "46", "delta=23", "pushes=3"] in [line.split() for line in shown]
