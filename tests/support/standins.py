"""What tests of `runfold.wandb` and `runfold.SummaryWriter` share."""

import os
import subprocess
from contextlib import suppress

import pytest

from runfold import Reader, wandb
from runfold.aggregator.service.daemon import Aggregator
from runfold.config.settings import load_settings
from runfold.producer.standins import channel, values
from support.commands import python


@pytest.fixture(autouse=True)
def fresh_stand_ins(monkeypatch, tmp_path):
    """As in a new process. The real W&B, where a test uses it, stays offline and in `tmp_path`."""
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for folder in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{folder}_DIR", str(tmp_path / folder))
    monkeypatch.setattr(values, "_WARNED", {})
    yield
    wandb.finish()
    for each in list(channel._OPEN):
        each.close()


def drained(run, **arguments):
    Aggregator(load_settings()).drain()
    return Reader(run, **arguments)


def curves(run, **arguments):
    """Key → step → value, without derived fields. Every result must be complete."""
    found = {}
    with drained(run, **arguments) as reader:
        for result in reader.history():
            assert (result.status, result.missing) == ("complete", [])
            for key, value in result.items():
                if ":" not in key:
                    found.setdefault(key, {})[result.iteration] = value
    return found


def warnings_in(caplog):
    """But for the one that no aggregator runs, since these tests drain instead."""
    return [text for text in caplog.messages if "no aggregator is serving" not in text]


def launch(source, ranks=(None,), world_size=None, statuses=None, **variables):
    """Runs a script once for each rank, side by side, and returns each one's stderr."""
    processes = []
    try:
        for rank in ranks:
            place = {} if rank is None else {"RANK": str(rank), "WORLD_SIZE": str(world_size)}
            environment = os.environ | place | variables
            processes.append(
                subprocess.Popen(python(source), env=environment, stderr=subprocess.PIPE, text=True)
            )
        said = [process.communicate(timeout=100)[1] for process in processes]
    finally:
        for process in processes:
            with suppress(ProcessLookupError):
                process.kill()
    assert [process.returncode for process in processes] == (statuses or [0] * len(ranks)), said
    return said
