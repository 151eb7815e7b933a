"""From the workers' bytes to one result: in memory, and by the daemon's loop through Redis."""

import heapq
import itertools
from collections.abc import Callable

import numpy as np
from harness import Contender, race, ratio_heading, ratio_row, repeated, timed
from workloads import (
    Job,
    Served,
    agree,
    rllib_pickles,
    rllib_result,
    runfold_result,
    samples,
    scalars,
)

_ROUNDS = 15
_PERCENTS = (0, 50, 75, 90, 95, 99, 100)


def main(url: str) -> None:
    ratio_heading("Merging")
    _scalars(url)
    _percentiles(url, 10, 100_000, through_redis=True)
    _percentiles(url, 1_000, 1_000)
    _percentiles(url, 10, 1_000)
    _percentiles(url, 10, 100)


def _through_redis(served: Served, job: Job, consume: Callable[[], None]) -> Contender:
    """The time from a whole iteration waiting in the stream until `consume` is done with it."""
    iterations = itertools.count()

    def contender() -> float:
        served.append(job.snapshots(next(iterations)))
        return timed(consume)

    return contender


def _scalars(url: str) -> None:
    values = scalars(workers=1_000, keys=100)
    job, pickles = Job(values, "mean"), rllib_pickles(values, "mean")
    payloads, served, bare = job.snapshots(), Served(url), Served(url)
    seconds = race(
        {
            "RLlib": repeated(lambda: rllib_result(pickles)),
            "runfold": repeated(lambda: runfold_result(payloads)),
            "daemon": _through_redis(served, job, served.catch_up),
            "bare": _through_redis(bare, job, bare.read_and_acknowledge),
        },
        _ROUNDS,
    )
    theirs = rllib_result(pickles)
    for ours in (runfold_result(payloads), served.reader.get(_ROUNDS)):
        assert ours is not None
        agree([ours[key] for key in theirs], list(theirs.values()))
    against = "RLlib's unpickle, aggregate, compile"
    ratio_row("1,000 workers × 100 scalars", seconds["runfold"], against, seconds["RLlib"])
    ratio_row("The same through Redis", seconds["daemon"], "RLlib in memory", seconds["RLlib"])
    ratio_row("", seconds["daemon"], "a bare XREADGROUP and XACK", seconds["bare"])


def _percentiles(url: str, workers: int, each: int, through_redis: bool = False) -> None:
    values = samples(workers, each)
    job, pickles = Job(values, "percentiles"), rllib_pickles(values, "percentiles")
    payloads = job.snapshots()
    runs = [np.sort(own["return"]) for own in values]
    lists = [run.tolist() for run in runs]
    contenders: dict[str, Contender] = {
        "RLlib": repeated(lambda: rllib_result(pickles)),
        "runfold": repeated(lambda: runfold_result(payloads)),
        # These two start from sorted runs in memory: they neither decode nor validate.
        "`heapq.merge`": repeated(lambda: list(heapq.merge(*lists))),
        "`numpy.percentile`": repeated(lambda: np.percentile(np.concatenate(runs), _PERCENTS)),
    }
    served, bare = Served(url), Served(url)
    if through_redis:
        contenders["bare"] = _through_redis(bare, job, bare.read_and_acknowledge)
        contenders["daemon"] = _through_redis(served, job, served.catch_up)
    seconds = race(contenders, _ROUNDS)
    theirs = rllib_result(pickles)["return"]
    for ours in (runfold_result(payloads), *served.reader.history()):
        answers = [ours[f"return:p{percent}"] for percent in _PERCENTS]
        agree(answers, [theirs[percent] for percent in _PERCENTS])
        agree(answers, np.percentile(np.concatenate(runs), _PERCENTS))
    work = f"Percentiles, {workers:,} × {each:,}"
    ratio_row(work, seconds["runfold"], "RLlib", seconds["RLlib"])
    for name in ("`heapq.merge`", "`numpy.percentile`"):
        ratio_row("", seconds["runfold"], name, seconds[name])
    if through_redis:
        ours_s, theirs_s = seconds["daemon"], seconds["RLlib"]
        ratio_row("The same through Redis", ours_s, "RLlib in memory", theirs_s)
        ratio_row("", ours_s, "a bare XREADGROUP and XACK", seconds["bare"])
