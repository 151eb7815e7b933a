"""A job that takes every path through Redis, for trying a kind of server or a set of rights."""

from contextlib import closing
from dataclasses import replace

import numpy as np
from pytest import approx

from runfold import Producer, Reader
from runfold.aggregator.service.daemon import Aggregator
from runfold.config.settings import load_settings
from runfold.reader.sources.opening import open_source
from support.servers import poll


def check_whole_job(url, aggregator_url=None, reader_url=None, run="run"):
    """Results, a revision, a resume, a refusal, sealing and trimming, each against its answer."""
    samples = np.random.default_rng(0).normal(size=(2, 4, 50))
    settings = load_settings(url=aggregator_url or url)
    with Aggregator(settings), Reader(run, url=reader_url or url) as reader:
        ranks = [Producer(run, url=url, worker=n, world_size=2, config={"lr": 3}) for n in (0, 1)]
        for iteration in range(4):
            for rank, producer in enumerate(ranks):
                producer.log_values("return", samples[rank, iteration], reduce="percentiles")
                producer.log_value("steps", 10, reduce="lifetime_sum")
                producer.flush(iteration)
        result = reader.wait(3, 60, complete=True)
        assert result["return:p90"] == approx(np.percentile(samples[:, 3], 90))
        assert reader.by_worker(3, "return")["1"] == approx(np.median(samples[1, 3]))
        assert (result["steps"], reader.config()) == (80, {"lr": 3})

        with Producer(run, url=url, guest=True) as guest:
            guest.log_value("steps", 5, reduce="lifetime_sum")
            guest.flush(0)
        poll(lambda: reader.latest()["steps"] == 85)

        with Producer(run, url=url, worker=0, world_size=1, resume_from=1) as resumed:
            resumed.log_value("steps", 1, reduce="lifetime_sum")
            resumed.flush(2)
        ranks[1].log_value("steps", 1000)
        ranks[1].flush(4)  # Only the attempt that it belongs to shows this.
        assert [producer.close(30) for producer in ranks] == [(4, 0, 0), (5, 0, 0)]
        with Reader(run, url=reader_url or url, attempt=0) as earlier:
            assert (poll(lambda: earlier.get(4))["steps"], earlier.get(3)["steps"]) == (1085, 85)
        assert [each["steps"] for each in reader.history()] == [25, 45, 46]

    with Aggregator(replace(settings, keep_iterations=2, seal_after_s=0.01)):
        with Producer(f"{run} alone", url=url) as lone:
            for _ in range(3):
                lone.log_value("steps", 1, reduce="lifetime_sum")
                lone.flush()
        with Reader(f"{run} alone", url=reader_url or url) as reader:
            reader.wait(2, 60)
            assert reader.findings() == []
            poll(lambda: [each["steps"] for each in reader.history()] == [2, 3])
            poll(lambda: not reader.by_worker(2, "steps"))
        with Producer(f"{run} alone", url=url, guest=True) as too_late:
            too_late.log_value("accuracy", 1)
            too_late.flush(0)
        with closing(open_source(settings)) as source:
            poll(lambda: source.run(f"{run} alone").health().refused == 1)
            assert source.run(run).reports()["1"].ending.how == "closed"
