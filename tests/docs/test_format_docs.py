"""The examples and figures of docs/reducers.md and docs/format.md."""

import doctest
import json
import re
from pathlib import Path

from runfold.core import limits, metric
from runfold.core.reducers import CHOICES, REDUCERS
from runfold.core.reducers.record import MAX_RECORD_LEAVES
from runfold.core.wire.snapshot import Header
from support.offline import Offline, fields_of

DOCS = Path(__file__).parents[2] / "docs"
FORMAT = (DOCS / "format.md").read_text(encoding="utf-8")


def example(language):
    return re.search(f"```{language}\n(.*?)```", FORMAT, re.DOTALL)[1]


def first_cells(page):
    return {name for row in re.findall(r"^\| ([^|]*)", page, re.M) for name in row.split("`")[1::2]}


def test_the_worked_numbers_are_what_the_reducers_give():
    page = doctest.testfile(str(DOCS / "reducers.md"), module_relative=False, encoding="utf-8")
    docstring = doctest.testmod(metric)
    assert (page.failed, docstring.failed) == (0, 0)
    assert page.attempted > 20


def test_the_pages_have_a_row_for_every_reducer_and_header_field():
    assert first_cells((DOCS / "reducers.md").read_text(encoding="utf-8")) >= CHOICES.keys()
    assert first_cells(FORMAT) >= {*REDUCERS, *Header.__slots__}


def test_the_snapshot_written_by_hand_gives_its_stated_result():
    exec(example("python"), names := {})
    stated = {"loss": 1.5, "accuracy": 0.9, "return": 20, "return:p75": 30}
    assert stated.items() <= fields_of([names["snapshot"]]).items()


def test_the_state_dict_is_one_that_a_producer_gives():
    producer = Offline()
    producer.log_values("loss", [1, 2, 3], ema_coeff=0.5)
    producer.log_values("return", [1, 2, 3], reduce="rolling", window=2)
    assert producer.state_dict() == json.loads(example("json"))


def test_the_table_of_limits_has_each_limit_in_force():
    units = {"": 1, "KiB": limits.KIB, "MiB": limits.MIB}
    rows = re.findall(r"\| ([\d,]+) ?(\w*) \| the ", FORMAT.partition("## Limits")[2])
    stated = [int(number.replace(",", "")) * units[unit] for number, unit in rows]
    in_force = [value for name, value in vars(limits).items() if name.startswith("MAX_")]
    assert sorted(stated) == sorted([*in_force, MAX_RECORD_LEAVES])
