"""What the daemon's loop gets through with a history on, in its CPU time and Redis's together."""

import itertools
import tempfile
import time
from collections.abc import Callable, Sequence
from statistics import median

from harness import (
    Contender,
    figure,
    heading,
    race,
    ratio_heading,
    ratio_row,
    ratios,
    row,
    spread,
    timed,
)
from workloads import (
    Job,
    Reduce,
    Served,
    Values,
    agree,
    rllib_pickles,
    rllib_result,
    samples,
    scalars,
)

from runfold.aggregator.service.tuning import tune_process
from runfold.core.stored.keys import GROUP

_ROUNDS = 5
_REDUCERS = ("mean", "ema", "sum", "min", "max")


def main(url: str) -> None:
    tune_process()
    with tempfile.TemporaryDirectory() as history:
        ratio_heading("By the daemon")
        values = scalars(workers=100, keys=100)
        reducers = dict(zip(values[0], itertools.cycle(_REDUCERS)))
        work = "100 workers × 100 scalars of five reducers"
        _against_rllib(work, Served(url, history=history), values, reducers, each_round=400)
        values, work = samples(10, 100_000), "Percentiles, 10 × 100,000"
        _against_rllib(work, Served(url, history=history), values, "percentiles", each_round=25)
        heading("One worker's results a second", "Keys", "runfold", "A bare loop", "Ratio")
        for keys in (10, 100):
            _against_bare_loop(Served(url, history=history), Served(url), keys)


def _cpu_s(
    served: Served, batches: Sequence[Sequence[bytes]], consume: Callable[[], None]
) -> float:
    """Of consuming the batches in turn and saving the results, but not of appending them."""

    def redis_s() -> float:
        info = served.client.info("cpu")
        return float(info["used_cpu_sys"] + info["used_cpu_user"])

    seconds = -time.process_time() - redis_s()
    for batch in batches:
        seconds += time.thread_time() + redis_s()
        served.append(batch)
        seconds -= redis_s() + time.thread_time()
        consume()
    assert served.feed.run.save() is None
    return seconds + time.process_time() + redis_s()


def _against_rllib(
    work: str,
    served: Served,
    values: Sequence[Values],
    reduce: Reduce,
    each_round: int,
) -> None:
    """Each iteration is published before the next is sent."""
    job, pickles = Job(values, reduce), rllib_pickles(values, reduce)
    iterations = itertools.count()

    def ours() -> float:
        batches = [job.snapshots(next(iterations)) for _ in range(each_round)]
        return _cpu_s(served, batches, served.catch_up) / each_round

    def theirs() -> float:
        return timed(lambda: rllib_result(pickles), time.process_time)

    seconds = race({"ours": ours, "theirs": theirs}, _ROUNDS)
    result = served.reader.get(next(iterations) - 1)
    assert result is not None
    for key, value in rllib_result(pickles).items():
        agree(*((result[f"{key}:p50"], value[50]) if type(value) is dict else (result[key], value)))
    ratio_row(work, seconds["ours"], "RLlib in memory", seconds["theirs"])


def _against_bare_loop(served: Served, bare: Served, keys: int, backlog: int = 2_000) -> None:
    """The bare loop has each hash's text at hand, and neither decodes nor merges."""
    job = Job(scalars(workers=1, keys=keys), "mean")
    served.append(job.snapshots(0))
    served.drain()
    fields = served.client.hgetall(served.keys.current.result(0))
    fields = {name.decode(): text.decode() for name, text in fields.items()}
    written = itertools.count()

    def write_hashes() -> None:
        stream, current = bare.keys.snapshots, bare.keys.current
        while reply := bare.client.xreadgroup(GROUP, "bare", {stream: ">"}, count=backlog):
            pipe, ids = bare.client.pipeline(), [entry_id for entry_id, _ in reply[0][1]]
            for _ in ids:
                pipe.hset(current.result(next(written)), mapping=fields)
            pipe.hset(current.latest, mapping=fields).xack(stream, GROUP, *ids).execute()

    def contender(own: Served, consume: Callable[[], None]) -> Contender:
        iterations = itertools.count(1)

        def one_round() -> float:
            batch = [job.snapshot(0, n) for n in itertools.islice(iterations, backlog)]
            return _cpu_s(own, [batch], consume) / backlog

        return one_round

    contenders = {"ours": contender(served, served.catch_up), "bare": contender(bare, write_hashes)}
    seconds = race(contenders, _ROUNDS)
    assert served.reader.latest().iteration == (_ROUNDS + 1) * backlog == next(written)
    rates = (figure(1 / median(each)) for each in seconds.values())
    row(keys, *rates, spread(ratios(seconds["bare"], seconds["ours"])))
