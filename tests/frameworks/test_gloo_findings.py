"""Findings about real DDP jobs, with the real waits."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from runfold import Reader
from support.gloo_jobs import KINDS, Fault, Job, running
from support.servers import poll

FAULTS = (
    Fault("read_socket", 1, "read_batch", 8),
    Fault("raise_error", 0, "forward", 8),
    Fault("be_killed", 1, "before_reduce", 8),
    Fault("drag", 1, "forward", 8),
)


def first_blame(url, fault):
    job = Job(fault.how, 2, (fault,), drag_s=0.2, uses_with=False)
    with running(job, url) as struck_at, Reader(job.run, url=url) as reader:
        found = poll(lambda: [each for each in reader.findings() if each.workers], 90, 0.5)
        return found, bool(struck_at[fault.rank])


@pytest.mark.timeout(200)
def test_of_two_ranks_only_the_one_that_a_fault_struck_is_blamed(rig):
    with ProcessPoolExecutor(len(FAULTS), multiprocessing.get_context("fork")) as pool:
        outcomes = pool.map(first_blame, [rig.url] * len(FAULTS), FAULTS)
        rig.serve()  # After the forks, which would inherit its locks.
        for fault, ([finding], was_struck) in zip(FAULTS, outcomes, strict=True):
            assert was_struck
            assert (finding.kind, finding.workers) == (KINDS[fault.how], [str(fault.rank)])
            assert finding.kind == "silent" or finding.where.startswith(f"{fault.how} (")
