"""A sweep, compared in Python and in the terminal, from Redis and from files."""

import csv
import json
import math
import os
import re
import shlex
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas
import pytest
from scipy import stats

import runfold as package
from runfold.aggregator.service.daemon import Aggregator
from runfold.config.settings import load_settings
from runfold.core.stored.keys import RunKeys, runs_key
from support.commands import in_process
from support.examples import ROOT

PREFIX = f"compare-{os.urandom(4).hex()}"
RATES, SEEDS, LENGTH = (0.1, 0.01, 1), (2, 9, 10, 11), 6
LOSSES = {
    (lr, seed): np.random.default_rng([seed, at]).normal(at**2 / 4, 0.3, LENGTH).tolist()
    for at, lr in enumerate(RATES)
    for seed in SEEDS
}


def train(name, losses, config, fails=False, **labels):
    with suppress(ZeroDivisionError), package.Producer(name, config=config, **labels) as metrics:
        for iteration, loss in enumerate(losses):
            metrics.log_value("steps", 100, reduce="lifetime_sum")
            if loss is not None:
                metrics.log_value("loss", loss)
                metrics.log_values("return", [loss, 2 * loss], reduce="percentiles")
            if iteration % 3 == 1:
                metrics.log_value("state", iteration)
                metrics.log_value("note", f"={iteration}", reduce="item")
            metrics.flush(iteration)
        if fails:
            raise ZeroDivisionError


@pytest.fixture(scope="module")
def places(shared_server, tmp_path_factory):
    """Most results have left Redis."""
    folder = tmp_path_factory.mktemp("sweep")
    variables = {"URL": shared_server.url, "PREFIX": PREFIX, "SPOOL_DIR": folder / "spool"}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(f"RUNFOLD_{name}", str(value))
        patch.setattr(os, "fsync", lambda descriptor: None)
        for (lr, seed), losses in LOSSES.items():
            config = {"opt": {"lr": lr}, "seed": seed}
            tags = ["even"] * (seed % 2 == 0) + ["big"] * (seed > 9)
            train(f"lr{lr}-{seed}", losses, config, group="rates", tags=tags)
        train("odd-a-nan", [-9, math.nan, math.nan], {"kind": "1"})
        train("odd-b-keyless", [None] * 3, {"kind": 1})
        train("odd-c-failed", [-5], {"kind": 2}, fails=True)
        train("odd-d-good", [3, 1, 2], {"kind": 2, "seed": 2**63 + 1}, group="odd")
        train("odd-e-empty", [], {})
        Aggregator(load_settings(history=folder / "history", redis_iterations=2)).drain()
    return {"redis": shared_server.url, "files": (folder / "history").as_uri()}


@pytest.fixture(params=["redis", "files"])
def either(request, places, monkeypatch):
    monkeypatch.setenv("RUNFOLD_URL", places[request.param])
    monkeypatch.setenv("RUNFOLD_PREFIX", PREFIX)


@pytest.fixture
def served(places, monkeypatch):
    monkeypatch.setenv("RUNFOLD_URL", places["redis"])
    monkeypatch.setenv("RUNFOLD_PREFIX", PREFIX)


@pytest.fixture
def runfold(capsys):
    return in_process(capsys)


def names(runs):
    return [run.name for run in runs]


def test_runs_are_chosen_by_pattern_group_and_tags_in_order_of_name(either):
    runs = package.runs("lr1-*")
    assert names(runs) == ["lr1-2", "lr1-9", "lr1-10", "lr1-11"]
    assert (names(runs[1:3]), runs["lr1-9"].config["seed"]) == (["lr1-9", "lr1-10"], 9)
    assert (len(package.runs()), len(package.runs(group="rates"))) == (17, 12)
    assert names(package.runs("lr0.?-*", tag=["even", "big"])) == ["lr0.1-10"]


def test_the_frame_has_the_settings_and_each_keys_last_lowest_and_highest(either):
    frame = package.runs().to_pandas()
    for (lr, seed), losses in LOSSES.items():
        row = frame.loc[f"lr{lr}-{seed}"]
        assert (row["state"], row["config/opt/lr"], row["config/seed"]) == ("finished", lr, seed)
        found = row[["loss", "loss:best_min", "loss:best_max"]].tolist()
        assert found == [losses[-1], min(losses), max(losses)]
        assert row[["state:value", "state:best_min", ":iteration"]].tolist() == [4, 1, 5]
    assert frame.loc["odd-c-failed", "state"] == "failed"
    assert frame.loc["odd-d-good", "config/seed"] == 2**63 + 1
    assert math.isnan(frame.loc["odd-a-nan", "loss"])
    assert frame.loc["odd-a-nan", "loss:best_max"] == -9
    assert not {"note", "loss:count"} & set(frame.columns)


def test_history_is_what_each_runs_reader_gives(either):
    runs = package.runs("*-1?")
    frame = runs.history(["loss", "return:p50", "note", ":time"])
    assert list(frame.columns) == ["run", "iteration", "loss", "return:p50", "note", ":time"]
    assert frame["run"].unique().tolist() == names(runs)
    for name, own in frame.groupby("run"):
        with package.Reader(name) as reader:
            expected = reader.to_pandas()[frame.columns[2:]]
        pandas.testing.assert_frame_equal(own.set_index("iteration").iloc[:, 1:], expected)
    assert runs[:1].history("state")["iteration"].tolist() == [1, 4]


def test_history_keeps_every_digit_of_a_checksum_in_redis_and_in_files(rig, tmp_path):
    checksums = [2**64 + 1, -(2**53) - 1, 1e300, 2**53 + 1]
    with rig.producer(0, 1) as metrics:
        for iteration, checksum in enumerate(checksums):
            metrics.log_value("checksum", checksum, reduce="same")
            metrics.flush(iteration)
    rig.drain(history=tmp_path / "history", redis_iterations=3)
    for url in (rig.url, (tmp_path / "history").as_uri()):
        assert package.runs(url=url).history("checksum")["checksum"].tolist() == checksums


@pytest.mark.parametrize(
    ("flags", "score"),
    [
        ("--min", lambda losses: losses[-1]),
        ("--max --best", max),
        ("--min --at 2", lambda losses: losses[2]),
        ("--min --best --at 450 --x steps", lambda losses: min(losses[:4])),
    ],
)
def test_groups_of_seeds_have_scipys_statistics(either, runfold, flags, score):
    arguments = "lr*", "--key", "loss", "--group-by", "opt.lr", "--json", *flags.split()
    found = runfold("compare", *arguments).json()
    groups = {f"opt.lr={lr}": [score(LOSSES[lr, seed]) for seed in SEEDS] for lr in RATES}
    order = sorted(groups, key=lambda name: np.mean(groups[name]), reverse="--max" in flags)
    assert [row["name"] for row in found["rows"]] == order
    for row in found["rows"]:
        values = groups[row["name"]]
        interval = stats.t.interval(0.95, 3, np.mean(values), stats.sem(values))
        expected = 4, np.mean(values), stats.trim_mean(values, 0.25), *interval
        assert [row[n] for n in ("runs", "mean", "iqm", "low", "high")] == pytest.approx(expected)
    p = stats.ttest_ind(groups[order[0]], groups[order[1]], equal_var=False).pvalue
    assert (found["p"], found["separated"]) == (pytest.approx(p), p < 0.05)
    assert (found["varying"], found["rows"][0]["marks"]) == (["seed"], {})


def test_python_ranks_by_a_derived_field_or_a_key_that_is_seldom_logged(served):
    runs = package.runs("lr1-*")
    ranked = runs.compare("return:p100", max=True, best=True).to_pandas()
    expected = {f"lr1-{seed}": 2 * max(LOSSES[1, seed]) for seed in SEEDS}
    assert ranked["mean"].to_dict() == expected and ranked["mean"].is_monotonic_decreasing
    assert [runs.compare("state", min=True, at=at).rows[0].mean for at in (0, 3, 5)] == [None, 1, 4]
    assert runs.compare("loss", min=True, at=6).rows[0].marks.keys() == {"shorter", "no value"}


@pytest.mark.parametrize("way", ["--min", "--max"])
def test_nans_and_runs_without_the_key_are_marked_and_never_first(either, runfold, way):
    rows = runfold("compare", "odd-*", "--key", "loss", way, "--json").json()["rows"]
    assert {row["name"] for row in rows[:2]} == {"odd-c-failed", "odd-d-good"}
    assert {row["name"]: (row["mean"], row["low"], list(row["marks"])) for row in rows} == {
        "odd-c-failed": (-5, None, ["failed", "shorter"]),
        "odd-d-good": (2, None, []),
        "odd-a-nan": ("nan", None, ["nonfinite"]),
        "odd-b-keyless": (None, None, ["no value"]),
        "odd-e-empty": (None, None, ["shorter", "no value"]),
    }


def test_the_table_says_what_is_mixed_in_and_a_group_of_one_has_no_interval(served, runfold):
    arguments = "compare", "odd-*", "--key", "loss", "--min", "--group-by", "kind"
    mixed, strict = runfold(*arguments), runfold(*arguments, "--only-finished")
    assert " ".join(mixed.row("1")) == "1 kind=2 2 -1.5 -45.97 to 42.97 -1.5 1 failed, 1 shorter"
    assert "failed: odd-c-failed" in mixed.out and "Marked runs count too" in mixed.out
    assert " ".join(strict.row("1")) == "1 kind=2 1 2 2 1 failed, 1 shorter"
    unranked = [line.split()[1] for line in mixed.out.splitlines() if line.startswith("- ")]
    assert unranked == ['kind="1"', "kind=1", "kind=(not"]
    assert "none is first" in runfold("compare", "odd-a*", "--key", "loss", "--min").out


def test_a_run_that_diverged_shows_its_best_value_but_does_not_win_by_it(either, runfold):
    best = runfold("compare", "odd-a*", "odd-c*", "--key", "loss", "--min", "--best")
    assert " ".join(best.row("1")) == "1 odd-c-failed -5 failed, shorter"
    assert " ".join(best.row("-")) == "- odd-a-nan -9 NaN or inf"
    runs, query = package.runs("odd-*"), {"min": True, "best": True, "group_by": "kind"}
    rows = runs.compare("loss", **query).rows
    assert [(row.name, row.mean) for row in rows[:2]] == [("kind=2", -2), ('kind="1"', -9)]
    assert runs.compare("loss", **query, at=0).rows[0].mean == -9  # It had not diverged by then.


def test_runs_are_compared_by_their_names_or_by_their_group_alone(either, runfold):
    def compared(*words):
        rows = runfold("compare", *words, "-k", "loss", "--min", "--json").json()["rows"]
        return sorted(row["name"] for row in rows)

    assert compared("lr1-1?", "odd-d-good", "lr1-10") == ["lr1-10", "lr1-11", "odd-d-good"]
    assert compared("--group", "odd") == ["odd-d-good"]
    assert names(package.runs(pandas.Index(["lr1-10", "lr1-9"]))) == ["lr1-9", "lr1-10"]
    assert len(package.runs([])) == 0
    for wrong in (None, b"lr*", ["lr*", 1]):
        with pytest.raises(TypeError, match="must be text"):
            package.runs(wrong)


def test_a_sweep_that_no_aggregator_has_read_is_told_so(rig, runfold):
    train("early", [1], {})
    assert "wait for an aggregator" in runfold("compare", "-k", "loss", "--min").error()


def test_a_live_run_is_marked_and_its_newest_results_count(rig):
    producer = rig.producer(0, 1)
    for loss in (3, 1, 2):
        producer.log_value("loss", loss)
        producer.flush()
    rig.serve()
    rig.reader().wait(2, timeout=60)
    [row] = package.runs().compare("loss", min=True, best=True).rows
    assert (row.mean, row.marks) == (1, {"running": ["run"]})


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        ("compare od-* -k loss --min", "matches 'od-*'; did you mean 'odd-"),
        ("compare lr* -k los --min", "the key 'los'; did you mean 'loss'?"),
        ("compare lr* -k return:p51 --min", "or 'return:p50'"),
        ("compare lr* -k note --min", "holds no number"),
        ("compare lr* -k loss --min --at 1 --x step", "did you mean 'steps'"),
        ("compare lr* -k loss --min --group-by lr", "did you mean 'opt/lr'?"),
        ("compare lr* -k loss --min --group-by zzz", "the settings are opt, opt/lr, seed"),
        ("compare * -k loss --min --group rate", "did you mean 'rates'?"),
        ("compare lr1-2 lr1-3 -k loss --min", "matches 'lr1-3'; did you mean 'lr1-"),
        ("compare lr* -k loss:best_min --min", "give the key 'loss', which compare ranks by"),
        ("runs --tag evn", "did you mean 'even'?"),
        ("export od-* --to csv --out x.csv", "did you mean 'odd-"),
    ],
)
def test_a_name_that_matches_nothing_is_an_error_with_the_near_ones(served, runfold, words, hint):
    assert hint in runfold(*words.split()).error()
    assert not Path("x.csv").exists()


def test_mistakes_are_refused_in_python_and_in_the_flags(served, runfold):
    runs = package.runs()
    for call in (lambda: package.runs("lr2*"), lambda: runs.history("los"), lambda: runs["lr1-3"]):
        with pytest.raises(LookupError, match="did you mean"):
            call()
    for flags in ({}, {"min": True, "max": True}, {"min": True, "x": "steps"}):
        with pytest.raises(ValueError, match=r"max=True or min=True|without at"):
            runs.compare("loss", **flags)
    for flags in ("", "--min --max", "--min --x steps", "--min --at nan", "--min --at -1"):
        runfold("compare", "*", "--key", "loss", *flags.split()).error(2)
    runfold("export", "lr*", "--to", "csv", "--out", "x.csv", "--follow").error(2)
    assert "is a pattern" in runfold("edit", "lr*", "--tag", "a").error(2)


def test_a_run_of_a_later_release_is_named_and_the_others_are_read(rig, runfold, caplog):
    assert len(package.runs()) == len(package.runs().to_pandas()) == 0
    train("good", [1], {})
    rig.drain()
    rig.client.zadd(runs_key(rig.keys.prefix), {"later": 0})
    rig.client.hset(RunKeys(rig.keys.prefix, "later").meta, "layout", 99)
    assert names(package.runs()) == ["good"] and "'later' is left out" in caplog.text
    assert runfold("compare", "*", "-k", "loss", "--min", "--json").json()["unreadable"] == [
        "later"
    ]
    assert "upgrade" in runfold("export", "*", "--to", "csv", "--out", "x.csv").error()


@pytest.mark.parametrize("to", ["csv", "jsonl", "parquet"])
def test_an_export_of_a_pattern_is_one_table_with_the_configs(either, runfold, to):
    assert "72 results of 12 runs" in runfold("export", "lr*", "--to", to, "--out", "all").err
    read = {
        "csv": lambda: list(csv.DictReader(Path("all").read_text().splitlines())),
        "jsonl": lambda: list(map(json.loads, Path("all").read_text().splitlines())),
        "parquet": lambda: pandas.read_parquet("all").to_dict("records"),
    }
    rows, columns = read[to](), ("config/opt/lr", "config/seed", ":iteration", "loss")
    assert next(iter(rows[0])) == ":run"
    assert sorted((row[":run"], *(float(row[name]) for name in columns)) for row in rows) == sorted(
        (f"lr{lr}-{seed}", lr, seed, *point)
        for (lr, seed), losses in LOSSES.items()
        for point in enumerate(losses)
    )
    assert "no results: odd-e-empty" in runfold("export", "odd*", "--to", to, "--out", "odd").err


def test_the_pages_example_prints_what_it_shows(rig, runfold):
    page = (ROOT / "docs" / "compare.md").read_text(encoding="utf-8")
    sweep, console, program = re.findall(r"^```\w+\n(.*?)^```", page, re.MULTILINE | re.DOTALL)[:3]
    exec(sweep, scope := {})
    rig.drain()
    line, _, shown = console.partition("\n")
    assert runfold(*shlex.split(line)[2:]).out == shown
    exec(program, scope)
    assert (len(scope["best"]), len(scope["curves"])) == (3, 60)
