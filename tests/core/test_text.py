"""Values as they stand in hashes, and results as they come back out."""

import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runfold import Result
from runfold.core.fields import base_key
from runfold.core.stored.text import parse, render, strict_json

TRICKY = st.sampled_from(["nan", "inf", "NaN", '"n\\u0061n"', "n\\u0061n", "1e999", "\udcff"])
TEXTS = st.text(max_size=6) | TRICKY
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=6,
)


def same(a, b):
    if isinstance(a, list):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, dict):
        return list(a) == list(b) and all(map(same, a.values(), b.values()))
    return (a == b and isinstance(a, bool) == isinstance(b, bool)) or (a != a and b != b)


def strictly(text):
    return json.loads(text.encode(), parse_constant=lambda word: pytest.fail(f"{word} in {text}"))


def result_of(fields):
    about = {":iteration": 3, ":workers": 1, ":expected": 2, ":missing": ["1"], ":revision": 0}
    stored = {name: render(v) for name, v in (about | {":attempt": 0, ":time": 5} | fields).items()}
    return Result._from_hash({**stored, ":status": "partial", ":from_the_future": "?"})


@given(VALUES)
def test_a_value_comes_back_from_its_text_which_is_strict_json_but_for_three_words(value):
    text = render(value)
    assert same(parse(text), value)
    if text not in ("nan", "inf", "-inf"):
        strictly(text)
    strictly(strict_json(value))


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (1000.0, "1000"),
        (0.1 + 0.2, "0.30000000000000004"),
        (1e-7, "1e-07"),
        (2.0**53, "9007199254740992"),
        (-math.inf, "-inf"),
        ("nan", '"nan"'),
        ("é\n", '"é\\n"'),
        ((1.0, math.inf, {2: None}), '[1,1e999,{"2":null}]'),
    ],
)
def test_text_is_short_and_whole_numbers_have_no_point(value, text):
    assert render(value) == text


def test_a_result_maps_metric_fields_and_has_the_rest_as_attributes():
    result = result_of({"loss": 0.5, "loss:count": 2})
    assert result == {"loss": 0.5, "loss:count": 2}
    assert (result.iteration, result.status, result.missing) == (3, "partial", ["1"])
    assert repr(result).startswith("<Result of iteration 3, partial, 1 of 2")


def test_nested_splits_keys_and_puts_a_key_that_is_also_a_prefix_under_empty_text():
    result = result_of({"a": 1, "a:count": 2, "a/b": 3, "a/b:p50": 4, "c/d/e": {"f": 5}})
    assert result.nested() == {
        "a": {"": 1, "b": 3, "b:p50": 4},
        "a:count": 2,
        "c": {"d": {"e": {"f": 5}}},
    }


@given(st.lists(st.text("ab/", min_size=1, max_size=4), unique=True))
def test_nested_loses_no_field_however_keys_overlap(keys):
    def leaves(node):
        return [n for each in node.values() for n in leaves(each)] if type(node) is dict else [node]

    result = result_of({key: number for number, key in enumerate(keys)})
    assert sorted(leaves(result.nested())) == list(range(len(keys)))


@pytest.mark.parametrize(
    ("field", "key"),
    [("a:count", "a"), ("a:b:p99.9", "a:b"), ("a:p1e-05", "a"), ("a:b", "a:b"), ("a:ppl", "a:ppl")],
)
def test_a_derived_field_leads_back_to_its_key(field, key):
    assert base_key(field) == key


def test_a_nan_in_a_list_is_told_from_the_word():
    number, word = parse(render([math.nan, "nan"]))
    assert math.isnan(number) and word == "nan"
