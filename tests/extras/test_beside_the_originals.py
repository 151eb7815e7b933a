"""Seeded random calls, made on the stand-ins and on the real libraries, give the same curves."""

import json
import random
import subprocess
import sys
from collections import defaultdict
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import torch

import runfold
from support.needs import need
from support.standins import curves, drained, fresh_stand_ins  # noqa: F401

pytestmark = pytest.mark.usefixtures("rig")

TAGS = ["loss", "train/lr", "eval/a b", "mfu(%)"]
FORMS = [float, round, np.float32, np.float64, np.array, lambda x: np.array([x]), torch.tensor]


def library(name):
    need(find_spec(name.partition(".")[0]), name)
    return import_module(name)


def number(rng):
    return rng.choice(FORMS)(rng.randrange(-4000, 4000) / 16)  # Exact in float32.


def write(kind, folder, seed):
    """Each tag has a counter that mostly goes up. The writer is closed, replaced and purged."""
    rng, steps, purged = random.Random(seed), defaultdict(int), 0
    writer = kind(folder, purge_step=0, filename_suffix=".000")
    for call in range(1, 300):
        tag = rng.choice(TAGS)
        steps[tag] = max(purged, steps[tag] + rng.choice([0, 0, 1, 1, 1, 7, -2]))
        writer.add_scalar(tag, number(rng), rng.choice([int, np.int64])(steps[tag]))
        if call % 100 == 0:
            writer.close()
            purged = rng.randrange(max(steps.values()))
            steps = defaultdict(lambda start=purged: start)
            writer = kind(folder, purge_step=purged, filename_suffix=f".{call}")
            writer.add_scalar("start", call, purged)
        elif rng.random() < 0.05:
            writer.flush()
    writer.close()


@pytest.mark.parametrize("seed", range(6))
def test_a_writer_s_curves_are_those_that_tensorboard_reads(seed):
    real = library("torch.utils.tensorboard").SummaryWriter
    reading = library("tensorboard.backend.event_processing.event_accumulator")
    for kind, folder in (real, "real"), (runfold.SummaryWriter, "ours"):
        write(kind, folder, seed)
    for file in list(Path("real").iterdir()):  # They are read in the order of their names.
        file.rename(f"real/events.out.tfevents{file.suffix}")
    events = reading.EventAccumulator("real", size_guidance={"scalars": 0}).Reload()
    points = defaultdict(lambda: defaultdict(list))
    for tag in events.Tags()["scalars"]:
        for event in events.Scalars(tag):
            points[tag][event.step].append(event.value)
    ours = curves("ours")
    assert ours.keys() == points.keys()
    for tag, by_step in points.items():
        assert ours[tag] == pytest.approx({step: fmean(each) for step, each in by_step.items()})


def log(wandb, seed, **arguments):
    rng = random.Random(seed)
    run, step, seen = wandb.init(name=f"run{seed}", config={"a": 1}, **arguments), 0, []
    for call in range(150):
        data = {tag: number(rng) for tag in rng.sample(TAGS, rng.randrange(4))}
        if rng.random() < 0.2:
            data |= {"deep": {rng.choice("xy"): rng.random()}, "text": f"call {call}"}
        if rng.random() < 0.1:
            data[rng.choice(TAGS)] = None
        given = rng.choice([None, None, max(0, step + rng.choice([-3, -1, 0, 0, 1, 1, 5]))])
        commit = rng.choice([None, None, True, False])
        wandb.log(data, step=given, commit=commit)
        seen.append(step := run.step)
    wandb.config.update({"b": {"c": [2]}})
    config = dict(wandb.config)
    wandb.finish()
    return seen, config


def leaves(row, prefix=""):
    for key, value in row.items():
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{key}/")
        elif value is not None and not key.startswith("_"):
            yield prefix + key, value


@pytest.mark.parametrize("seed", range(3))
def test_wandb_s_curves_are_those_of_an_offline_run(seed):
    wandb = library("wandb")
    quiet = {"x_disable_meta": True, "x_disable_stats": True, "x_disable_machine_info": True}
    try:
        theirs = log(wandb, seed, settings=wandb.Settings(console="off", **quiet))
    finally:
        wandb.teardown()
    (file,) = Path("wandb").glob("offline-run-*/run-*.wandb")
    inspect = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", str(file)]
    points = defaultdict(dict)
    for record in map(json.loads, subprocess.check_output(inspect).splitlines()):
        row = record.get("history", {}).get("item", {})
        for key, value in leaves(row):
            points[key.replace("deep.", "deep/")][row["_step"]] = value
    assert log(runfold.wandb, seed) == theirs
    assert len(points) == 7
    assert curves(f"run{seed}") == points
    assert drained(f"run{seed}").config() == theirs[1]


@pytest.mark.parametrize("module", ["torch.utils.tensorboard", "tensorboardX"])
def test_every_method_of_the_real_writers_is_there(module):
    names = {name for name in dir(library(module).SummaryWriter) if name[0] != "_"}
    assert names <= set(dir(runfold.SummaryWriter))
