"""Two torchrun agents with one rank each, as on two nodes."""

import json
import os
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from support.examples import started
from support.ports import free_port
from support.servers import poll

JOB = Path(__file__).parent / "jobs" / "elastic_job.py"


def agent(port, is_host, run):
    # Agents that stay must outwait one that is slow to come back, or the job would shrink early.
    timing = "last_call_timeout=20,keep_alive_interval=2,keep_alive_max_attempt=5"
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nnodes=1:2", "--nproc-per-node=1"),
        *("--max-restarts=3", "--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-id=job"),
        *(f"--rdzv-endpoint=127.0.0.1:{port}", f"--rdzv-conf=is_host={is_host},{timing}", JOB),
    ]
    variables = {"RUNFOLD_RUN": run, "SLURM_JOB_ID": "7", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    return started(command, env=os.environ | variables)


@pytest.mark.timeout(400)
def test_a_job_survives_the_crash_of_a_rank_and_the_loss_of_a_node_with_exact_totals(rig):
    rig.serve()
    port = free_port()
    with ExitStack() as agents:
        staying, leaving = (agents.enter_context(agent(port, n, rig.run)) for n in (1, 0))
        poll(lambda: len(list(Path().glob("ready-*"))) == 2, 250, every_s=0.1)
        leaving.terminate()
        leaving.wait(60)
        Path("node lost").touch()
        assert staying.wait(120) == 0

    starts = sorted(map(json.loads, Path("starts.jsonl").read_text().splitlines()))
    assert starts[:4] == [[-1, 2, "0"], [-1, 2, "0"], [4, 2, "0"], [4, 2, "1"]]
    assert [start[:2] for start in starts[4:]] == [[11, 1]]
    results = list(rig.drain().history())
    assert [each["samples"] for each in results] == [
        *range(200, 2401, 200),
        *range(2500, 2801, 100),
    ]
    assert [each["resumed from"] for each in results] == [-1] * 5 + [4] * 7 + [11] * 4
    assert [each.attempt for each in results] == [0] * 5 + [1] * 7 + [2] * 4
    assert {each.status for each in results} == {"complete"}
    assert [rig.reader(attempt=n).latest()["samples"] for n in (0, 1)] == [1400, 2800]
    assert rig.dead_letters() == [] and not any(start.warnings for start in rig.tree().starts)
