"""A script's command line and commit, as its run's record has them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import runfold
from support.needs import need

SCRIPT = """
import multiprocessing, sys, runfold

def train(run):
    with runfold.Producer(run, worker=0, world_size=1) as metrics:
        metrics.flush(0)
        sys.stdin.read() if run == "slow" else None

if __name__ == "__main__":
    # On a busy machine git may take longer than a close waits.
    from runfold.producer.process import provenance
    provenance._AWAITED_S = 0 if sys.argv[1] == "slow" else 60
    provenance._SHARE_OF_CLOSE = 0.9
    if sys.argv[1] == "spawned":
        child = multiprocessing.get_context("spawn").Process(target=train, args=("spawned",))
        child.start()
        child.join()
    else:
        train(sys.argv[1])
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "train.py").write_text(SCRIPT)
    return Path("code", "train.py")


def git(*arguments):
    who = "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    command = need(shutil.which("git"), "git"), "-C", "code", *who, *arguments
    return subprocess.check_output(command, text=True).strip()


def record_after(rig, script, run, *arguments, **variables):
    subprocess.run(
        [sys.executable, script, run, *arguments], check=True, env=os.environ | variables
    )
    rig.drain()
    return runfold.runs(run)[0].record


def test_the_commit_is_that_of_the_scripts_repository_and_says_if_it_was_changed(rig, script):
    git("init", "--quiet")
    git("add", ".")
    git("commit", "--quiet", "--message", "first")
    Path("code", "untracked.txt").touch()
    clean = record_after(rig, script, "clean", "--api-key", "hunter2")
    assert (clean.commit, clean.dirty) == (git("rev-parse", "HEAD"), False)
    assert clean.command.endswith(" code/train.py clean --api-key ***")
    script.write_text(SCRIPT + "# Changed.\n")
    assert record_after(rig, script, "dirty").dirty is True


def test_with_no_git_there_is_no_commit_and_no_complaint(rig, script, capfd):
    record = record_after(rig, script, "plain", PATH="")
    assert (record.commit, record.dirty, "python" in record.versions) == (None, None, True)
    assert "git" not in capfd.readouterr().err


def test_a_spawned_worker_has_its_parents_command(rig, script):
    assert record_after(rig, script, "spawned").command.endswith("train.py spawned")


def test_a_git_that_hangs_holds_up_neither_results_nor_the_exit(rig, script, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    (tmp_path / "git").write_text(f"#!/bin/sh\nread line < '{gate}'\nexit 1\n")
    (tmp_path / "git").chmod(0o755)
    rig.run = "slow"
    rig.serve()
    command, variables = [sys.executable, script, "slow"], os.environ | {"PATH": str(tmp_path)}
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=variables) as job:
        rig.reader().wait(0, timeout=60)
        with gate.open("w"):  # It opens once git is waiting, and lets git go when it closes.
            job.stdin.close()
            assert job.wait(60) == 0
    assert runfold.runs("slow")[0].record.command.endswith("train.py slow")
