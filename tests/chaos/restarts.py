"""Faults that end workers and start them again. They are called like those of faults.py."""

import time

from chaos.roles import CHECKPOINT_EVERY, RANKS


def terminate_worker(job, servers, draw):
    """One gets SIGTERM, and comes back while the others go on."""
    time.sleep(draw.uniform(0, 0.5))
    job.terminate_workers([draw.randrange(RANKS)])


def resume_after_sigterm(job, servers, draw):
    """As when a job is preempted."""
    _pass_a_checkpoint(job, draw)
    job.terminate_workers(range(RANKS))
    job.start_again(job.checkpoint, resumes=True)


def resume_from_an_old_checkpoint(job, servers, draw):
    _end(job, draw)
    job.start_again(draw.choice([-1, *range(0, job.checkpoint, CHECKPOINT_EVERY)]), resumes=True)


def resume_wrongly_and_then_rightly(job, servers, draw):
    """The second resume goes on from an attempt that the first one had left."""
    job.wait_until_flushed(6 * CHECKPOINT_EVERY)
    _end(job, draw)
    right, wrong = job.checkpoint, draw.choice([-1, 0])
    job.start_again(wrong, resumes=True)
    job.wait_until_flushed(wrong + draw.randint(1, 3))
    job.terminate_workers(range(RANKS))
    job.start_again(right, resumes=True)


def resume_before_the_spools_are_synced(job, servers, draw):
    """The job is killed in an outage, past a checkpoint that Redis hears of only afterwards."""
    servers.server.kill()
    _pass_a_checkpoint(job, draw)
    _kill(job)
    servers.server.start()
    job.start_again(job.checkpoint, resumes=True)
    job.owner()
    job.wait_until_flushed(job.iteration + CHECKPOINT_EVERY)


def rerun(job, servers, draw):
    """With no `resume_from`: from the first iteration that the run still has, or a later one."""
    _end(job, draw)
    repeatable = list(filter(job.starts[-1].is_promised, range(job.checkpoint + 1)))
    job.start_again(draw.choice([repeatable[0], draw.choice(repeatable)]) - 1, resumes=False)


def _pass_a_checkpoint(job, draw):
    began = job.iteration
    job.until(lambda: job.checkpoint >= began)
    time.sleep(draw.uniform(0, 0.4))


def _end(job, draw):
    _pass_a_checkpoint(job, draw)
    if draw.random() < 0.5:
        job.terminate_workers(range(RANKS))
    else:
        _kill(job)


def _kill(job):
    for rank in range(RANKS):
        job.kill_worker(rank)
