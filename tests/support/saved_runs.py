"""A run with a little of everything, and all that a Reader can tell of one."""

import math
from dataclasses import asdict

from runfold import Reader
from runfold.core.stored.text import render


def play_two_attempts(rig, **settings):
    """Iterations 0 to 11, and then a resume from 5 that comes to 8."""
    for resume_from, iterations in ((None, range(12)), (5, range(6, 9))):
        attempt = resume_from is not None
        ranks = rig.ranks(2, resume_from=resume_from, config={"lr": 0.1 * (1 + attempt)})
        for iteration in iterations:
            for rank, producer in enumerate(ranks):
                value = 100 * attempt + iteration + rank / 4
                producer.log_value("loss", math.nan if (iteration, rank) == (3, 1) else value)
                producer.log_value("steps", 10, reduce="lifetime_sum")
                producer.log_values("return", [value, 2 * value], reduce="percentiles")
                if iteration % 3 == 0:
                    producer.log_value("note", {"at": [iteration, None]}, reduce="item")
                    producer.log_value("big", 2**60 + iteration, reduce="item")
                if iteration == 2:
                    producer.log_stats({"n_collected_steps": 5 + rank}, key="collect")
                producer.flush(iteration)
        for producer in ranks:
            producer.close()
        rig.drain(**settings)


def all_of(url, run="run", attempts=(None, 0, 1)):
    """As text, in which a NaN equals itself and 1 is not 1.0."""
    found = {}
    for attempt in attempts:
        with Reader(run, url=url, attempt=attempt) as reader:
            reads = {
                "history": [asdict(each) for each in reader.history()],
                "some": [dict(each) for each in reader.history(["loss", "steps:delta"], 2, 8)],
                "get": [each and asdict(each) for each in map(reader.get, range(-1, 13))],
                "latest": asdict(reader.latest()),
                "config": reader.config(),
                "epoch": reader.epoch(2, key="collect"),
                "frame": reader.to_pandas().to_dict(),
                **{
                    f"by_worker {key}": render([reader.by_worker(n, key) for n in range(13)])
                    for key in ("loss", "steps", "return", "note", "big")
                },
            }
        found |= {(attempt, name): repr(value) for name, value in reads.items()}
    return found


def frame_row_by_row(results):
    """What pandas makes of results."""
    import pandas

    about = ("status", "workers", "expected", "missing", "revision", "attempt", "time", "conflicts")
    rows = {r.iteration: {**r, **{f":{name}": getattr(r, name) for name in about}} for r in results}
    return pandas.DataFrame(rows.values(), index=pandas.Index(list(rows), name="iteration"))
