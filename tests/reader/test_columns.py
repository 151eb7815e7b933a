"""Frames and Parquet files that are built from columns equal those built row by row."""

import json
import math
import warnings

import pandas
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runfold.core.stored.text import render, strict_json
from runfold.reader import frames
from runfold.reader.export.formats.parquet import Parquet
from runfold.reader.export.sink import as_row
from runfold.reader.sources.hashes import as_block, as_result
from support.saved_runs import frame_row_by_row

_EDGES = [0.0, -0.0, 1e16, 1e16 - 2, 2**53 + 1, 10**16, 2**63, -(2**63), 10**30, math.nan, math.inf]
_KINDS = [
    st.integers(-5, 5),
    st.floats(),
    st.sampled_from(_EDGES),
    st.booleans(),
    st.none(),
    st.text("a7é", max_size=2),
    st.lists(st.integers(0, 2), max_size=2),
    st.fixed_dictionaries({"a": st.floats(allow_nan=False)}),
]


@st.composite
def runs(draw):
    """Result hashes in pages. Each field has one or two kinds of value, and perhaps gaps."""
    kinds = st.lists(st.sampled_from(_KINDS), min_size=1, max_size=2).map(st.one_of)
    fields = draw(st.dictionaries(st.sampled_from(["a", "a:count", "b", "7", "Z"]), kinds))
    sparse = draw(st.sets(st.sampled_from(sorted(fields)))) if fields else set()
    pages = [[]]
    for iteration in sorted(draw(st.sets(st.integers(0, 50), max_size=6))):
        missing = draw(st.sampled_from([[], ["1"]]))
        own = {name: draw(kind) for name, kind in fields.items()}
        own = {name: v for name, v in own.items() if name not in sparse or draw(st.booleans())}
        own |= {":iteration": iteration, ":workers": 1, ":expected": 2, ":missing": missing}
        own |= {":revision": 0, ":attempt": 0, ":time": draw(st.sampled_from([5, 5.5]))}
        own |= {":conflicts": ["a"]} if draw(st.booleans()) else {}
        stored = {name.encode(): render(value).encode() for name, value in own.items()}
        pages[-1].append(stored | {b":status": b"partial" if missing else b"complete"})
        pages += [[]] * draw(st.booleans())
    return list(filter(None, pages))


def results_in(pages):
    return [as_result(stored) for page in pages for stored in page]


@settings(max_examples=150)
@given(runs(), st.integers(0, 6))
def test_a_frame_is_the_one_that_pandas_makes_of_the_results(pages, expected_rows):
    frame = frames.frame_of(pandas, map(as_block, pages), expected_rows)
    wanted = frame_row_by_row(results_in(pages))
    pandas.testing.assert_frame_equal(frame, wanted, check_exact=True)
    assert repr(frame.to_dict()) == repr(wanted.to_dict())


def test_a_long_wide_frame_takes_new_values_and_columns_without_a_warning(monkeypatch):
    monkeypatch.setattr(frames, "_MANY_ROWS", 0)
    about = {":status": "complete", ":missing": "[]"} | dict.fromkeys([":workers", ":time"], "1")
    own = about | {f"key{n}": "0.5" if n % 2 else "1" for n in range(300)}
    page = [{k.encode(): v.encode() for k, v in (own | {":iteration": n}).items()} for n in "01"]
    frame = frames.frame_of(pandas, [as_block(page)], 2)
    with warnings.catch_warnings(action="error"):
        frame["new"] = frame["key0"] + frame["key1"]
        frame.loc[0, "key1"] = 9.5
    assert (list(frame["new"]), list(frame["key1"])) == ([1.5, 1.5], [9.5, 0.5])


@pytest.mark.parametrize("by_rows", [False, True])
@settings(max_examples=60)
@given(runs())
def test_a_parquet_file_gives_back_every_value_exactly(tmp_path, by_rows, pages):
    sink, rows = Parquet(str(tmp_path / "out")), [as_row(r, bool) for r in results_in(pages)]
    for each in rows if by_rows else map(as_block, pages):
        (sink.write if by_rows else sink.write_block)(each)
    sink.close()
    table = pq.read_table(tmp_path / "out")
    assert set(table.column_names) >= {name for row in rows for name in row} and len(table) == len(
        rows
    )
    for name in table.column_names:
        wanted, found = [row.get(name) for row in rows], table[name].to_pylist()
        if table[name].type == "string" and not all(isinstance(v, str | None) for v in wanted):
            found = [each and json.loads(each) for each in found]
            wanted = json.loads(strict_json(wanted))
        assert all(a == b or (a != a and b != b) for a, b in zip(found, wanted, strict=True)), name
