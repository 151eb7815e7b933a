import logging

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, register_tracker_class
from pytest import approx

import runfold
from support.beside import assert_shows, tensorboard_points


@pytest.mark.timeout(300)
def test_two_ranks_beside_the_tensorboard_tracker(rig, torchrun):
    ledgers = torchrun("accelerate_job.py")
    rig.drain()
    main, resumed, everyone = map(runfold.Reader, ("main", "resumed", "all"))
    for reader, workers in ((main, 1), (resumed, 1), (everyone, 2)):
        assert {(r.status, r.workers) for r in reader.history()} == {("complete", workers)}

    assert_shows(main, tensorboard_points("logs/main-False"), but_for="eval/note")
    assert main.get(2)["eval/note"] == "fine"
    assert main.config() == {"lr": 0.05, "resumes": False}

    first = tensorboard_points("logs/resumed-False")
    kept = {at: value for at, value in first.items() if at[0] <= 4}
    assert_shows(resumed, kept | tensorboard_points("logs/resumed-True"), but_for="eval/note")
    assert_shows(runfold.Reader("resumed", attempt=0), first, but_for="eval/note")
    assert resumed.config()["resumes"] is True

    means = {(step, "own/loss"): mean for step, mean in enumerate(np.mean(ledgers, axis=0), 1)}
    assert_shows(everyone, tensorboard_points("logs/all-False") | means, but_for="eval/note")
    assert everyone.by_worker(8, "own/loss") == approx({"0": ledgers[0][-1], "1": ledgers[1][-1]})


def test_by_its_registered_name_with_all_that_scripts_log(rig, failures, caplog, monkeypatch):
    monkeypatch.setitem(LOGGER_TYPE_TO_CLASS, "runfold", None)  # So that it is taken out again.
    with pytest.warns(UserWarning, match="already registered"):
        register_tracker_class(runfold.AccelerateTracker)
    accelerator = Accelerator(cpu=True, log_with="runfold")
    accelerator.init_trackers("run", init_kwargs={"runfold": {"resume_from": 9}})
    accelerator.get_tracker("runfold", unwrap=True).log_values("own", [1, 3])
    accelerator.log({"loss": torch.tensor(0.5), "eval": {"f1": np.float32(0.25)}, "none": None})
    accelerator.log({"loss": 0.25, "figure": object()}, log_kwargs={"runfold": {"commit": True}})
    accelerator.log({"loss": 0.125}, step=torch.tensor(20))
    accelerator.get_tracker("runfold").log_images({"samples": []}, step=20)
    accelerator.end_training()
    expected = {(10, "own"): 2, (10, "loss"): 0.5, (10, "eval/f1"): 0.25, (11, "loss"): 0.25}
    found = {
        (r.iteration, k): v for r in rig.drain().history() for k, v in r.items() if ":" not in k
    }
    assert found == expected | {(20, "loss"): 0.125}
    warnings = " ".join(r.getMessage() for r in caplog.records if r.levelno == logging.WARNING)
    assert "'figure' is left out" in warnings and "images and tables" in warnings
    assert failures() == []
