"""Evaluations, arrays and histograms in `runfold show`."""

import json

import pytest

from runfold.cli.display.progress import LinesView
from runfold.cli.main import execute
from runfold.reader.patterns import Patterns
from support.figures import MATRICES, log_figures, log_many_classes


@pytest.fixture
def show(capsys):
    def show(*words):
        assert execute(["show", "run", *words]) == 0
        return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]

    return show


def test_a_matrix_classes_an_array_and_a_histogram_can_be_read(rig, show):
    log_figures(rig)
    lines = show("0")
    for line in (
        "cat <b>dog</b> [red]=bird|",
        "cat 1 1 0",
        "[red]=bird| 2 0 0",
        "class precision recall f1 count",
        "<b>dog</b> 0.6667 1 0.8 2",
        "[0 1,234.57]",
        "weights -0.625 -5 ▄█▄ 2 min=-5 max=1.5 count=4 below=1",
    ):
        assert line in lines
    assert any(line.startswith("one/auroc – left out: ") for line in lines)
    assert json.loads(show("--json")[0])["val/confusion"] == MATRICES[1]


def test_of_many_classes_the_worst_are_shown_and_the_rest_is_said_to_be_left_out(rig, show):
    log_many_classes(rig)
    lines = show()
    assert "val the 10 of 200 classes with the lowest F1; --json has all" in lines
    assert lines[lines.index("class precision recall f1 count") + 2].startswith("7 ")
    assert lines[-2:] == ["7 150 3", "8 9 1"]


def test_workers_that_disagree_on_the_classes_are_named(rig, show):
    for rank, producer in enumerate(rig.ranks(2)):
        producer.log_classification("val", [0, 1], [0, 1], num_classes=3 + rank)
        producer.flush(0)
    rig.drain()
    assert any(line.startswith("key 'val': unlike worker 0, worker 1 has") for line in show())


def test_a_metric_that_the_last_evaluation_lacks_shows_no_earlier_value(rig, show):
    with rig.producer(0, 1) as producer:
        for targets in ([0, 1], [0, 0]):
            producer.log_classification("val", [0.2, 0.9], targets)
            producer.flush()
    rig.drain()
    assert "val/auroc 1" in show("0")
    assert show() == show("1")


def test_a_line_has_an_evaluations_numbers_and_its_lists_only_if_singled_out(rig, capsys):
    result, lines = log_figures(rig).get(0), []
    for pattern in ("val", "val/confusion"):
        view = LinesView(Patterns([pattern]))
        view.add(result)
        view.tick(is_last=True)
        lines.append(capsys.readouterr().err)
    assert "val/recall 0.5" in lines[0] and "[" not in lines[0]
    assert "val/confusion [[1,1,0]" in lines[1]
