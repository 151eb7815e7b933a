"""Compute nodes that have only a shared folder, and a login node that follows their spools."""

import signal
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from textwrap import dedent

import pytest

from runfold.reader.sources.opening import open_source
from support.commands import Command
from support.delivery import spool_files
from support.examples import started
from support.servers import poll

RANKS = 3
JOB = dedent("""
    import errno, fcntl, pathlib, socket, sys, time

    def refuse(*_, **__):
        raise OSError(errno.ENOSYS, "not on a compute node")

    fcntl.flock = socket.socket.connect = refuse
    from runfold import Producer
    from runfold.producer.process import identity

    identity._machine = lambda: "0therhost"  # The login node can't look this process up.
    rank, first, stop = map(int, sys.argv[1:])
    metrics = Producer("run", worker=rank, world_size=3, resume_from=first - 1 if first else None)
    for iteration in range(first, stop):
        while not pathlib.Path(f"go-{first}-{iteration}").exists():
            time.sleep(0.01)
        time.sleep(0.1 * rank)
        metrics.log_value("loss", 1000 * first + iteration + rank)
        metrics.log_value("samples", 10, reduce="lifetime_sum")
        metrics.flush(iteration)
    """)


@pytest.fixture
def stack(monkeypatch):
    Path("job.py").write_text(JOB)
    for name, value in {"OFFLINE": 1, "HEARTBEAT_S": 0.2, "SPOOL_BYTES": 16_000}.items():
        monkeypatch.setenv(f"RUNFOLD_{name}", str(value))
    with ExitStack() as stack:
        yield stack


def test_curves_are_live_and_exact_through_a_requeue_a_new_follower_and_an_outage(
    own_server, own_rig, stack
):
    rig, reader = own_rig, own_rig.reader()
    own_server.options += ["--appendonly", "yes", "--appendfsync", "always"]
    own_server.start()
    rig.serve()
    run = stack.enter_context(closing(open_source(rig.settings()))).run("run")

    def submit(first, stop):
        commands = ([sys.executable, "job.py", rank, first, stop] for rank in range(RANKS))
        with open("job.log", "a") as log:
            return [stack.enter_context(started(each, stderr=log)) for each in commands]

    def go(first, iterations):
        for iteration in iterations:
            Path(f"go-{first}-{iteration}").touch()

    def see(first, iterations):
        """Each is whole when it is first published."""
        for iteration in iterations:
            go(first, [iteration])
            reader.wait(iteration, 60)
            result = poll(
                lambda n=iteration: (r := reader.get(n)) and r.attempt == bool(first) and r
            )
            assert (result.status, result.revision) == ("complete", 0)

    def states():
        return [worker.state for worker in run.health().workers]

    follower, ranks = stack.enter_context(Command("sync", "--follow")), submit(0, 99)
    poll(lambda: states() == ["live"] * RANKS, 90)
    see(0, range(4))

    follower.finish(signal.SIGKILL)
    go(0, range(4, 7))
    follower = stack.enter_context(Command("sync", "--follow", "--json"))
    see(0, range(4, 9))
    assert states() == ["live"] * RANKS

    for process in ranks:
        process.kill()
        process.wait()
    ranks = submit(6, 14)
    poll(lambda: run.health().attempt == 1 and states() == ["live"] * RANKS, 90)
    see(6, range(6, 9))

    own_server.kill()
    go(6, range(9, 14))
    follower.wait_for("trying again")
    assert [process.wait(60) for process in ranks] == [0] * RANKS
    own_server.start()
    reader.wait(13, 60, complete=True)
    poll(lambda: len(spool_files(rig)) == RANKS)  # The last file of each rank that was killed.

    results = [(r["loss"], r["samples"], r.status) for r in reader.history()]
    assert results == [(6000 * (n > 5) + n + 1, 30 * (n + 1), "complete") for n in range(14)]
    assert [r["loss"] for r in rig.reader(attempt=0).history()] == [n + 1 for n in range(9)]
    health = run.health()
    assert (health.lost, health.duplicates, health.refused) == (0, 0, 0)
    assert (states(), Path("job.log").read_text()) == (["closed"] * RANKS, "")
    ended = follower.finish(signal.SIGTERM)
    assert (ended.status, sum(each["sent"] for each in ended.json())) == (0, RANKS * (5 + 8))
