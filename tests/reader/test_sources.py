"""What the rest of reader/ and cli/ relies on from any source of runs."""

import itertools
import math
from contextlib import closing

import numpy as np
import pytest
import redis
from hypothesis import given
from hypothesis import strategies as st

from runfold.reader.following.feed import ResultFeed
from runfold.reader.following.watcher import ChangeWatcher
from runfold.reader.sources.opening import open_source
from runfold.reader.sources.values import WHOLE_RUN, Span, joined
from support.watchers import log_items


@pytest.fixture
def source(rig):
    with closing(open_source(rig.settings())) as source:
        yield source


def test_a_column_tells_numbers_nans_texts_and_gaps_apart(rig, source):
    log_items(rig.producer(0, 1), [{"x": 1.5}, {"x": math.nan}, {"y": 0}, {"x": "7"}, {"x": True}])
    rig.drain()
    run = source.run("run")
    numbers, is_number, texts = run.columns(run.iterations(), ["x"])["x"]
    np.testing.assert_array_equal(numbers, [1.5, *[math.nan] * 4])
    assert is_number.tolist() == [True, True, False, False, False]
    assert texts == {3: '"7"', 4: "true"}


@pytest.mark.parametrize(("attempt", "values"), [(0, [0, 1, 2, 3]), (1, [0, 10]), (None, [0, 10])])
def test_every_way_of_reading_an_attempt_agrees(rig, source, attempt, values):
    log_items(rig.producer(0, 1), [{"x": x} for x in range(4)])
    rig.drain()
    log_items(rig.producer(0, 1, resume_from=0), [{"x": 10}], start=1)
    rig.drain()
    run, iterations = source.run("run", attempt), list(range(len(values)))
    assert [result["x"] for result in run.results()] == values
    assert run.columns(run.iterations(), ["x"])["x"].numbers.tolist() == values
    assert (run.count(), run.newest(2)) == (len(values), iterations[-2:])
    assert run.iterations([Span(0, 1), Span(2)]).tolist() == [0, *iterations[2:]]
    assert run.latest() == run.latest(suffix="x") == {"x": values[-1]}


def test_changes_cover_the_results_that_a_resume_takes_away(rig, source):
    log_items(rig.producer(0, 1), [{"x": x} for x in range(4)])
    rig.drain()
    run = source.run("run")
    version = run.changes(since=None).version
    assert run.changes(version) == (version, [])
    log_items(rig.producer(0, 1, resume_from=0), [{"x": 10}], start=1)
    rig.drain()
    assert any(span.holds(3) for span in run.changes(version).spans)


def test_a_watcher_gives_the_whole_run_again_after_a_fault_cut_its_reading_short(source):
    watcher = ChangeWatcher(source.run("run"))
    assert [watcher.changed(waits=False), watcher.changed(waits=False)] == [[WHOLE_RUN], []]
    with watcher.tolerated():
        raise redis.ConnectionError
    assert watcher.changed(waits=False) == [WHOLE_RUN]


def test_a_feed_that_has_to_scan_again_repeats_nothing(rig, source):
    producer, feed = rig.producer(0, 1), ResultFeed(source.run("run"), back=None)
    log_items(producer, [{"x": 0}])
    rig.drain()
    assert [result["x"] for result in feed.poll()] == [0]
    rig.client.delete(rig.keys.notices)
    log_items(producer, [{"x": 1}], start=1)
    rig.drain()
    assert [result["x"] for result in feed.poll()] == [1]


@given(st.lists(st.tuples(st.integers(0, 20), st.none() | st.integers(1, 5))))
def test_joined_spans_hold_the_same_iterations_and_never_touch(pairs):
    spans = [Span(start, length and start + length) for start, length in pairs]
    apart = joined(spans)
    for iteration in range(30):
        holders = sum(span.holds(iteration) for span in apart)
        assert holders == any(span.holds(iteration) for span in spans)
    assert all(before.stop < after.start for before, after in itertools.pairwise(apart))
