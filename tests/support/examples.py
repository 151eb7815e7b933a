"""Running the programs in examples/ as a user would."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
TRAINED = re.compile(r"trained in \d+\.\d{3} s\n")
TORCHRUN = (
    *("-m", "torch.distributed.run", "--standalone"),
    *("--local-addr", "127.0.0.1", "--nproc-per-node", "2"),
)


@contextmanager
def started(command, **arguments):
    """A process that gets SIGTERM at the end, on which a launcher stops its own children."""
    with subprocess.Popen([str(word) for word in command], text=True, **arguments) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(40)
            except subprocess.TimeoutExpired:
                process.kill()


def python(*arguments, run, status=0):
    """Runs Python with RUNFOLD_RUN set, and returns what it printed."""
    environment = {**os.environ, "RUNFOLD_RUN": run}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with started([sys.executable, *arguments], env=environment, **pipes) as process:
        output, errors = process.communicate()
    assert process.returncode == status, errors
    return output
