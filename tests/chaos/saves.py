"""Faults of a run that has a history. They are called like those of faults.py."""

import os
import signal

from chaos import faults

_STEPS_OF_A_SAVE = 13  # Files written, deleted and moved.


class Tiered(faults.Single):
    """One server, which keeps only the newest results."""


def kill_aggregator_in_a_save(job, servers, draw):
    victim = job.signal_in_a_save(signal.SIGKILL, draw.randrange(_STEPS_OF_A_SAVE))
    victim.join()
    job.aggregators.remove(victim)
    job.owner()


def pause_aggregator_in_a_save(job, servers, draw):
    """Until its standby has saved too, so that it wakes among files that it does not know."""
    paused = job.signal_in_a_save(signal.SIGSTOP, draw.randrange(_STEPS_OF_A_SAVE))
    job.until(lambda: job.owner() is not paused)
    job.wait_for_a_save()
    os.kill(paused.pid, signal.SIGCONT)


def take_the_store_away(job, servers, draw):
    """Results must go on coming, and a worker that is killed meanwhile leaves late data."""
    with job.mount.away():
        job.wait_until_published(job.iteration + 10)
        faults.kill_worker(job, servers, draw)
        job.restore()
        job.wait_until_published(job.iteration + 20)


def wipe_redis(job, servers, draw):
    """Under its clients' feet, once a dead worker's values are nowhere but in history."""
    faults.kill_worker(job, servers, draw)
    job.restore()
    job.settle()
    job.expect_a_wipe()
    servers.server.client.flushall()


def restart_redis_empty(job, servers, draw):
    job.expect_a_wipe()
    servers.server.kill()
    faults.outage(job, draw, loses_writes=True)
    for file in servers.server.folder.glob("appendonlydir/*"):
        file.unlink()
    servers.server.start()
