"""Real workers, aggregators and readers of 99c2263, beside today's."""

import os
import subprocess
import sys
import textwrap

import pytest

from support import releases
from support.delivery import spool_files, sync_spools
from support.examples import ROOT, started
from support.needs import need
from support.ports import free_port
from support.servers import poll
from support.stored import dump

JOB = """
    import sys
    from runfold import Producer

    kept, stop, steps = map(int, sys.argv[1:])
    ranks = [Producer("run", worker=n, world_size=2, resume_from=kept) for n in (0, 1)]
    for iteration in range(kept + 1, stop):
        for metrics in ranks:
            metrics.log_value("steps", steps, reduce="lifetime_sum")
            metrics.flush(iteration)
        print("flushed", all([metrics.drain(30) for metrics in ranks]), flush=True)
        sys.stdin.readline()
    for metrics in ranks:
        metrics.close(3)
"""


class Release:
    """Runs programs with an earlier release in place of this one."""

    def __init__(self, folder):
        self._folder = folder

    def _environment(self, **variables):
        return os.environ | {"PYTHONPATH": str(self._folder)} | variables

    def run(self, *words, **variables):
        command, environment = [sys.executable, *map(str, words)], self._environment(**variables)
        return subprocess.run(command, env=environment, input="", capture_output=True, text=True)

    def job(self, *numbers, **variables):
        ended = self.run("-c", textwrap.dedent(JOB), *numbers, **variables)
        assert ended.returncode == 0 and "Traceback" not in ended.stderr, ended.stderr
        return ended.stderr

    def job_in_steps(self, *numbers):
        """It waits for a line after each flush."""
        command = sys.executable, "-c", textwrap.dedent(JOB), *numbers
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return started(command, env=self._environment(), **pipes)

    def command(self, *words):
        return self.run("-m", "runfold.cli", *words)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first-release")
    need((ROOT / ".git").exists(), "the repository's history")
    releases.unpack(releases.FIRST, folder)
    release = Release(folder)
    where = release.run("-P", "-c", "import runfold; print(runfold.__file__)").stdout
    assert where.startswith(str(folder))
    return release


def totals(reader):
    return [(each["steps"], each.status, each.attempt) for each in reader.history()]


RESUMED = [(2, "complete", 0), (4, "complete", 0), (24, "complete", 1), (44, "complete", 1)]


def test_its_workers_resume_under_todays_aggregator_and_hear_its_warnings(first, rig):
    rig.serve()
    assert first.job(-1, 5, 1) == first.job(1, 4, 10) == ""
    assert totals(rig.drain()) == RESUMED
    assert rig.reader(attempt=0).latest()["steps"] == 10
    assert "has results only up to iteration 4" in first.job(50, 52, 1)


@pytest.mark.parametrize("sender", ["today's sync", "its own sync"])
def test_its_spools_of_a_job_and_its_resume_are_taken_whole(first, rig, sender):
    for numbers in (-1, 5, 1), (1, 4, 10):
        first.job(*numbers, RUNFOLD_URL=f"redis://127.0.0.1:{free_port()}")
    rig.serve()
    sync_spools(rig) if sender == "today's sync" else first.command("sync")
    assert (totals(rig.drain()), spool_files(rig)) == (RESUMED, [])


def test_aggregators_are_upgraded_under_a_running_job(first, rig):
    first.job(-1, 5, 1)
    with first.job_in_steps(1, 4, 10) as job:
        assert job.stdout.readline() == "flushed True\n"
        poll(lambda: not spool_files(rig))
        assert first.command("aggregate", "--drain").returncode == 0
        assert rig.client.hget(rig.keys.meta, "layout") == b"1"
        rig.serve()
        job.communicate("")
    assert totals(rig.drain()) == RESUMED
    for rank in rig.ranks(2, resume_from=2):
        rank.log_value("steps", 100, reduce="lifetime_sum")
        rank.flush()
    assert totals(rig.drain()) == [*RESUMED[:3], (224, "complete", 2)]


def test_its_aggregator_and_readers_refuse_layout_2_and_change_nothing(first, rig):
    first.job(-1, 3, 1)
    rig.drain()
    first.job(1, 4, 10)

    def stored():
        keys = dump(rig.client, rig.keys.base)
        return {name: key for name, key in keys.items() if name != ":lease"}

    before = stored()
    for ended in (
        first.command("aggregate", "--drain"),
        first.command("show", "run"),
        first.run("-c", "import runfold; runfold.Reader('run').latest()"),
    ):
        assert ended.returncode and "stored in layout 2; upgrade runfold" in ended.stderr
    assert stored() == before
    assert totals(rig.drain()) == RESUMED
