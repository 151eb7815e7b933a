"""Starts with no resume_from: which are the same script again, and which are another."""

import pytest


def run(worker, value, keys, iterations):
    """`keys` may give the keys for an iteration."""
    for iteration in iterations:
        names = keys(iteration) if callable(keys) else keys
        worker.flush(iteration, **dict.fromkeys(names.split(), value))
    worker.close()


def evaluating(iteration):
    return "v acc f1 recall" if iteration % 3 == 0 else "v"


def curve(value, iterations):
    return dict.fromkeys(iterations, value)


@pytest.fixture(params=["lone", "ranked", "named"])
def script(request, sim):
    """Runs a script to its end, under an aggregator that keeps up."""

    def script(name, *arguments, **header):
        kinds = {"ranked": (0, 1), "named": (name,)}
        kind = kinds.get(request.param)
        worker = sim.join(*kind, **header) if kind else sim.lone(**header)
        sim.step()
        run(worker, *arguments)
        sim.wait(5)

    return script


@pytest.mark.parametrize(
    ("before", "after"), [("v", "v a"), ("v", "v a b c"), ("v a b", "v"), (evaluating, "v")]
)
def test_a_rerun_with_more_or_fewer_keys_leaves_nothing_of_the_last(sim, script, before, after):
    script("train", 1, before, range(6))
    script("train", 2, after, range(3))
    assert [dict(each) for each in sim.reader().history()] == [curve(2, after.split())] * 3
    assert sim.column("v", attempt=0) == curve(1, range(6))


@pytest.mark.parametrize("scored", [[3], [0, 3], [3, 6]])
@pytest.mark.parametrize("training", [evaluating, "v lr norm acc f1 recall"])
def test_scoring_checkpoints_with_trainings_keys_hides_no_training(sim, script, training, scored):
    script("train", 1, training, range(8), resume_from=-1)
    for value in (2, 3):
        script("eval", value, "acc f1 recall", scored)
        assert sim.column("v") == curve(1, range(8))
        assert {n: sim.column("acc")[n] for n in (0, 3, 6)} == (
            curve(1, (0, 3, 6)) | curve(value, scored)
        )


@pytest.mark.parametrize("scored", [[3], [3, 5]])
def test_an_evaluation_that_has_all_of_trainings_keys_is_not_taken_for_it(sim, script, scored):
    script("train", 1, "v", range(8), resume_from=-1)
    script("eval", 2, "v acc f1", scored)
    script("eval", 3, "v acc f1", scored)
    assert sim.column("v") == curve(1, range(8)) | curve(3, scored)


def test_scoring_one_checkpoint_again_keeps_the_scores_of_the_others(sim, script):
    script("train", 1, "v", range(0, 8, 2))
    for value, checkpoint in enumerate((1, 3, 5, 1)):
        script("eval", value, "acc", [checkpoint])
    assert sim.column("acc") == {1: 3, 3: 1, 5: 2}
    assert sim.column("v") == curve(1, range(0, 8, 2))


def test_a_script_that_shares_a_key_with_a_live_training_does_not_supersede_it(sim):
    training, monitor = sim.join(0, 1), sim.lone()
    for iteration in range(4):
        training.flush(iteration, v=1, lr=1, norm=1)
        monitor.flush(iteration, lr=2)
        sim.step()
    sim.drain()
    assert (sim.column("v"), sim.column("lr")) == (curve(1, range(4)), curve(2, range(4)))


def test_named_workers_that_do_the_same_work_one_after_another_merge(sim):
    for shard in "abc":
        run(sim.join(shard), 1, "rows", [0])
        sim.wait(600)
    assert (sim.column("rows"), sim.get(0).workers) == ({0: 3}, 3)


def test_a_short_script_hears_of_an_overwrite_before_its_result_is_published(sim):
    run(sim.lone(), 1, "v lr", range(4))
    sim.wait(5)
    late = sim.lone()
    run(late, 2, "v acc f1", [2])
    sim.step()
    assert sim.get(2)["v"] == 1
    assert "the later values stand" in late.record().warning


def test_scoring_a_checkpoint_again_beside_a_live_training_blends_nothing(sim):
    training = sim.lone()
    for iteration in range(1, 5):
        training.flush(iteration, v=1)
        sim.wait(5)
        run(sim.lone(), iteration, "acc", [1])
        training.flush(iteration, lr=1)
        sim.wait(5)
        assert sim.column("acc") == {1: iteration}
    assert sim.column("v") == curve(1, range(1, 5))


def test_a_rerun_replaces_a_training_that_had_an_evaluator_beside_it(sim):
    training, evaluator = sim.lone(), sim.lone()
    for iteration in range(9):
        training.flush(iteration, v=1)
        if iteration % 3 == 2:
            evaluator.flush(iteration, acc=1)
    training.close()
    evaluator.close()
    run(sim.lone(), 2, "v", range(3))
    sim.drain()
    assert sim.column("v") == curve(2, range(3))


def test_a_resume_does_not_take_an_evaluation_with_trainings_keys_for_its_writer(sim, script):
    script("train", 1, evaluating, range(8))
    script("eval", 9, "acc f1 recall", [6])
    script("train", 2, evaluating, range(3))
    script("train", 3, evaluating, range(5, 8), resume_from=4)
    assert sim.column("v") == curve(1, range(5)) | curve(3, range(5, 8))


def test_a_resume_under_other_names_is_not_blended_with_the_job_that_still_runs(sim):
    old = [sim.join(name, launch="first") for name in "ab"]
    for iteration in range(6):
        if iteration == 3:
            new = [sim.join(name, launch="second", resume_from=1) for name in "cd"]
        for worker in old:
            worker.flush(iteration, v=1)
        for worker in new if iteration >= 3 else ():
            worker.flush(iteration - 1, v=10)
    sim.drain()
    assert sim.column("v") == {0: 2, 1: 2, 2: 20, 3: 20, 4: 20}


def test_a_guest_that_flushes_before_its_rerun_is_recognised_goes_with_that(sim):
    [first] = sim.ranks(1)
    for iteration in range(6):
        first.flush(iteration, loss=1)
    first.close()
    sim.wait(100)
    [second] = sim.ranks(1)
    sim.guest().flush(4, score=9)
    sim.drain()
    for iteration in range(3):
        second.flush(iteration, loss=2)
    sim.drain()
    assert (sim.column("score"), sim.column("score", attempt=0)) == ({4: 9}, {})
    assert sim.column("loss") == {0: 2, 1: 2, 2: 2}
