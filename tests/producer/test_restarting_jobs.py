"""Jobs that are restarted in everyday ways, from real Producers to what a user reads."""

import os
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest

from runfold import Producer
from runfold.producer.batches import Batch
from runfold.producer.delivery.spool_clocks import Beginning, Extent, offsets_s
from support.commands import in_process
from support.delivery import close_at_once, complaints, spool_files
from support.ports import free_port
from support.servers import poll

HOUR_S = 3600


def train(ranks, iterations, v=1, steps=1):
    for iteration in iterations:
        for producer in ranks:
            producer.log_value("v", v)
            producer.log_value("steps", steps, reduce="lifetime_sum")
            producer.flush(iteration)
    return ranks


def close(ranks):
    for producer in ranks:
        assert producer.close(30)[1:] == (0, 0)


@contextmanager
def launched(**variables):
    with mock.patch.dict(os.environ, {name: str(v) for name, v in variables.items()}):
        yield


@contextmanager
def clock_off_by(seconds):
    true_time, make_batch = time.time, Batch.__init__

    def make_batch_then(batch, *arguments, **named):  # Its default holds on to the true clock.
        make_batch(batch, *arguments, **named)
        batch.wall_time += seconds

    with (
        mock.patch("time.time", lambda: true_time() + seconds),
        mock.patch.object(Batch, "__init__", make_batch_then),
    ):
        yield


class Story:
    """A run with a live aggregator, and what its user is shown."""

    def __init__(self, rig, runfold, caplog):
        self.rig, self.runfold, self._caplog = rig, runfold, caplog

    def job(self, size, iterations, v=1, **arguments):
        close(train(self.rig.ranks(size, **arguments), iterations, v))

    def offline_job(self, size, iterations, v=1, **arguments):
        url = f"redis://127.0.0.1:{free_port()}"
        ranks = [
            Producer(self.rig.run, url=url, worker=n, world_size=size, **arguments)
            for n in range(size)
        ]
        for producer in train(ranks, iterations, v):
            assert close_at_once(producer) == (0, len(iterations), 0)

    def curve(self, key, attempt=None):
        self.rig.drain()
        return {r.iteration: r[key] for r in self.rig.reader(attempt=attempt).history() if key in r}

    def about(self, name):
        return [getattr(result, name) for result in self.rig.drain().history()]

    def status(self):
        self.rig.drain()
        return " ".join(self.runfold("status", self.rig.run).out.split())

    def check_warning(self, text, ranks):
        """Its workers stay until they have heard, as a job of more than a moment does."""
        poll(lambda: any(text in each and "worker '" in each for each in complaints(self._caplog)))
        close(ranks)
        assert text in self.status()


@pytest.fixture
def story(rig, capsys, caplog, monkeypatch):
    monkeypatch.setenv("RUNFOLD_HEARTBEAT_S", "0.1")
    rig.serve()
    return Story(rig, in_process(capsys), caplog)


def test_a_ranked_script_run_again_replaces_its_whole_curve(story, rig):
    with launched(RANK=0, WORLD_SIZE=1):
        close(train([rig.producer()], range(6)))
        story.check_warning("begins a new attempt", train([rig.producer()], range(3), v=2))
    assert story.curve("v") == dict.fromkeys(range(3), 2)
    assert story.curve("v", attempt=0) == dict.fromkeys(range(6), 1)


def test_a_rerun_with_another_flush_interval_keeps_no_point_of_the_last_between_its_own(story):
    story.job(1, range(10, 60, 10))
    story.job(1, range(4, 24, 4), v=2)
    assert story.curve("steps") == {4: 1, 8: 2, 12: 3, 16: 4, 20: 5}


def test_a_rerun_that_notes_something_at_iteration_0_first_keeps_what_led_to_its_checkpoint(
    story, rig
):
    story.job(1, range(6))
    (producer,) = rig.ranks(1)
    producer.log_value("parameters", 7)
    producer.flush(0)
    close(train([producer], (4, 5), v=2))
    assert story.curve("v") == {0: 1, 1: 1, 2: 1, 3: 1, 4: 2, 5: 2}


def test_a_rerun_that_shares_no_iteration_with_the_last_is_warned(story, rig):
    story.job(1, (9, 19, 29))
    story.check_warning("among that one's iterations", train(rig.ranks(1), (0, 10), v=2))
    assert story.curve("v") == {0: 2, 9: 1, 10: 2, 19: 1, 29: 1}


def test_two_trainings_in_one_process_of_one_slurm_job_are_two_attempts(story, rig):
    with launched(SLURM_JOB_ID=7, SLURM_PROCID=0, SLURM_NTASKS=1):
        for count in 4, 2:
            close(train([rig.producer(resume_from=-1)], range(count), v=count))
    assert story.curve("v") == {0: 2, 1: 2}
    assert story.curve("v", attempt=0) == dict.fromkeys(range(4), 4)


def test_ranks_whose_agents_count_restarts_differently_are_one_start(story, rig):
    for counts, kept, stop in ((0, 0), -1, 7), ((0, 1), 4, 12):
        ranks = []
        for rank, count in enumerate(counts):
            with launched(SLURM_JOB_ID=7, TORCHELASTIC_RESTART_COUNT=count):
                ranks.append(rig.producer(rank, 2, resume_from=kept))
        close(train(ranks, range(kept + 1, stop), steps=100))
    assert (story.curve("steps")[11], story.about("status")) == (2400, ["complete"] * 12)


def test_a_smaller_job_with_the_same_launch_id_and_checkpoint_starts_afresh(story):
    story.job(2, range(5), launch="job", resume_from=-1)
    story.job(1, range(8), launch="job", resume_from=-1)
    assert story.curve("steps") == {n: n + 1 for n in range(8)}


def test_a_start_from_nothing_that_flushes_nothing_does_not_cost_the_history(story, rig):
    story.job(2, range(6))
    story.job(2, [], resume_from=-1)
    story.check_warning("goes on from attempt 0", train(rig.ranks(2, resume_from=5), (6, 7)))
    assert story.curve("steps") == {n: 2 * n + 2 for n in range(8)}


def test_a_resume_that_logs_its_checkpoints_iteration_again_replaces_it(story, rig):
    story.job(4, range(6))
    ranks = train(rig.ranks(2, resume_from=3), (3, 4), v=2)
    story.check_warning("from iteration 3 on, and the later values stand", ranks)
    assert story.curve("v") == {0: 1, 1: 1, 2: 1, 3: 2, 4: 2}
    assert story.curve("steps") == {0: 4, 1: 8, 2: 12, 3: 14, 4: 16}


def test_a_resume_from_far_past_the_end_warns_and_its_results_wait_for_every_worker(story, rig):
    story.job(2, range(6))
    first, second = rig.ranks(2, resume_from=1000)
    train([first], [6])
    rig.send()
    poll(lambda: rig.client.sismember(rig.keys.waiting, 6))
    train([second], [6])
    result = rig.reader().wait(6, 30)
    assert (result.status, result.revision, result["steps"]) == ("complete", 0, 14)
    story.check_warning("has results only up to iteration 5", [first, second])


def test_ranks_that_resume_from_different_checkpoints_go_on_from_the_lowest(story, rig):
    story.job(2, range(6))
    ranks = [rig.producer(n, 2, launch="job", resume_from=kept) for n, kept in enumerate((3, 2))]
    train(ranks[1:], [3], v=2)
    story.check_warning("disagree on resume_from (2, 3)", train(ranks, (4, 5), v=2))
    assert story.curve("steps") == {0: 2, 1: 4, 2: 6, 3: 7, 4: 9, 5: 11}
    assert story.about("attempt") == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize("errors_s", [(HOUR_S, 0), (0, -HOUR_S)])
def test_a_clock_that_is_an_hour_out_keeps_no_launch_from_resuming(story, rig, errors_s):
    for number, (error_s, kept, stop) in enumerate(zip(errors_s, (-1, 3), (6, 5), strict=True)):
        given = {"launch": f"job-{number}", "resume_from": kept}
        ranks = [rig.producer(1, 2, **given)]
        rig.send()
        with clock_off_by(error_s):
            close(train([rig.producer(0, 2, **given)], range(kept + 1, stop), v=number))
        close(train(ranks, range(kept + 1, stop), v=number))
    assert story.curve("steps") == {n: 2 * n + 2 for n in range(5)}
    assert (story.about("attempt"), rig.dead_letters()) == ([0, 0, 0, 0, 1], [])


@pytest.mark.parametrize("errors_s", [(0, 0), (HOUR_S, 0), (0, -HOUR_S)])
def test_a_job_and_its_resume_that_had_no_server_are_synced_whole(story, rig, errors_s):
    with clock_off_by(errors_s[0]):
        story.offline_job(1, range(6))
    with clock_off_by(errors_s[1]):
        story.offline_job(1, range(5, 100), v=2, resume_from=4)
    assert (story.runfold("sync").status, spool_files(rig)) == (0, [])
    assert story.curve("v") == {n: 1 if n < 5 else 2 for n in range(100)}
    assert (story.curve("steps")[99], story.curve("steps", attempt=0)[5]) == (100, 6)
    assert "clocks" not in story.status()


def test_a_live_job_resumes_from_one_whose_spool_comes_later(story, rig):
    with clock_off_by(HOUR_S):
        story.offline_job(2, range(6))
    story.job(2, (4, 5), v=2, resume_from=3)
    assert story.runfold("sync").status == 0
    assert story.curve("v") == {0: 1, 1: 1, 2: 1, 3: 1, 4: 2, 5: 2}
    assert story.curve("steps")[5] == 12


def test_spools_gathered_from_two_folders_are_ordered_by_clocks_with_a_warning(story, rig):
    folder = rig.settings().spool_dir
    with launched(RUNFOLD_SPOOL_DIR=Path("elsewhere").absolute()):
        story.offline_job(1, range(6))
    story.offline_job(1, [4], v=2, resume_from=3)
    for file in Path("elsewhere").iterdir():
        file.rename(folder / file.name)
    assert story.runfold("sync").status == 0
    assert story.curve("v") == {0: 1, 1: 1, 2: 1, 3: 1, 4: 2}
    assert "by the machines' clocks" in story.status()


def test_the_files_that_a_spool_names_come_before_it_though_the_folders_clock_was_set_back():
    files = {"a": Extent("A", 10, 5000, 5100), "b": Extent("B", 10, 3000, 3100)}
    files["c"] = Extent("C", 10, 100, 200)
    beginnings = {
        "A": Beginning(time=5000, folder_ahead_s=0, found={}),
        "B": Beginning(time=3000, folder_ahead_s=0, found={"a": 10}),
        "C": Beginning(time=100, folder_ahead_s=0, found={"a": 10, "b": 10}),
    }
    offsets = offsets_s(beginnings, files)
    times = [t + offsets[s.process] for s in files.values() for t in (s.first, s.last)]
    assert times == sorted(times) and offsets["C"] == 0


def test_a_named_file_that_has_grown_since_was_written_beside_the_spool_and_is_not_moved():
    files = {"a": Extent("A", 99, 100, 900), "b": Extent("B", 10, 101, 900)}
    beginnings = {"B": Beginning(time=101, folder_ahead_s=0, found={"a": 10, "gone": 5})}
    assert not any(offsets_s(beginnings, files).values())


def test_mpich_ranks_that_share_one_slurm_task_are_separate_workers(story, rig):
    ranks = []
    for rank in range(4):
        with launched(SLURM_JOB_ID=7, SLURM_PROCID=0, SLURM_NTASKS=1, PMI_RANK=rank, PMI_SIZE=4):
            ranks.append(rig.producer())
    close(train(ranks, [0]))
    assert (story.curve("steps"), story.about("workers")) == ({0: 4}, [4])


def test_a_late_total_for_a_sealed_result_that_someone_deleted_stops_nothing(rig):
    ranks = train(rig.ranks(1), range(3))
    rig.drain(seal_bytes=1)
    assert not rig.reader().by_worker(1, "steps")
    rig.client.delete(rig.keys.current.result(1))
    with rig.producer(guest=True) as guest:
        guest.log_value("frames", 5, reduce="lifetime_sum")
        guest.flush(1)
    train(ranks, [3])
    assert {r.iteration: r["steps"] for r in rig.drain().history()} == {0: 1, 2: 3, 3: 4}
    assert [reason.partition(":")[0] for reason in rig.dead_letters()] == ["sealed"]


@pytest.mark.parametrize("wrong", [-1, 1, 7])
def test_with_keep_iterations_the_right_resume_brings_back_what_a_wrong_one_hid(rig, wrong):
    for kept, stop, v in (-1, 12, 1), (wrong, wrong + 3, 2), (11, 13, 3):
        close(train(rig.ranks(2, resume_from=kept), range(kept + 1, stop), v, steps=v))
        reader = rig.drain(keep_iterations=4)
    results = {result.iteration: (result["v"], result["steps"]) for result in reader.history()}
    assert results == {9: (1, 20), 10: (1, 22), 11: (1, 24), 12: (3, 30)}
