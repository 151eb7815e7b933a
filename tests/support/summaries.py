"""A run's summary, beside what its results say."""

import math
from contextlib import closing, nullcontext
from dataclasses import replace
from unittest import mock

from runfold.config.secret import Secret
from runfold.reader.comparing.summaries import read_summaries
from runfold.reader.sources.opening import open_source
from runfold.reader.sources.results import BaseRun


def summary_of(sim, from_files=False, may_read_results=True):
    settings = sim.settings
    if from_files:
        settings = replace(settings, url=Secret(settings.history_address.url))
    forbidden = mock.patch.object(BaseRun, "columns", side_effect=AssertionError("read results"))
    with closing(open_source(settings)) as source, nullcontext() if may_read_results else forbidden:
        found, unreadable = read_summaries(source, [sim.keys.run])
    assert unreadable == {}
    return found[0]


def check_summary(sim, from_files=False, may_read_results=True):
    summary, reader = summary_of(sim, from_files, may_read_results), sim.reader(None, from_files)
    results, latest = list(reader.history()), reader.latest() or {}
    keys = [key for key, value in latest.items() if ":" not in key and _is_number(value)]
    curves = {key: [r[key] for r in results if _is_number(r.get(key))] for key in keys}
    curves = {key: [each for each in own if not math.isnan(each)] for key, own in curves.items()}
    expected = [
        {key: latest[key] for key in keys},
        *({k: best(own, default=math.nan) for k, own in curves.items()} for best in (min, max)),
    ]
    found = [summary.last, summary.lowest, summary.highest]
    assert list(map(_comparable, found)) == list(map(_comparable, expected))
    assert summary.iteration == getattr(reader.latest(), "iteration", None)


def _is_number(value):
    return type(value) in (int, float)


def _comparable(values):
    return {key: repr(float(value)) for key, value in values.items()}
