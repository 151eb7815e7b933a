"""`runfold tail`: its table, its lines, and how little it reads."""

import io
import json
import math
import signal
from contextlib import closing
from types import SimpleNamespace

import pytest
from rich.console import Console

from runfold.cli.commands.tail import line
from runfold.cli.display.board import board, sparkline
from runfold.reader.findings.finding import Finding
from runfold.reader.following.feed import NewestResults, ResultFeed
from runfold.reader.patterns import Patterns
from runfold.reader.sources.opening import open_source
from support.long_history import command_counts
from support.watchers import Running, health, log_items, result

NAN = {"loss": 2, "loss:nan": 1, "loss:nonfinite_workers": ["3"]}


def screen(results, run=None, keys=(), size=(80, 24), fault=None, latest=None, found=()):
    recent = SimpleNamespace(results=results, latest=latest or (results or [None])[-1])
    out = Console(file=io.StringIO(), width=size[0], color_system=None)
    out.print(board(recent, run or health(), fault, Patterns(keys), size, found))
    return out.file.getvalue()


@pytest.mark.parametrize(
    ("values", "bars"),
    [
        (range(8), "▁▂▃▄▅▆▇█"),
        ([1, 1, 500, 1], "▁▁█▁"),
        ([3, 3], "▅▅"),
        ([0, math.nan, None, "text", 1], "▁!  █"),
        ([-1.7e308, 1.7e308, 10**400], "▁█ "),
    ],
)
def test_a_sparkline_has_a_bar_a_gap_or_a_mark_for_each_iteration(values, bars):
    assert sparkline("x", [result(0, {"x": value}) for value in values]).plain == bars


def test_nans_and_missing_and_silent_workers_stand_out():
    last = result(1, NAN, status="partial", workers=1, missing=["1"])
    silent = Finding("silent", ["1"], [], 1, None, "rank 1, for 40 s\nand more")
    text = screen([result(0, {"loss": 1}), last], found=[silent])
    assert "iteration 1, partial, 1 of 2 workers" in text
    assert "missing worker 1" in text and "silent: rank 1, for 40 s\n" in text
    assert text.splitlines()[-1].split() == ["loss", "2", "▁!", "1", "NaN", "from", "worker", "3"]


@pytest.mark.parametrize("size", [(80, 24), (40, 12), (200, 50)])
def test_the_table_fits_the_screen_and_keeps_the_key_with_a_nan(size):
    fields = {f"a/{'long/' * 30}{number}": 1.23456789e-5 for number in range(100)} | NAN
    lines = screen([result(i, fields) for i in range(40)], size=size).splitlines()
    assert len(lines) < size[1]
    assert lines[-2].startswith("loss") and "more; choose with --key" in lines[-1]
    assert lines[-3].split()[0][-1].isdigit()


def test_a_key_from_an_earlier_iteration_says_so():
    results = [result(0, {"eval": 1}), result(1, {})]
    assert "last logged at 0" in screen(results, latest=result(1, {"eval": 1}))


def test_an_empty_run_and_an_outage_are_explained():
    text = screen([], fault="Redis can't be reached")
    assert "waiting for the first result" in text and "Redis can't be reached" in text


def test_users_text_is_neither_markup_nor_an_escape_code():
    odd = result(0, {"[bold]<b>x</b>": "\x1b[2J\x9b\n"})
    for text in (screen([odd], health(run="[red]r")), line(odd, Patterns())):
        assert "[bold]<b>x</b>" in text and "\x1b" not in text and "\x9b" not in text
    assert "[red]r" in screen([odd], health(run="[red]r"))


def test_a_line_has_the_chosen_fields_and_whatever_is_wrong():
    fields = NAN | {"my return": 0.25, "my return:p99": 7}
    partial = result(7, fields, status="partial", workers=1, missing=["1"], revision=2)
    assert line(partial, Patterns()) == (
        'iteration 7 partial 1/2 revision 2 loss=2 "my return"=0.25 '
        "! NaN or inf in loss from worker 3 ! missing worker 1"
    )
    assert line(result(0, fields), Patterns(["*:p99"])).startswith(
        'iteration 0 complete 2/2 "my return:p99"=7 !'
    )


def hashes_read(server):
    """How many whole hashes the server has handed out since the last call."""
    count = command_counts(server.client).get("hgetall", 0)
    server.client.config_resetstat()
    return count


def test_neither_the_table_nor_the_lines_read_old_history(own_server, own_rig):
    own_server.start()
    producer = own_rig.producer(0, 1)

    def publish(iterations):
        for iteration in iterations:
            log_items(producer, [{"x": 1}], start=iteration)
        own_rig.drain()
        hashes_read(own_server)

    publish(range(0, 10_000, 100))
    with closing(open_source(own_rig.settings())) as source:
        feed, recent = ResultFeed(source.run("run"), back=2), NewestResults(source.run("run"), 3)
        assert [each.iteration for each in feed.poll()] == [9_800, 9_900]
        assert hashes_read(own_server) == 2
        recent.refresh()
        assert [each.iteration for each in recent.results] == [9_700, 9_800, 9_900]
        assert hashes_read(own_server) == 3 + 1  # And `latest`.
        publish([10_000])
        assert [each.iteration for each in feed.poll()] == [10_000]
        recent.refresh()
        assert hashes_read(own_server) == 2 + 1
        assert [each.iteration for each in recent.results] == [9_800, 9_900, 10_000]


def test_both_follow_a_revision_and_a_resume(rig):
    producer, settings = rig.producer(0, 1), rig.settings()
    log_items(producer, [{"x": 0}, {"x": 1}, {"x": 2}, {"x": 3}])
    rig.drain()
    with closing(open_source(settings)) as source:
        run = source.run("run")
        feed, recent = ResultFeed(run, back=0), NewestResults(run, 9)

        def step():
            rig.drain()
            recent.refresh()
            return [each["x"] for each in feed.poll()], [each["x"] for each in recent.results]

        assert step() == ([], [0, 1, 2, 3])
        log_items(producer, [{"x": 10}])
        assert step() == ([10], [10, 1, 2, 3])
        log_items(rig.producer(0, 1, resume_from=1), [{"x": 20}], start=2)
        assert step() == ([20], [10, 1, 20])


def test_piped_it_prints_plain_lines_until_ctrl_c(rig, tmp_path):
    producer = rig.producer(0, 1)
    log_items(producer, [{"x": 0}, {"x": 1, "y": 1}])
    rig.drain()
    with Running(tmp_path, "tail", "run", "-n", "1", "-k", "x") as command:
        command.until(lambda: command.out)
        log_items(producer, [{"x": 2}], start=2)
        rig.drain()
        command.until(lambda: "x=2" in command.out)
        assert command.stop(signal.SIGINT) == 0
    assert command.out == "iteration 1 complete 1/1 x=1\niteration 2 complete 1/1 x=2\n"
    assert command.err == ""


def test_it_waits_for_a_run_that_has_not_begun_and_prints_strict_json(rig, tmp_path):
    with Running(tmp_path, "tail", "run", "--json") as command:
        command.until(lambda: "waiting for it" in command.err)
        log_items(rig.producer(0, 1), [{"<b>x</b>": math.inf}])
        rig.drain()
        command.until(lambda: command.out.endswith("\n"))
        assert command.stop() == 0
    assert json.loads(command.out, parse_constant=pytest.fail)["<b>x</b>"] == "inf"
