"""What a merge keeps of each worker, against merging that worker's snapshots alone."""

import math
import random

import numpy as np
import pytest

from runfold.core.merge import merge
from runfold.core.own_values import OwnValues
from runfold.core.reducers import CHOICES
from runfold.core.stored.text import render
from runfold.history.rows import Rows
from support.offline import Offline, decoded


def kept(payloads):
    merge(decoded(payloads), own := OwnValues())
    own = OwnValues.unpack(own.pack())
    rows = Rows.of_own_values([(0, own)])
    as_rows = zip(rows.column("worker"), rows.names(), rows.texts(), strict=True)
    assert sorted(as_rows) == sorted(own.cells())
    return sorted(own.cells())


@pytest.mark.parametrize("workers", [1, 5])
def test_each_workers_value_is_what_its_snapshots_give_alone(workers):
    rng, payloads, expected = random.Random(workers), [], []
    for worker in map(str, range(workers)):
        producer = Offline(worker)
        for _ in range(rng.randint(1, 2)):
            for reduce in rng.sample(sorted(CHOICES), len(CHOICES) - 2):
                values = [rng.choice([math.nan, rng.random(), 3.0]) for _ in range(2)]
                producer.log_values(reduce, values, reduce=reduce)
            producer.log_value("phase", f"of {worker}", reduce="item")
            producer.log_stats({"loss": rng.random(), "spoiled": math.nan}, key="stats")
            producer.flush(0)
        payloads += producer.packed()
        alone = merge(decoded(producer.packed())).metrics
        expected += [(worker, key, render(fields[""])) for key, fields in alone.items()]
    assert kept(payloads) == sorted(expected)


@pytest.mark.parametrize("reduce", ["mean", "percentiles"])
def test_of_many_workers_the_lowest_the_highest_and_the_senders_of_nans_are_kept(reduce):
    payloads = []
    for worker in range(100):
        producer = Offline(worker)
        values = {40: [math.nan], 50: [math.nan, 50.0]}.get(worker, [float(-worker % 100)])
        producer.log_values("all", values, reduce=reduce)
        if worker < 64:
            producer.log_value("some", 1.0, reduce=reduce)
        payloads.append(producer.snapshot())
    cells = kept(payloads)
    values = sorted(text for _, key, text in cells if key == "all")
    assert values == sorted(map(str, [*range(8), *range(92, 100), "nan", 50]))
    assert sum(key == "some" for _, key, _ in cells) == 64


@pytest.mark.parametrize("workers", [65, 1_000, 3_000])
@pytest.mark.parametrize("arrange", [np.sort, np.round, np.copy, np.zeros_like])
def test_of_very_many_workers_each_keys_ends_are_those_of_a_sort(arrange, workers):
    rows, own = arrange(np.random.default_rng(0).normal(size=(3, workers))), OwnValues()
    own.workers = list(map(str, range(workers)))
    own.add_numbers("abc", np.arange(4) * workers, np.tile(np.arange(workers), 3), rows.ravel())
    kept = own.by_key()
    for key, values in zip("abc", rows.tolist(), strict=True):
        ordered = sorted(values)
        assert sorted(map(float, kept[key].values())) == ordered[:8] + ordered[-8:]
        assert all(values[int(worker)] == float(text) for worker, text in kept[key].items())
