"""Evaluations, arrays and ids: input of every kind, bad input, limits, and damaged states."""

import math
import pickle
import tracemalloc
from pathlib import PurePath

import msgpack
import numpy as np
import pytest
from pytest import approx

from runfold import Producer
from runfold.core.merge import merge
from runfold.core.reducers import samples
from runfold.core.reducers.evaluation import ranking
from runfold.core.stored.text import parse, render
from runfold.core.wire.decoder import Decoder
from support.evaluations import scattered
from support.needs import torch
from support.offline import Offline, by_hand, decoded, fields_of, floats

nan, inf = math.nan, math.inf
SCORES, TARGETS = [[0.75, 0.25, 0], [0.25, 0.5, 0.25], [0.25, 0.25, 0.5], [0, 1, 0]], [0, 1, 2, 2]


def merged(*logs):
    """Of one worker for each function."""
    producers = [Offline(rank) for rank in range(len(logs))]
    for producer, log in zip(producers, logs, strict=True):
        log(producer)
    return merge(decoded([producer.snapshot() for producer in producers]))


def classify(*arguments, **options):
    return lambda producer: producer.log_classification("x", *arguments, **options)


def regress(*arguments, **options):
    return lambda producer: producer.log_regression("x", *arguments, **options)


def values(*arguments, **options):
    return lambda producer: producer.log_values("x", *arguments, **options)


def array(*arguments, **options):
    return lambda producer: producer.log_array("x", *arguments, **options)


def result(*logs):
    return merged(*logs).fields()


@pytest.mark.parametrize(
    "convert",
    [
        lambda s, t: (np.array(s, np.float16), np.array(t, np.uint8)),
        lambda s, t: (np.asfortranarray(s), np.array(t, float)[:, None]),
        lambda s, t: (np.array(s, ">f8"), np.array(t, ">i4")),
        lambda s, t: (np.array(s, object), np.array(t, object)),
        lambda s, t: (torch.tensor(s, requires_grad=True), torch.tensor(t)),
        lambda s, t: (torch.tensor(s).bfloat16(), torch.tensor(t).int()),
        lambda s, t: (list(torch.tensor(s, requires_grad=True)), list(torch.tensor(t))),
    ],
)
def test_arrays_and_tensors_give_what_lists_give(convert):
    assert result(classify(*convert(SCORES, TARGETS))) == result(classify(SCORES, TARGETS))


@pytest.mark.parametrize("kind", [">f8", np.longdouble])
def test_scores_of_an_unusual_type_are_sent_as_float64(kind):
    assert result(classify(np.array([0.1, 0.7], kind), [0, 1]))["x/auroc"] == 1


@pytest.mark.parametrize("call", [classify, regress])
def test_a_squeezed_batch_of_one_is_one_sample(call):
    assert result(call(np.array([[0.75]]).squeeze(), [1])) == result(call([0.75], [1]))
    assert result(call(0.75, 1))["x/count"] == 1


def test_a_probability_may_have_rounded_to_past_one():
    assert result(classify([0, np.nextafter(np.float32(1), 2)], [0, 1]))["x/auroc"] == 1


def test_one_hot_targets_get_a_warning_and_several_labels_none(caplog):
    one_hot = np.eye(3)[np.arange(9) % 3]
    result(classify(one_hot, np.vstack([one_hot[1:], [1, 1, 0]])))
    assert not caplog.text
    assert result(classify(one_hot, one_hot))["x"] == "multilabel"
    assert "key 'x': N × C targets mean multi-label" in caplog.text


def test_what_was_logged_is_a_copy():
    producer, scores, targets = Offline(), np.array(SCORES), np.array(TARGETS)
    producer.log_classification("x", scores, targets)
    scores[:], targets[:] = 0, 0
    assert producer.result() == result(classify(SCORES, TARGETS))


def test_lists_say_what_they_hold_and_later_calls_may_leave_options_out():
    producer = Offline()
    producer.log_classification(
        "x", [0, 1], [0, -100], class_names=["a", "b", "c"], ignore_index=-100
    )
    producer.log_classification("x", [2, -100], [0, -100])
    fields = producer.result()
    assert (fields["x"], fields["x/count"], fields["x/class_names"]) == ("multiclass", 2, [*"abc"])
    assert fields["x/confusion"] == [[1, 0, 1], [0, 0, 0], [0, 0, 0]]
    assert fields["x/class_recall"] == [0.5, None, None]
    kinds = {name.removesuffix(":kind"): v for name, v in fields.items() if name.endswith(":kind")}
    assert kinds == {
        "x": "evaluation",
        "x/confusion": "confusion",
        "x/class_names": "class_names",
        **{f"x/class_{name}": "per_class" for name in ("precision", "recall", "f1", "count")},
    }


def test_multi_label_ignores_single_targets():
    scores = [[0.9, 0.2], [0.6, nan], [0.1, 0.7], [0.5, 0.5]]
    fields = result(classify(scores, [[1, 0], [0, -1], [-1, 1], [-1, -1]], ignore_index=-1))
    assert fields["x/confusion"] == [[[0, 1], [0, 1]], [[1, 0], [0, 1]]]
    assert (fields["x/count"], fields["x/accuracy"], fields["x/auroc"]) == (3, 2 / 3, 1)


def test_confident_logits_keep_their_order_and_a_masked_class_is_no_fault():
    assert result(classify([50.0, 60.0], [0, 1], logits=True))["x/auroc"] == 1
    fields = result(
        classify([[0, 50], [0, 60], [-inf, 0], [-inf, -inf]], [0, 1, 1, 0], logits=True)
    )
    assert (fields["x/auroc"], fields["x/count"], fields["x:inf"]) == (1, 3, 1)


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (classify([0, 1], [0]), r"scores of shape \(2,\) don't match targets of shape \(1,\)"),
        (classify(np.zeros((2, 3)), np.zeros((2, 4))), "don't match"),
        (classify(np.zeros((2, 3, 4)), np.zeros((2, 4))), "reshape them"),
        (classify(np.zeros((2, 3, 4, 4)), np.zeros((2, 4, 4))), "with the classes last"),
        (classify([[0, 8, 3]], [[0, 8, 2]]), "a target is 8.*multi-label, so flatten"),
        (classify([0.0, 2.0], [0, 2]), "a score is 2.*predicted labels as integers"),
        (classify([1.001], [1]), "a score is 1.001"),
        (classify([[0.5, 0.5], [1.0]], [0, 1]), "rows of the scores differ in length"),
        (classify(SCORES, [0, 1, 2, 3]), "a target is 3, outside 0 to 2"),
        (classify([0, 1], [-100, 1]), "a target is -100.*ignore_index="),
        (classify([0, 5], [0, 1], num_classes=3), "a predicted label is 5"),
        (classify([0.5], [0.3]), "a target is 0.3, which is no class"),
        (classify([0.5], [nan]), "a target is nan"),
        (classify([0.5], [inf]), "a target is inf"),
        (classify([nan, -1.5], [0, 1]), "a score is -1.5.*logits=True"),
        (classify([0, 1], [0, 1], logits=True), "can't be logits"),
        (classify([0.0, 2.0], [0, 1], num_classes=3), "pass predicted labels as integers"),
        (classify(SCORES, TARGETS, num_classes=4), "3 columns for 4 classes"),
        (classify(SCORES, TARGETS, class_names=["a"]), "1 names for 3 classes"),
        (classify(SCORES, TARGETS, class_names="abc"), "must be a list"),
        (classify(SCORES, TARGETS, top_k=4), "from 1 to 3"),
        (classify([0], [0], top_k=1), "a score for each class"),
        (classify([0], [0], num_classes=10**7), "2 to 1000000 classes"),
        (classify(["cat"], ["cat"]), "list of numbers"),
        (classify([0], [0], ids=[1, 2]), r"ids of shape \(2,\) for 1 samples"),
        (classify([0], [0], ids=[0.5]), "an id must be an integer or text"),
        (classify([0], [0], ids={1}), "ids must be a sequence"),
        (regress([1.0, 2.0], [[1.0, 2.0], [3.0, 4.0]]), "don't match"),
        (array(1.0), "log_value takes that"),
        (array([1], reduce="ema"), "takes sum, mean, min, max"),
        (array(np.zeros(65_537)), "1 to 65536 elements"),
        (values([1], ids=[1], reduce="ema"), "'ema' takes no ids="),
        (values([1], ids=[1], reduce="sum", window=2), "takes no window"),
        (values([1], ids=[1], weight=-1), "a weight is negative"),
    ],
)
def test_bad_input_raises_at_the_call_and_leaves_the_key_free(log, cause):
    producer = Offline()
    with pytest.raises((ValueError, TypeError), match=f"^key 'x': .*{cause}"):
        log(producer)
    producer.log_value("x", 1, reduce="sum")
    assert producer.result() == {"x": 1}


@pytest.mark.parametrize(
    ("first", "then", "cause"),
    [
        (classify(SCORES, TARGETS), classify(np.eye(4), TARGETS), "num_classes=4 instead of 3"),
        (classify([0.5], [1], logits=True), classify([0.5], [1]), "'probabilities' instead of"),
        (classify([1], [1], ids=[1]), classify([1], [1]), "no ids="),
        (classify([1], [1]), regress([1], [1]), "first logged as 'classification'"),
        (classify([1], [1]), lambda p: p.log_value("x", 1.0), "in use by log_classification"),
        (regress([1], [1]), lambda p: p.log_time("x"), "in use by log_regression"),
        (array([1, 2]), array([1, 2, 3]), r"shape=\(3,\) instead of \(2,\)"),
        (array([1]), values([1]), "in use by log_array"),
        (values([1]), array([1]), "first logged as 'mean'"),
        (values([1]), values([1], ids=[1]), "without ids="),
        (values([1], ids=[1]), values([1]), "with ids="),
        (values([1], ids=[1]), lambda p: p.log_value("x", 1.0), "with ids="),
        (values([1], ids=[1]), lambda p: p.log_time("x"), "with ids="),
    ],
)
def test_a_call_that_differs_from_the_first_raises_and_logs_nothing(first, then, cause):
    producer = Offline()
    first(producer)
    with pytest.raises(ValueError, match=f"^key 'x': .*{cause}"):
        then(producer)
    assert producer.result() == result(first)


@pytest.mark.parametrize(
    ("usual", "odd", "cause"),
    [
        (classify(SCORES, TARGETS), classify(np.eye(4), TARGETS), "num_classes=4 instead of 3"),
        (classify([0], [0], class_names=[*"ab"]), classify([0], [0], class_names=[*"ba"]), "names"),
        (array([1, 2]), array([1, 2], reduce="max"), "reduce='max' instead of 'sum'"),
        (values([1], ids=[1]), values([1], ids=[2], reduce="sum"), "reduce='sum'"),
    ],
)
def test_workers_that_disagree_are_a_conflict(usual, odd, cause):
    outcome = merged(usual, odd, usual)
    fields = outcome.fields()
    error = fields.pop("x:error")
    assert error.startswith("key 'x': unlike worker 0, worker 1 has ") and cause in error
    assert (outcome.conflicts, fields) == ({"x"}, result(usual, usual))


def test_a_key_of_the_users_stands_over_a_metric_of_that_name():
    outcome = merged(classify([1], [1]), lambda producer: producer.log_value("x/accuracy", 7))
    assert (outcome.conflicts, outcome.fields()["x/accuracy"]) == ({"x/accuracy"}, 7)


@pytest.mark.parametrize("ids", [None, range(3)])
@pytest.mark.parametrize("call", [classify, regress])
def test_samples_that_are_not_finite_are_counted_and_traced(call, ids):
    others = ids and [7, 8]
    clean = call([0.25, 0.75], [0, 1], ids=others)
    fields = result(clean, call([nan, inf, nan], [0, 1, 1], ids=ids))
    assert fields == result(clean) | {"x:nan": 2, "x:inf": 1, "x:nonfinite_workers": ["1"]}
    alone = result(call([nan] * 3, [0, 1, 1], ids=ids))
    assert [name for name in alone if "/" in name] == ["x/count"] and alone["x/count"] == 0
    assert set(alone["x:left_out"].values()) == {"there is no finite sample"}


def test_what_is_undefined_has_its_reason():
    assert result(classify([0.25, 0.5], [0, 0], class_names={1: "ill", 0: "well"}))[
        "x:left_out"
    ] == {
        "precision": "no prediction is of class 'ill'",
        "recall": "no target is of class 'ill'",
        "f1": "no target or prediction is of class 'ill'",
        "mcc": "the targets are all of one class",
        "auroc": "no target is of class 'ill'",
        "average_precision": "no target is of class 'ill'",
    }
    equal = result(regress([1, 2, 3], [0.1] * 3), regress([4], [0.1]))
    assert equal["x:left_out"] == dict.fromkeys(["r2", "pearson"], "the targets are all equal")
    assert [*result(regress([0.1] * 3, [1, 2, 3]))["x:left_out"]] == ["pearson"]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("count", [20, 21])
def test_the_limit_on_scores_does_not_depend_on_the_split(monkeypatch, seed, count):
    monkeypatch.setattr(ranking, "MOST_SCORES", 20)
    scores, targets = np.linspace(0, 1, count), np.arange(count) % 2

    def log(producer, rows, _):
        producer.log_classification("x", scores[rows], targets[rows])

    fields = fields_of(scattered(np.random.default_rng(seed), count, log)[0])
    assert fields == result(classify(scores, targets)) and fields["x/count"] == count
    assert ("x/auroc" in fields) == (count == 20)
    assert count == 20 or fields["x:left_out"]["auroc"].endswith("more than 20")


def test_too_many_ids_in_a_flush_are_an_error_in_the_result_and_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(samples, "MAX_IDS", 3)
    producer = Offline()
    producer.log_regression("x", [1] * 4, [1] * 4, ids=range(4))
    cause = "more than 3 samples with ids in one flush; flush more often"
    assert producer.result()["x:error"] == f"key 'x': worker 0: {cause}" and cause in caplog.text


def test_a_thousand_classes_keep_no_scores_and_store_no_zeros():
    rng, producer = np.random.default_rng(0), Offline()
    scores, wanted = rng.random((250, 1000), np.float32), np.zeros((1000, 1000), int)
    tracemalloc.start()
    for start in range(0, 12_500, 250):
        targets = rng.integers(1000, size=250)
        producer.log_classification("x", scores, targets, ids=np.arange(start, start + 250))
        np.add.at(wanted, (targets, scores.argmax(axis=1)), 1)
    snapshot, (_, peak) = producer.snapshot(), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 25e6 and len(snapshot) < 10 * 12_500  # The scores were 50 MB.
    metrics = merge(decoded([snapshot])).metrics
    text = render(metrics["x/confusion"][""])
    assert len(text) < 150_000 and parse(text) == wanted.tolist()
    assert metrics["x"][":left_out"]["auroc"].endswith("more than 256 classes")


def test_an_item_is_never_taken_for_a_matrix():
    item = {"matrix": 2, "rows": [0], "columns": [0], "counts": [1]}
    assert parse(render(item)) == item
    posing = render(item).replace("matrix", "m\\u0061trix")
    (refused,) = Decoder().decode([by_hand({"same": ["x"]}, states=[posing])])
    assert "poses as a matrix" in refused.reason


def test_a_data_set_in_one_call_is_taken_in_pieces():
    count = 500_001
    fields = result(values(np.arange(count), ids=np.arange(count) % (count - 1), weight=2))
    assert (fields["x"], fields["x:weight"], fields["x:duplicates"]) == (249_999.5, 1e6, 1)


def test_ids_may_be_text_and_the_lowest_workers_first_stands():
    fields = result(
        values([1, 2, 100], ids=["a", 2**63 + 1, "a"]),
        values([100, 3], ids=np.array([2**63 + 1, 2**63], np.uint64)),
        values([nan, 6, 100], ids=[PurePath("a"), 7.0, 7], weight=[1, 2, 3]),
    )
    assert fields == {"x": 18 / 5, "x:weight": 5, "x:count": 4, "x:duplicates": 4}
    assert result(values([1], ids=[1], weight=0)) == result(values([], ids=[])) == {}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("reduce", ["sum", "mean", "min", "max"])
def test_arrays_merge_element_by_element_in_any_split(reduce, seed):
    rng = np.random.default_rng(seed)
    arrays = rng.normal(size=(9, 2, 3))

    def log(producer, rows, _):
        for row in rows:
            producer.log_array("x", arrays[row], reduce=reduce)

    fields = fields_of(scattered(rng, 9, log)[0])
    assert np.array(fields.pop("x")) == approx(getattr(np, reduce)(arrays, axis=0))
    assert fields == {"x:kind": "array", "x:count": 9}


def test_an_arrays_elements_that_are_not_finite_are_set_aside():
    fields = result(array([1, nan, nan], reduce="mean"), array([3, 5, inf], reduce="mean"))
    assert fields["x"] == approx([2, 5, nan], nan_ok=True)
    assert (fields["x:nan"], fields["x:inf"], fields["x:nonfinite_workers"]) == (2, 1, ["0", "1"])


def test_peek_gives_a_workers_own_metrics_and_a_checkpoint_holds_none():
    producer = Offline()
    producer.log_classification("x", SCORES, TARGETS)
    producer.log_array("a", [1, 2])
    producer.log_values("v", [1, 3, 9], ids=[0, 1, 1])
    own = producer.peek("x")
    assert (producer.peek("x/accuracy"), producer.peek("a"), producer.peek("v")) == (
        0.75,
        [1, 2],
        2,
    )
    assert math.isnan(producer.peek("x/top5_accuracy")) and producer.state_dict()["metrics"] == {}
    with pytest.raises(KeyError):
        producer.peek("a/accuracy")
    fields = producer.result()
    assert own == {name[2:]: v for name, v in fields.items() if "/" in name and ":" not in name}
    assert producer.peek("x/accuracy", None) is None


def test_a_copy_knows_the_first_calls_options_and_a_disabled_producer_takes_anything(rig):
    (producer,) = rig.ranks(1)
    producer.log_classification("x", SCORES, TARGETS)
    with pickle.loads(pickle.dumps(producer)) as copy, pytest.raises(ValueError, match="instead"):
        copy.log_classification("x", np.eye(4), TARGETS)
    for log in (classify(None, None), regress(None, None), array(None), values(None, ids=1)):
        log(Producer(enabled=False))


@pytest.mark.parametrize(
    ("log", "path", "value", "reason"),
    [
        (classify(SCORES, TARGETS), (0, 0), 10**9, "2 to 1000000 classes"),
        (classify(SCORES, TARGETS), (0, 4), [9], "top_k"),
        (classify(SCORES, TARGETS), (1,), 5, "impossible totals"),
        (classify(SCORES, TARGETS), (2,), 5, "impossible counts"),
        (classify(SCORES, TARGETS), (4,), floats(3, 4), "impossible totals"),
        (classify(SCORES, TARGETS), (5,), {}, "the wrong columns"),
        (classify(SCORES, TARGETS), (5, "target", 1), bytes([0, 1, 2, 3]), "column 'target'"),
        (classify(SCORES, TARGETS), (5, "target", 0), "|O", "column 'target'"),
        (classify([0.1], [1]), (5, "scores", 1), floats(nan), "column 'scores'"),
        (classify([1], [1], ids=[1]), (1,), 2**40, "impossible column"),
        (classify([[1, 0]], [[1, 0]]), (4,), floats(1, 2, *[0] * 8), "impossible totals"),
        (regress([1], [1]), (4,), floats(1, 0, -1, *[0] * 7), "impossible totals"),
        (values([1], ids=[1]), (0, 0), "item", "takes no ids"),
        (values([1], ids=[1]), (5, "weight"), ["<f8", floats(0)], "impossible values or weights"),
        (values([1], ids=[1], bins=[0, 1]), (0, 1), [1.0, 0.0], "edges"),
        (array([1, 2]), (1,), [3], "don't fit the shape"),
        (array([1, 2]), (3,), 1, "impossible counts"),
    ],
)
def test_a_damaged_state_is_refused(log, path, value, reason):
    log(producer := Offline())
    parts = msgpack.unpackb(producer.snapshot())
    holder = parts["states"][0]
    for step in path[:-1]:
        holder = holder[step]
    holder[path[-1]] = value
    (refused,) = Decoder().decode([msgpack.packb(parts)])
    assert refused.reason.startswith("key 'x': ") and reason in refused.reason
