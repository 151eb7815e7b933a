"""examples/resume.py under torchrun: killed, resumed, and compared with a job left alone."""

import pytest
from pytest import approx

from runfold import Reader
from support.examples import EXAMPLES, TORCHRUN, python

JOB = (*TORCHRUN, EXAMPLES / "resume.py")


@pytest.mark.timeout(300)
def test_a_job_that_is_killed_and_resumed_has_the_results_of_one_that_never_was(rig, tmp_path):
    rig.serve()
    python(*JOB, "--kill", run=rig.run, status=1)
    killed = rig.drain().latest()
    assert (killed.iteration, killed["samples"]) == (25, 26 * 2 * 32)

    python(*JOB, run=rig.run)
    (tmp_path / "checkpoint.pt").unlink()
    python(*JOB, run="left-alone")

    resumed = list(rig.drain().history())
    with Reader("left-alone") as reader:
        expected = list(reader.history())
    assert [(r.iteration, r.status, r.attempt) for r in resumed] == [
        (iteration, "complete", int(iteration >= 20)) for iteration in range(40)
    ]
    assert [dict(r) for r in resumed] == [approx(dict(r)) for r in expected]
    assert resumed[-1]["samples"] == 40 * 2 * 32
    assert resumed[-1]["loss"] < resumed[0]["loss"] / 100
    assert [r.iteration for r in rig.reader(attempt=0).history()] == list(range(26))
    assert rig.dead_letters() == []
