import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.timeout(900)
def test_every_kind_of_fault_leaves_the_results_equal_to_the_ledgers(redis_binary):
    command = sys.executable, Path(__file__).parent, "--faults", "34", "--seed", "0"
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as harness:
        try:
            output, _ = harness.communicate()
        finally:
            harness.terminate()  # Unlike a kill, this lets it stop its servers.
    assert harness.returncode == 0, output
    summary = output.partition("Passed 34 faults")[2]
    assert summary.count(" 1 Single: ") == 15
    assert summary.count(" 1 Tiered: ") == 12
    assert summary.count(" 1 Sentinel: ") == 3
    assert summary.count(" 1 Cluster: ") == 4
