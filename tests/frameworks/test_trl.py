import pytest
from pytest import approx

import runfold
from support.beside import assert_shows, tensorboard_points

OUR_OWN = "train/", "time/"


def logged_by(name):
    points = tensorboard_points(f"logs/{name}")
    return {(step, tag.replace("train/", "trainer/", 1)): v for (step, tag), v in points.items()}


@pytest.mark.timeout(300)
def test_sft_dpo_and_grpo_on_two_ranks_beside_the_tensorboard_callback(rig, torchrun):
    ledgers = torchrun("trl_job.py")
    rig.drain()
    readers = {run: runfold.Reader(run, attempt=0) for run in ("sft", "dpo", "grpo")}
    for name, reader in readers.items():
        assert_shows(reader, logged_by(name), but_for=OUR_OWN)
        for result in reader.history():
            batches = slice(2 * result.iteration - 4, 2 * result.iteration)
            assert (result.status, result.workers) == ("complete", 2)
            assert result["train/loss"] == approx(result["trainer/loss"], rel=1e-4, abs=1e-6)
            assert reader.by_worker(result.iteration, "train/loss").keys() == {"0", "1"}
            assert result["train/tokens:delta"] == sum(sum(each[name][batches]) for each in ledgers)
            assert [result[f"time/{span}:count"] for span in ("forward", "step")] == [8, 4]
    assert {"trainer/rewards/margins", "eval/rewards/margins"} <= readers["dpo"].get(4).keys()
    assert {"trainer/reward", "eval/reward"} <= readers["grpo"].get(4).keys()
    assert readers["grpo"].config()["num_generations"] == 2

    kept = {at: value for at, value in logged_by("sft").items() if at[0] <= 2}
    assert_shows(runfold.Reader("sft"), kept | logged_by("sft-resumed"), but_for=OUR_OWN)
