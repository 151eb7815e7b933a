"""Results written straight into Redis, for histories too long to log."""

import json

from runfold.core.stored.keys import runs_key


def store_results(client, keys, results):
    """Writes `{iteration: fields}` as an aggregator would, with one notice for them all."""
    pipe = client.pipeline(transaction=False)
    for iteration, fields in results.items():
        stored = {
            ":iteration": iteration,
            ":status": "complete",
            ":workers": 1,
            ":expected": 1,
            ":missing": "[]",
            ":revision": 0,
            ":attempt": 0,
            ":time": 1_700_000_000 + iteration,
            **fields,
        }
        pipe.hset(keys.current.result(iteration), mapping=stored)
    pipe.zadd(keys.current.iterations, {iteration: iteration for iteration in results})
    pipe.hset(keys.current.latest, mapping=stored)
    notice = {"v": 1, "kind": "totals", "iteration": min(results), "through": max(results)}
    pipe.xadd(keys.notices, {"data": json.dumps(notice)})
    pipe.zadd(runs_key(keys.prefix), {keys.run: 0})
    pipe.execute()


def command_counts(client):
    """How often the server has run each command."""
    stats = client.info("commandstats")
    return {name.removeprefix("cmdstat_"): each["calls"] for name, each in stats.items()}
