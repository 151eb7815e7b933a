"""Stored snapshots and results of evaluations, arrays and histograms keep their meaning."""

import json
from pathlib import Path

from pytest import approx

from runfold.core.stored.text import parse
from support.offline import Offline, fields_of

STORED = Path(__file__).parents[1] / "fixtures" / "evaluation-1"
PAYLOADS = [(STORED / f"flush-{rank}.snapshot").read_bytes() for rank in range(2)]
RESULT = {name: parse(t) for name, t in json.loads((STORED / "result.json").read_text()).items()}


def test_the_stored_result_reads_as_it_did():
    assert RESULT["classes/confusion"] == [[2, 0, 0], [0, 1, 0], [1, 0, 1]]
    assert RESULT["ids/classes/confusion"] == [[1, 0, 0], [0, 1, 0], [1, 0, 1]]
    wide = RESULT["ids/wide/confusion"]
    assert {len(wide), *map(len, wide)} == {101} and sum(map(sum, wide)) == 5
    assert (wide[0][:5], wide[2][:5]) == ([1, 0, 0, 0, 1], [0, 0, 1, 1, 0])


def test_the_stored_snapshots_give_the_stored_result():
    fields = fields_of(PAYLOADS)
    for name, value in RESULT.items():
        if name.endswith(":left_out"):  # The reasons' words may change.
            assert fields[name].keys() == value.keys()
        else:
            assert fields[name] == (approx(value) if type(value) is float else value), name


def test_they_merge_with_a_worker_of_today_which_gives_a_text_id_the_same_number():
    producer = Offline(2)
    producer.log_regression("ids/fit", [9, 1], [0, 1], ids=["sample 1", "new"])
    fields = fields_of([*PAYLOADS, producer.snapshot()])
    assert (fields["ids/fit/count"], fields["ids/fit:duplicates"]) == (5, 2)
    assert fields["ids/fit/mae"] == approx(RESULT["ids/fit/mae"] * 4 / 5)
