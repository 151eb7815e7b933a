"""Layout 2, and spools that name their folder's files. Mend the code, never the fixture."""

import shutil
from pathlib import Path

import pytest

from runfold import Reader
from support.delivery import sync_spools
from support.old_runs import OldRun

V2 = Path(__file__).parents[1] / "fixtures" / "v2"


@pytest.fixture
def run(simulate):
    return OldRun(V2 / "branched.json", simulate)


def test_every_attempt_reads_as_it_did_and_what_was_waiting_is_published(run):
    assert run.read() == run.stored["read"]
    assert [list(run.sim.column("steps", attempt).values()) for attempt in range(3)] == [
        [7, 9, 11, 13, 15],
        [7, 17],
        [7, 9, 11, 13, 213, 413],
    ]
    run.sim.drain()
    assert run.read() == run.stored["read once drained"]
    assert (run.sim.get(6)["steps"], run.sim.get(6).missing) == (513, ["1"])
    assert (run.sim.column("accuracy"), run.sim.column("episodes")) == ({5: 0.5}, {6: 3})


@pytest.mark.parametrize(("kept", "total"), [(1, 9), (5, 413)])
def test_a_resume_goes_on_from_the_right_total(run, kept, total):
    run.sim.skip(600)
    run.sim.join(0, 1, resume_from=kept).flush(kept + 1, steps=0.5, loss=1)
    run.sim.drain()
    latest = run.sim.reader().latest()
    assert (latest.iteration, latest.attempt, latest["steps"]) == (kept + 1, 3, total + 0.5)


def test_the_spools_of_a_job_and_its_resume_sync_in_the_order_that_they_name(
    own_server, own_rig, monkeypatch
):
    own_server.start()
    monkeypatch.setenv("RUNFOLD_PREFIX", "runfold")
    shutil.copytree(V2, own_rig.settings().spool_dir)
    outcomes = sync_spools(own_rig)
    assert sorted((each.sent, each.kept_because) for each in outcomes) == [(3, None), (4, None)]
    own_rig.run = "spooled"
    own_rig.drain()
    curves = [[r["steps"] for r in Reader("spooled", attempt=n).history()] for n in (0, 1)]
    assert curves == [[1, 2, 3, 4], [1, 2, 12, 22, 32]]
    assert b"clocks" not in own_rig.client.hget("runfold:{spooled}:meta", "tree")
