import json
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from runfold.core.stored.keys import RunKeys
from support.pickles import RUN
from support.ports import free_port

os.environ |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "KERAS_BACKEND": "torch"}


@pytest.fixture
def failures(caplog):
    """Gives the errors that an integration has turned into warnings."""
    return lambda: [
        record.getMessage()
        for record in caplog.get_records("call")
        if record.levelno == logging.WARNING and "training goes on" in record.getMessage()
    ]


@pytest.fixture
def apart():
    """Runs a job in a process of its own, as a script is, but with the framework imported."""

    def run(job):
        child = multiprocessing.get_context("fork").Process(target=job)
        child.start()
        try:
            child.join(100)
            assert child.exitcode == 0
        finally:
            child.kill()

    return run


@pytest.fixture
def two_ranks():
    """Runs a script of jobs/, and returns what each rank wrote down."""

    def run(script, *launcher, **variables):
        command = [sys.executable, *launcher, Path(__file__).parent / "jobs" / script]
        with open("output.txt", "w+") as output:
            job = subprocess.Popen(
                command,
                env=os.environ | variables,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            try:
                status = job.wait(280)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(job.pid, signal.SIGTERM)
        text = Path("output.txt").read_text()
        assert status == 0 and "training goes on" not in text, text
        return [json.loads(Path(f"ledger-{rank}.json").read_text()) for rank in range(2)]

    return run


@pytest.fixture
def torchrun(two_ranks):
    """As `two_ranks`, for a script that needs a launcher."""
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"
    return lambda script: two_ranks(script, *launcher, f"--master-port={free_port()}")


@pytest.fixture
def pickled(rig, failures):
    """The run that the first release's pickled callbacks name."""
    rig.run, rig.keys = RUN, RunKeys(rig.keys.prefix, RUN)
    yield rig
    assert failures() == []
