"""Runs that 99c2263 stored in layout 1. If one of these fails, mend the code, never the fixture."""

from itertools import count
from pathlib import Path

import pytest

from support.old_runs import OldRun
from support.stored import dump

RUNS = Path(__file__).parents[1] / "fixtures" / "v1-runs"
NAMES = sorted(path.stem for path in RUNS.glob("*.json"))


@pytest.fixture
def old_run(simulate):
    return lambda name: OldRun(RUNS / f"{name}.json", simulate)


def as_read_now(name, readings):
    """Layout 1 froze an earlier attempt's totals and `latest`, though results that it shared with
    the next one took late values. They now agree with those results.
    """
    first = readings[0]
    if name == "cut_off":
        for result in *first["results"], first["latest"]:
            result["steps"] = 5 + 2 * (result[":iteration"] + 1)  # A guest has added the 5.
        first["latest"] = first["results"][0] | first["latest"]
    if name == "with_guests":
        first["latest"]["late_100"] = 1
    return readings


@pytest.mark.parametrize("name", NAMES)
def test_every_attempt_reads_as_it_did_before_and_after_and_goes_on_as_it_would_have(old_run, name):
    run = old_run(name)
    assert (run.layout(), run.read()) == (1, run.stored["read"])
    run.migrate()
    assert (run.layout(), run.read()) == (2, as_read_now(name, run.stored["read"]))
    assert not list(run.sim.client.scan_iter(f"{run.sim.keys.base}:attempt:*", 100_000))
    run.sim.drain()
    assert run.read() == as_read_now(name, run.stored["read once drained"])
    assert [start.warnings for start in run.sim.tree().starts if start.warnings] == []


@pytest.mark.parametrize("name", NAMES)
def test_a_migration_that_is_cut_short_at_each_commit_in_turn_shows_no_sign_of_it(old_run, name):
    run = old_run(name)
    for commits in count():
        run.migrate(commits)
        if run.layout() == 2:
            break
        assert run.read() == run.stored["read"]
    assert commits > 2
    assert run.read() == as_read_now(name, run.stored["read"])


def test_layers_of_results_that_have_gone_since_an_earlier_try_do_not_come_back(old_run):
    stored = []
    for commits in 0, 2:
        run = old_run("rank_restarted")
        run.migrate(commits)
        keys = run.sim.keys
        run.sim.client.zrem(keys.current.iterations, 0)  # As keep_iterations does in layout 1.
        run.migrate()
        stored.append(dump(run.sim.client, keys.prefix)[f":{{{keys.run}}}:layers"])
    assert stored[0] == stored[1]


@pytest.mark.parametrize(
    ("name", "kept", "total"),
    [
        ("resumed_three_times", 5, 2 * 2 + 2 * 100 + 2 * 2000),
        ("resumed_three_times", 0, 2),
        ("trimmed", 1, 2 * 2),
        ("trimmed", 4, 3 * 2 + 2 * 200),
        ("trimmed", 8, 9 * 2),  # Only attempt 0 got that far.
        ("with_guests", 2, 2 * 2 + 200),
        ("cut_off", 4, 5 + 2 * 2 + 3 * 200),
        ("scripts_run_again", 1, 2 * 10),
        ("rank_restarted", 3, 2 * 2 + 11 + 20),
    ],
)
def test_a_resume_goes_on_from_the_right_total(old_run, name, kept, total):
    sim = (run := old_run(name)).sim
    sim.skip(600)
    for worker in sim.ranks(2, resume_from=kept):
        worker.flush(kept + 1, steps=0.25, loss=1)
    sim.drain()
    result, attempts = sim.get(kept + 1), len(run.stored["read"])
    assert (result["steps"], result.status, result.attempt) == (total + 0.5, "complete", attempts)


def test_a_checkpoint_between_two_flushes_is_the_newest_attempts_though_an_older_got_further(
    old_run,
):
    sim = old_run("flushed_every_ten").sim
    sim.join(0, 1, resume_from=25).flush(30, steps=0.5, loss=1)
    sim.drain()
    assert sim.column("steps") == {0: 1, 10: 101, 20: 201, 30: 201.5}


def test_the_script_run_again_takes_the_place_of_the_stored_one(old_run):
    sim = old_run("rank_restarted").sim
    for worker in sim.ranks(2):
        worker.flush(0, steps=7, loss=1)
    sim.drain()
    assert (sim.column("steps"), len(sim.column("steps", attempt=0))) == ({0: 14}, 5)


@pytest.mark.parametrize("name", ["rank_restarted", "trimmed"])
def test_another_script_hides_nothing(old_run, name):
    sim = (run := old_run(name)).sim
    sim.lone().flush(0, accuracy=1)
    sim.drain()
    stored = run.stored["read"][-1]["results"]
    assert sim.column("steps") == {each[":iteration"]: each["steps"] for each in stored}
