"""What the dashboard draws: downsampling, history kept up to date, and the worker view."""

import math
import random
from contextlib import closing
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runfold.config.settings import load_settings
from runfold.core.stored.keys import RunKeys
from runfold.reader.dashboard.catalog import Catalog
from runfold.reader.dashboard.columns import ColumnCache
from runfold.reader.dashboard.curves import Axis, curve, resume_marks, within
from runfold.reader.dashboard.smoothing import smoothed
from runfold.reader.dashboard.tiles import OwnParts, most_telling, tiles
from runfold.reader.dashboard.view import ChartQuery, RunView
from runfold.reader.findings.finding import Finding
from runfold.reader.sources.health import WorkerHealth
from runfold.reader.sources.opening import open_source
from support.long_history import command_counts, store_results
from support.watchers import log_items


def axis_of(count):
    iterations = np.arange(count)
    return Axis(iterations, iterations.astype(float), np.zeros(count, bool), np.ones(count, bool))


def curve_of(values, points):
    values = np.array(values, float)
    return curve(axis_of(len(values)), values, np.zeros(len(values), bool), {}, points)


def exact(view, *keys, **options):
    while (answer := view.charts(ChartQuery(list(keys), **options)))["progress"] < 1:
        pass
    return answer


def line(view, key, **options):
    (found,) = exact(view, key, **options)["curves"]
    return dict(zip(found["x"], found["y"], strict=True))


@pytest.fixture
def view(rig):
    with closing(RunView(open_source(rig.settings()).run(rig.run))) as view:
        yield view


def test_one_spike_in_ten_thousand_iterations_shows_in_a_hundred_points(rig, view):
    values = {n: {"loss": 500 if n == 6_151 else 1} for n in range(10_000)}
    store_results(rig.client, rig.keys, values)

    first = view.charts(ChartQuery(["loss"], points=100))
    assert 0 < first["progress"] < 0.1  # A sample, which says that it is one...
    assert first["curves"][0]["x"][0] == 0 and first["curves"][0]["x"][-1] == 9_999

    points = line(view, "loss", points=100)  # ...and which asking again makes exact.
    assert len(points) <= 100
    assert {x: y for x, y in points.items() if y != 1} == {6_151: 500}


@given(
    st.lists(st.floats(-1e300, 1e300) | st.just(math.nan), max_size=300),
    st.integers(8, 60),
)
def test_the_line_keeps_its_ends_and_every_buckets_extremes(values, points):
    found = curve_of(values, points)
    present = [(n, value) for n, value in enumerate(values) if not math.isnan(value)]
    drawn = list(zip(found["iteration"], found["y"], strict=True))
    assert len(drawn) <= points and drawn == sorted(drawn) and set(drawn) <= set(present)
    assert drawn[:1] + drawn[-1:] == present[:1] + present[-1:]
    size = found["buckets"]["size"]
    buckets = [dict(present[start : start + size]) for start in range(0, len(present), size)]
    for bucket in buckets:
        kept, all_ = [y for n, y in drawn if n in bucket], list(bucket.values())
        assert (min(kept), max(kept)) == (min(all_), max(all_))


@given(
    st.lists(st.floats(-1e300, 1e300) | st.sampled_from([math.nan, math.inf]), max_size=200),
    st.floats(0.001, 0.9999),
)
def test_smoothing_is_pandas_moving_average_of_the_finite_values(values, weight):
    values = np.array(values, float)
    finite = np.isfinite(values)
    expected = pd.Series(values[finite]).ewm(alpha=1 - weight).mean().to_numpy()
    found = smoothed(values, weight)
    slack = 1e-9 * np.abs(values[finite]).max(initial=0) + 1e-300
    assert found[finite] == pytest.approx(expected, abs=slack)
    np.testing.assert_array_equal(found[~finite], values[~finite])


def test_smoothing_depends_neither_on_a_runs_length_nor_on_the_zoom():
    values = np.random.default_rng(0).random(5_000)

    def smooth_line(count, low=-math.inf):
        axis = replace(axis_of(count), shown=np.arange(count) >= low)
        found = curve(axis, values[:count], np.zeros(count, bool), {}, 600, smoothing=0.9)
        return dict(zip(found["iteration"], found["smoothed"], strict=True))

    short = smooth_line(600)
    for other in (smooth_line(5_000), smooth_line(600, low=500)):
        shared = {n: y for n, y in other.items() if n < 600}
        assert len(shared) > 30 and shared == pytest.approx({n: short[n] for n in shared})


def test_a_new_iteration_does_not_shift_the_earlier_buckets():
    values = np.random.default_rng(0).random(5_100)
    before = curve_of(values[:5_000], 100)["iteration"][:-3]
    for count in range(5_001, 5_101):  # Buckets of any plain size would grow within these.
        assert curve_of(values[:count], 100)["iteration"][: len(before)] == before


def test_a_lone_nan_keeps_its_mark_beside_thousands_of_others():
    values = np.ones(10_000)
    values[:3_000] = values[8_000] = np.inf
    marks = curve_of(values, 100)["nonfinite"]
    assert marks["count"] == 3_001 and len(marks["x"]) <= 25 and 8_000 in marks["iteration"]


@pytest.mark.parametrize(
    ("low", "high", "shown"),
    [(1.5, 3, [1, 2, 3, 5]), (3.2, 3.4, [3, 5]), (9, 10, []), (-9, 9, [0, 1, 2, 3, 5])],
)
def test_a_zoomed_line_reaches_the_edges(low, high, shown):
    assert np.flatnonzero(within(np.array([0, 1, 2, 3, np.nan, 5]), low, high)).tolist() == shown


def test_a_resume_that_a_later_one_undid_has_no_mark():
    marks = resume_marks(axis_of(100), [None, -1, 20, 60, 40])
    assert [(each["attempt"], each["x"]) for each in marks] == [(2, 20), (4, 40)]


@pytest.mark.parametrize(
    ("suffixes", "labels"),
    [
        (":p0 :p50 :p75 :p90 :p95 :p99 :p100", ["p0–p100", "p50–p90"]),
        (":std :p0 :p10 :p50 :p90 :p100", ["p0–p100", "p10–p90"]),
        (":p99.9", ["p50–p99.9"]),
        (":std :min :max", ["±std"]),
        (":pooled :count :per_s", []),
    ],
)
def test_bands_follow_the_fields_that_a_key_has(suffixes, labels):
    catalog = Catalog({"k": 1, **{f"k{suffix}": 1 for suffix in suffixes.split()}})
    assert [band.label for band in catalog.bands("k")] == labels


def test_bands_partial_results_and_nans_are_on_the_curve(rig, view):
    a, b = rig.ranks(2)
    for iteration, values in enumerate([[1, 3], [math.nan], [2, math.inf, 6]]):
        a.log_values("r", values, reduce="summary")
        a.flush(iteration)
    b.flush(0)
    b.flush(1)
    rig.drain()

    (found,) = exact(view, "r")["curves"]
    assert (found["x"], found["y"]) == ([0, 2], [2, 4])
    assert found["bands"] == [{"label": "±std", "low": [1, 2], "high": [3, 6]}]
    assert (found["partial"]["x"], found["partial"]["y"]) == ([2], [4])
    assert (found["nonfinite"]["x"], found["nonfinite"]["y"]) == ([1, 2], [2, 4])


def test_any_key_or_the_time_is_an_axis(rig, view):
    results = {0: {"y": 5, "steps": 100}, 10: {"y": 6}, 30: {"y": 7, "steps": 400}}
    store_results(rig.client, rig.keys, results)
    assert line(view, "y", x="steps") == {100: 5, 400: 7}
    assert line(view, "y", x=":elapsed") == {0: 5, 10: 6, 30: 7}
    assert min(line(view, "y", x=":time")) == 1_700_000_000


def test_items_are_charted_where_they_are_numbers(rig, view):
    texts = ["true", '"7"', "[1]", "null", "2", "9" * 400]
    store_results(rig.client, rig.keys, {n: {"item": text} for n, text in enumerate(texts)})
    assert line(view, "item") == {0: 1, 4: 2}


@pytest.mark.parametrize("from_files", [False, True])
def test_a_whole_number_that_a_float_rounds_is_charted(rig, tmp_path, from_files):
    log_items(rig.producer(0, 1), [{"a": 2**53 + 1, "b": 2**53 + 1}, {"a": 2**53 + 1, "b": 1}])
    rig.drain(history=tmp_path / "history")
    settings = load_settings(url=(tmp_path / "history").as_uri() if from_files else rig.url)
    with closing(RunView(open_source(settings).run(rig.run))) as view:
        assert (line(view, "a"), line(view, "b")) == ({0: 2**53, 1: 2**53}, {0: 2**53, 1: 1})


def test_an_update_reads_only_what_changed(own_server):
    client, settings = own_server.start().client, load_settings(url=own_server.url)
    keys = RunKeys(settings.prefix, "run")
    store_results(client, keys, {n: {"a": n, "b": n} for n in range(2_000)})
    with closing(RunView(open_source(settings).run("run"))) as view:
        exact(view, "a")
        for changed in (2_000, 700):
            store_results(client, keys, {changed: {"a": -changed}})
            client.config_resetstat()
            assert line(view, "a")[changed] == -changed
            assert sum(command_counts(client).values()) < 20


def test_a_kept_history_equals_the_readers_through_late_data_and_resumes(rig, view):
    rng, ranks, at = random.Random(3), rig.ranks(2), [0, 0]
    for step in range(24):
        if step in (9, 17):
            kept = min(at) - 2
            for each in ranks:
                each.close()
            ranks, at = rig.ranks(2, resume_from=kept, launch=str(step)), [kept + 1] * 2
        rank = step % 2
        for _ in range(rng.randint(1, 5 if rank else 3)):
            ranks[rank].log_value("total", rng.randint(1, 9), reduce="lifetime_sum")
            ranks[rank].flush(at[rank])
            at[rank] += 1
        with rig.drain(keep_iterations=15) as reader:
            stored = {result.iteration: result["total"] for result in reader.history()}
        assert line(view, "total") == stored
    assert min(stored) > 0 and rig.tree().attempts[-1].kept == kept
    assert exact(view, "total")["resumes"][-1]["iteration"] == kept


def test_a_run_made_again_under_its_name_shows_none_of_the_old_one(rig, view):
    store_results(rig.client, rig.keys, {n: {"a": 1} for n in range(5)})
    assert len(line(view, "a")) == 5
    rig.client.delete(*rig.client.keys(f"{rig.keys.prefix}:*"))
    assert line(view, "a") == {}
    store_results(rig.client, rig.keys, {2: {"a": 9}})
    assert line(view, "a") == {2: 9}


def test_memory_goes_first_from_the_fields_that_were_used_longest_ago(rig):
    store_results(rig.client, rig.keys, {n: dict.fromkeys("abcd", n) for n in range(100)})
    with closing(open_source(rig.settings())) as source:
        history = ColumnCache(source.run(rig.run))
        history.catch_up()
        for field in "abcda":
            history.read([field], budget_s=1)
    history.shrink(history.size_bytes * 2 // 3, spared=["b"])
    assert history["a"][99] == history["b"][99] == 99
    for dropped in "cd":
        with pytest.raises(KeyError):
            history[dropped]


def health(worker, state="live", iteration=0):
    return WorkerHealth(
        worker=worker,
        guest=False,
        state=state,
        silent_s=0,
        iteration=iteration,
        refused=0,
        reason="",
    )


def test_workers_are_compared_in_the_timer_that_a_finding_names_or_else_the_longest():
    recent, timed = [OwnParts(0, [], {"step": {"0": 5}, "load": {"0": 1}})], ["load", "step"]
    assert most_telling(recent, timed, []) == "step"
    assert most_telling(recent, timed, [Finding("slow", ["0"], [], 0, "load", "")]) == "load"


def test_a_tile_has_its_workers_state_and_the_findings_that_blame_it():
    found = [Finding(kind, ["1"], [], 0, None, "") for kind in ("silent", "nonfinite", "nonfinite")]
    rows = tiles([health("0"), health("1", "silent")], [OwnParts(7, ["1", "10"], {})], None, found)
    assert [(row["worker"], row["state"], row["missed"], row["kinds"]) for row in rows] == [
        ("0", "live", 0, []),
        ("1", "silent", 1, ["silent", "nonfinite"]),
        ("10", "absent", 1, []),
    ]


def test_the_worker_view_follows_revisions_and_names_nans_after_sealing(rig, view):
    a, b = rig.ranks(2)
    a.log_value("loss", 1)
    a.flush(0)
    rig.drain()
    assert [row["value"] for row in view.workers("loss", None)["workers"]] == [1, None]
    b.log_values("loss", [3, math.nan])
    b.flush(0)
    rig.drain()
    assert [row["value"] for row in view.workers("loss", None)["workers"]] == [1, 3]

    for each in (a, b):
        each.flush(1)
    rig.drain(seal_after_s=1e-6)
    with closing(RunView(open_source(rig.settings()).run(rig.run))) as later:
        answer = later.workers("loss", 0)
    assert answer["sealed"]
    assert [row["kinds"] for row in answer["workers"]] == [[], ["nonfinite"]]
