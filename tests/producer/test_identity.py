"""Rank, world size and launch, from the arguments or the launcher."""

import os
import subprocess
import sys

import pytest

from runfold.producer.process.identity import has_died, identify

UUID = "0f8fad5b-d9cb-469f-a165-70867728950e"
SLURM = {"SLURM_PROCID": "1", "SLURM_NTASKS": "2", "SLURM_JOB_ID": "77"}


@pytest.fixture
def who(monkeypatch):
    def under(environment, **given):
        defaults = dict.fromkeys(["worker", "world_size", "resume_from", "launch"])
        with monkeypatch.context() as patch:
            for name, value in environment.items():
                patch.setenv(name, value)
            return identify(**{**defaults, "guest": False, "default_launch": None, **given})

    return under


@pytest.mark.parametrize(
    ("environment", "worker", "size"),
    [
        ({"RANK": "3", "WORLD_SIZE": "8"}, "3", 8),
        ({"RANK": " 03 ", "WORLD_SIZE": "8\n"}, "3", 8),
        ({"RANK": "3"}, "3", None),
        ({"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "4"}, "2", 4),
        (SLURM, "1", 2),
        ({**SLURM, "SLURM_NTASKS": "64", "SLURM_STEP_NUM_TASKS": "4"}, "1", 4),
        ({**SLURM, "RANK": "9", "WORLD_SIZE": "16"}, "9", 16),
        ({**SLURM, "OMPI_COMM_WORLD_RANK": "5", "OMPI_COMM_WORLD_SIZE": "6"}, "5", 6),
    ],
)
def test_the_innermost_launcher_gives_rank_and_world_size(who, environment, worker, size):
    identity = who(environment)
    assert (identity.worker, identity.world_size, identity.lone) == (worker, size, False)


@pytest.mark.parametrize("environment", [{}, {"RANK": "-1"}, {"RANK": ""}, {"WORLD_SIZE": "1"}])
def test_with_no_rank_a_producer_is_lone_and_its_id_unique(who, environment):
    first, second = who(environment), who(environment)
    assert (first.lone, first.world_size) == (True, None)
    assert first.worker != second.worker


def test_arguments_come_before_the_launcher(who):
    assert who(SLURM, worker=7).worker == "7"
    assert who(SLURM, world_size=1).world_size == 1
    assert who(SLURM, launch="mine").launch == "mine"


def test_an_initialised_torch_distributed_comes_before_the_launcher(who, tmp_path):
    distributed = pytest.importorskip("torch.distributed")

    store = distributed.FileStore(str(tmp_path / "store"), 1)
    distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        identity = who(SLURM)
    finally:
        distributed.destroy_process_group()
    assert (identity.worker, identity.world_size) == ("0", 1)


def test_a_guest_ignores_the_rank_that_it_inherits(who):
    first, second = who(SLURM, guest=True), who(SLURM, guest=True)
    assert first.worker.startswith("guest/")
    assert (first.worker != second.worker, first.world_size) == (True, None)
    assert who(SLURM, guest=True, worker="evaluator").worker == "guest/evaluator"


@pytest.mark.parametrize(
    ("environment", "given", "message"),
    [
        ({"RANK": "two"}, {}, "RANK is 'two'"),
        ({}, {"worker": "guest/a"}, "pass guest=True"),
        ({}, {"world_size": 0}, "world_size must be from 1"),
        ({}, {"resume_from": -2}, "resume_from must be from -1"),
    ],
)
def test_a_mistake_is_named(who, environment, given, message):
    with pytest.raises(ValueError, match=message):
        who(environment, **given)


@pytest.mark.parametrize("run_id", ["none", "my-job"])
def test_a_torchrun_id_that_may_come_again_is_no_launch_id(who, run_id):
    assert who({"TORCHELASTIC_RUN_ID": run_id, "TORCHELASTIC_RESTART_COUNT": "1"}).launch is None


def test_each_job_and_each_restart_of_it_is_another_launch(who):
    torchrun = {"TORCHELASTIC_RUN_ID": UUID}
    launches = [
        who(torchrun).launch,
        who({**torchrun, "TORCHELASTIC_RESTART_COUNT": "1"}).launch,
        who(SLURM).launch,
        who({**SLURM, "SLURM_JOB_ID": "78"}).launch,
        who({**SLURM, "SLURM_RESTART_COUNT": "1"}).launch,
        who({**SLURM, "TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_RESTART_COUNT": "1"}).launch,
        who({"PMIX_NAMESPACE": "prterun-node-5@1"}).launch,
        who({"OMPI_MCA_ess_base_jobid": "123"}).launch,
        who(SLURM, default_launch="x" * 200).launch,
        who({"TORCHELASTIC_RESTART_COUNT": "1"}, default_launch="x" * 200).launch,
    ]
    assert len(set(launches) - {None}) == len(launches)
    assert who({**SLURM, "SLURM_PROCID": "0"}).launch == who(SLURM).launch


def test_a_copy_of_a_copy_belongs_to_the_first_producer(who):
    first = who({})
    assert first.for_copy().for_copy().parent == first.process


def test_only_a_process_of_this_machine_can_be_seen_to_have_died(who):
    own = who({}).process
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as ended:
        pass
    gone = own.replace(f"-{os.getpid()}-", f"-{ended.pid}-")
    assert (has_died(own), has_died(gone), has_died(f"elsewhere{gone}")) == (False, True, False)
