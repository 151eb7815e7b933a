"""CSV and JSON Lines, and what all formats share. tests/extras has the other formats."""

import csv
import json
import math
import signal
import sys
import tracemalloc
from pathlib import Path

import pandas
import pytest

from runfold.cli.main import execute
from runfold.core.result import ABOUT
from runfold.reader.export.formats.tables import Csv, JsonLines
from runfold.reader.export.rows import Follower
from runfold.reader.export.settling import Settling
from runfold.reader.export.sink import Names, as_row
from runfold.reader.patterns import Patterns
from runfold.reader.sources.opening import open_source
from support.servers import poll
from support.watchers import Running, log_items, result


def export(to, *options, out="out"):
    return execute(["export", "run", "--to", to, "--out", out, *options])


def csv_rows():
    with open("out", newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def json_rows():
    lines = Path("out").read_text().splitlines()
    return [json.loads(line, parse_constant=pytest.fail) for line in lines]


def metrics(row):
    return {name: value for name, value in row.items() if name not in ABOUT}


def publish(rig, *rows):
    log_items(rig.producer(0, 1), rows)
    rig.drain()


def test_csv_reads_back_exactly_with_a_key_that_comes_late(rig):
    a, b = rig.ranks(2)
    a.log_value("loss", 0.1 + 0.2)
    a.flush(0)
    b.flush(0)
    a.log_value("loss", -1e-300)
    a.log_value("eval/é", math.nan)
    a.flush(5)
    rig.drain()
    assert export("csv") == 0
    frame = pandas.read_csv("out", float_precision="round_trip", index_col=":iteration")
    assert frame["loss"].to_dict() == {0: 0.1 + 0.2, 5: -1e-300}
    assert frame[":status"].tolist() == ["complete", "partial"]
    assert json.loads(frame[":missing"][5]) == ["1"]
    assert [row["eval/é"] for row in csv_rows()] == ["", "nan"]


def test_no_text_in_csv_becomes_a_formula_and_headers_stay_distinct(rig):
    texts = [
        "=1+1",
        "+1",
        "-1",
        "@SUM(A1)",
        "\t=1",
        " =1",
        "＝1",
        "a;=1",
        'b,"c"\r\n=1',
        "<b>x</b>",
    ]
    publish(rig, *({"=1+1": text, "'=1+1": -2, "<b>x</b>": 1} for text in texts))
    export("csv")
    rows = csv_rows()
    assert metrics(rows[0]) == {"'=1+1": "'=1+1", "''=1+1": "-2", "<b>x</b>": "1"}
    assert [row["'=1+1"] for row in rows[1:]] == [
        *("'+1", "'-1", "'@SUM(A1)", "'\t'=1", "' =1", "'＝1", "a;'=1"),
        *('b,"c"\r\n=1', "<b>x</b>"),
    ]


def test_json_is_strict_and_keeps_every_type(rig):
    values = [math.inf, [math.nan, {"a": -math.inf}], "line\u2028\udcff", True, None, 2**70]
    publish(rig, *({"=1+1": value} for value in values))
    export("jsonl")
    expected = ["inf", ["nan", {"a": "-inf"}], *values[2:]]
    assert [metrics(row) for row in json_rows()] == [{"=1+1": value} for value in expected]
    assert export("csv") == 0
    assert csv_rows()[2]["'=1+1"] == "line\u2028\\udcff"


@pytest.mark.parametrize(
    ("pattern", "fields"),
    [
        ("loss", ["loss", "loss:count"]),
        ("loss:count", ["loss:count"]),
        ("time", ["time/a", "time/a:count"]),
        ("time/", ["time/a", "time/a:count"]),
        ("*a", ["time/a", "time/a:count"]),
        ("w[0]", ["w[0]"]),
        ("los", []),
    ],
)
def test_a_pattern_selects_a_key_with_its_fields_or_a_group(pattern, fields):
    everything = ["loss", "loss:count", "time/a", "time/a:count", "timer", "w[0]", "w0"]
    assert list(filter(Patterns([pattern]).selects, everything)) == fields


def test_the_key_filter_applies_and_says_when_nothing_matches(rig, capsys):
    publish(rig, {"a": 1, "b": 2, "c": 3})
    export("jsonl", "-k", "a", "--key", "c")
    assert metrics(json_rows()[0]) == {"a": 1, "c": 3}
    assert "no key matches" not in capsys.readouterr().err
    export("jsonl", "-k", "a", "-k", "d")
    assert "no key matches d\n" in capsys.readouterr().err
    export("jsonl", "-k", "a,b")
    assert "no key matches a,b; for several, repeat --key" in capsys.readouterr().err


def test_an_earlier_attempt_is_exported_as_it_was_left(rig, capsys):
    publish(rig, {"x": 0}, {"x": 1}, {"x": 2})
    log_items(rig.producer(0, 1, resume_from=0), [{"x": 10}], start=1)
    rig.drain()
    export("jsonl")
    assert [row["x"] for row in json_rows()] == [0, 10]
    export("jsonl", "--attempt", "0")
    assert [row["x"] for row in json_rows()] == [0, 1, 2]
    assert export("jsonl", "--attempt", "2") == 1
    assert "no attempt 2" in capsys.readouterr().err
    assert len(json_rows()) == 3


def test_a_dash_is_standard_output(rig, capfd):
    publish(rig, {"x": 7})
    export("csv", out="-")
    header, row = capfd.readouterr().out.splitlines()
    assert header == ",".join([*ABOUT, "x"]) and row.endswith(",7")


@pytest.mark.parametrize(
    ("to", "out", "options", "cause"),
    [
        ("csv", ".", [], "Is a directory"),
        ("csv", "new/", [], "such as new/results.csv"),
        ("jsonl", "file/out", [], "is not a folder"),
        ("csv", "-", ["--follow"], "needs a file"),
        ("csv", "s3://bucket/out", [], "must be a path"),
        ("wandb", "-", [], "needs a folder"),
        ("csv", "out", ["--settle", "inf"], "--settle"),
    ],
)
def test_a_destination_that_cannot_work_is_refused_with_the_cause(
    rig, capfd, to, out, options, cause
):
    publish(rig, {"x": 1})
    Path("file").touch()
    assert export(to, *options, out=out) == 1
    assert cause in capfd.readouterr().err


@pytest.mark.parametrize("extra", ["tensorboard", "mlflow", "wandb"])
def test_a_missing_extra_says_what_to_install_and_writes_nothing(rig, monkeypatch, capsys, extra):
    publish(rig, {"x": 1})
    for name in [extra, *(name for name in sys.modules if name.startswith(f"{extra}."))]:
        monkeypatch.setitem(sys.modules, name, None)
    assert export(extra) == 1
    assert f"pip install 'runfold[{extra}]'" in capsys.readouterr().err
    assert not Path("out").exists()


def test_a_missing_format_lists_the_formats_on_one_line(capsys):
    assert execute(["export", "run", "--out", "out"]) == 2
    assert "csv, jsonl, parquet, tensorboard, mlflow, wandb\n" in capsys.readouterr().err


def test_an_unknown_run_leaves_an_existing_file_alone(rig):
    Path("out").write_text("mine")
    assert export("csv") == 1
    assert Path("out").read_text() == "mine"


@pytest.mark.parametrize("make", [JsonLines, lambda out: Csv(out, follow=False)])
def test_rows_are_not_kept_in_memory(make):
    tracemalloc.start()
    sink = make("out")
    for iteration in range(400):
        sink.write(as_row(result(iteration, {"x": f"{iteration:20000}"}), bool))
    sink.close()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert Path("out").stat().st_size > 8_000_000 and peak < 2_000_000


def test_renamed_keys_never_share_a_name():
    renamed = {}
    first = Names(str.lower, renamed)["A"]
    names = Names(str.lower, renamed, reserved=["step"])
    given = [names[key] for key in (first, "A", "a", "step", "A")]
    assert given[0] == first and given[2] == "a" and given[4] == given[1]
    assert len({*given, "step"}) == 5
    assert renamed == {"A": given[1], "step": given[3]}


def test_a_change_is_held_until_it_and_the_new_iterations_before_it_are_quiet():
    settling = Settling(5)
    settling.note([(10, 11), (11, 12), (12, 13)], now=0)
    assert settling.take(4.9, next_iteration=10) == []
    settling.note([(3, 4), (11, 12)], now=4.9)
    assert settling.take(5, next_iteration=10) == [(10, 11)]
    assert settling.take(10, next_iteration=11) == [(3, 4), (11, 12), (11, 12), (12, 13)]
    assert settling.take(99, next_iteration=13) == []


def test_an_iteration_that_never_settles_is_exported_after_twelve_waits():
    settling = Settling(5)
    for now in range(60):
        settling.note([(0, 1)], now)
        assert settling.take(now, 0) == []
    assert settling.take(60, 0) == [(0, 1)]


class Following:
    def __init__(self, rig, settle_s):
        self.is_stopped = False
        self.follower = Follower(open_source(rig.settings()).run(rig.run), Patterns(), settle_s)
        self._rows = self.follower.rows(lambda: self.is_stopped)

    def step(self):
        return [(row[":iteration"], row["x"]) for row in iter(self._rows.__next__, None)]

    def stop(self):
        self.is_stopped = True
        return [(row[":iteration"], row["x"]) for row in self._rows]


def test_a_revision_before_a_result_settles_leaves_one_row(rig):
    a, b = rig.ranks(2)
    a.log_value("x", 1, reduce="sum")
    a.flush(0)
    rig.drain()
    following = Following(rig, settle_s=1e6)
    assert following.step() == []
    b.log_value("x", 2, reduce="sum")
    b.flush(0)
    rig.drain()
    assert following.step() == []
    assert following.stop() == [(0, 3)]


def test_later_revisions_corrected_totals_and_resumes_each_add_a_row(rig):
    a, b = rig.ranks(2)
    for iteration in range(2):
        a.log_value("x", 1, reduce="lifetime_sum")
        a.flush(iteration)
    rig.drain()
    following = Following(rig, settle_s=0)
    assert following.step() == [(0, 1), (1, 2)]
    b.log_value("x", 10, reduce="lifetime_sum")
    b.flush(0)
    rig.drain()
    assert following.step() == [(0, 11), (1, 12)]
    resumed = rig.producer(0, 1, resume_from=0)
    resumed.log_value("x", 100, reduce="lifetime_sum")
    resumed.flush(1)
    rig.drain()
    assert following.stop() == [(1, 111)]
    assert following.follower.late == 3


def test_following_outlasts_an_outage_and_repeats_nothing(own_server, own_rig):
    own_server.options += ["--appendonly", "yes", "--appendfsync", "always"]
    own_server.start()
    producer = own_rig.producer(0, 1)
    log_items(producer, [{"x": 0}])
    own_rig.drain()
    following = Following(own_rig, settle_s=0)
    assert following.step() == [(0, 0)]
    own_server.kill()
    assert following.step() == []
    own_server.start()
    log_items(producer, [{"x": 1}], start=1)
    own_rig.drain()
    assert poll(following.step) == [(1, 1)]
    assert following.stop() == []


def test_a_followed_csv_is_live_widens_for_a_new_key_and_ends_whole_on_sigterm(rig, tmp_path):
    arguments = "export", "run", "--to", "csv", "--out", "out", "--follow", "--settle", "0"
    with Running(tmp_path, *arguments) as command:
        command.until(lambda: "waiting for it" in command.err)
        producer = rig.producer(0, 1)
        log_items(producer, [{"x": 0}])
        rig.drain()
        command.until(lambda: Path("out").exists() and len(csv_rows()) == 1)
        log_items(producer, [{"x": 1, "a": "late"}], start=1)
        rig.drain()
        assert command.stop() == 0
    assert [metrics(row) for row in csv_rows()] == [{"a": "", "x": "0"}, {"a": "late", "x": "1"}]
    assert "exported 2 results" in command.err


def test_an_interrupted_export_is_valid_and_says_that_it_is_short(rig, monkeypatch, capsys):
    publish(rig, {"x": 0}, {"x": 1}, {"x": 2})
    write = Csv.write
    monkeypatch.setattr(Csv, "write", lambda *a: (write(*a), signal.raise_signal(signal.SIGTERM)))
    assert export("csv") == 128 + signal.SIGTERM
    assert [row["x"] for row in csv_rows()] == ["0"]
    assert "later results are missing" in capsys.readouterr().err


def test_a_resume_in_the_middle_of_an_export_does_not_mix_two_attempts(rig, monkeypatch):
    log_items(rig.producer(0, 1), [{"x": 1}] * 30)
    rig.drain()
    write = Csv.write

    def resume_and_write(sink, row):
        if row[":iteration"] == 0:
            log_items(rig.producer(0, 1, resume_from=19), [{"x": 2}] * 10, start=20)
            rig.drain()
        write(sink, row)

    monkeypatch.setattr(Csv, "write", resume_and_write)
    assert execute(["export", "run", "--to", "csv", "--out", "out"]) == 0
    assert [row["x"] for row in csv_rows()] == ["1"] * 30
