"""The recipes of docs/history.md."""

import re

from runfold import Producer
from support.examples import ROOT


def test_duckdb_pandas_and_polars_find_what_was_logged(own_server, own_rig, monkeypatch):
    own_server.start()
    monkeypatch.delenv("RUNFOLD_PREFIX")
    runs = {"ppo-1": [3.0, 2.0, 2.5], "seeds/2": [4.0, 1.0]}
    for run, losses in runs.items():
        ranks = [Producer(run, worker=rank, world_size=2) for rank in range(2)]
        for rank, metrics in enumerate(ranks):
            for iteration, loss in enumerate(losses):
                metrics.log_value("loss", loss + rank - 0.5)
                metrics.log_value("time/collect", 1 + rank)
                metrics.flush(iteration)
            metrics.close()
    own_rig.drain(history="history")

    page, made = (ROOT / "docs/history.md").read_text(), {}
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code, made)
    assert made["loss"] == list(enumerate(runs["ppo-1"]))
    assert made["slowest"] == [("1", 2), ("0", 1)]
    assert list(made["wide"]["loss"]) == runs["ppo-1"] and made["wide"][":time"].min() > 1e9
    assert made["best"].rows() == [("seeds/2", 1), ("ppo-1", 2)]
