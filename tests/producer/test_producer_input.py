"""Keys, values and options as users really pass them."""

import enum
import itertools
import math
import re
from array import array
from collections import OrderedDict, deque, namedtuple
from decimal import Decimal
from fractions import Fraction
from pathlib import PurePosixPath

import numpy as np
import pandas as pd
import pytest
import torch

from runfold.producer.recording.configs import config_text
from support.offline import Offline, texts_of


class Phase(enum.IntEnum):
    TEST = 2


class Split(str, enum.Enum):  # noqa: UP042 - its str() is "Split.TRAIN", which is the point.
    TRAIN = "train"


class Colour(enum.Enum):
    RED = "red"


class Foreign:
    """All that NumPy sees of a JAX or TensorFlow tensor."""

    def __init__(self, values):
        self._values = values

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self._values, dtype=np.float32)

    def __float__(self):
        return float(self._values)


def with_gradient(values):
    return torch.tensor(values, requires_grad=True) * 1


NUMPY_TYPES = [np.dtype(code).type for code in "bBhHiIlLefdg"]
TORCH_TYPES = [torch.uint8, torch.int64, torch.float16, torch.bfloat16, torch.float8_e5m2]

TWOS = [
    *(2, 2.0, Decimal("2.0"), Fraction(4, 2), Phase.TEST, [2], Foreign(2), Foreign([2])),
    *(kind(2) for kind in NUMPY_TYPES),
    *(np.array(2), np.array([2.0]), np.array([[2]], dtype=">f4"), pd.Series([2], index=[7])),
    *(torch.tensor(2.0).to(kind) for kind in TORCH_TYPES),
    *(torch.tensor([[2.0]]), with_gradient(2.0), torch.nn.Parameter(torch.tensor(2.0))),
]
ONE_TWO_THREE = {
    "list": lambda: [1, 2.0, np.float32(3)],
    "tuple of odd numbers": lambda: (np.True_, Decimal(2), Fraction(3)),
    "range": lambda: range(1, 4),
    "generator": lambda: (n for n in (1, 2, 3)),
    "deque": lambda: deque([1, 2, 3]),
    "dict values": lambda: {"a": 1, "b": 2, "c": 3}.values(),
    "array.array": lambda: array("i", [1, 2, 3]),
    "strided uint8": lambda: np.array([3, 0, 2, 0, 1], dtype=np.uint8)[::-2],
    "big-endian": lambda: np.array([1, 2, 3], dtype=">f8"),
    "objects": lambda: np.array([1, 2.0, 3], dtype=object),
    "Series": lambda: pd.Series([1, 2, 3], index=[9, 8, 7]),
    "nullable Series": lambda: pd.Series([1, 2, 3], dtype="Int64"),
    "foreign": lambda: Foreign([1, 2, 3]),
    "list of foreign": lambda: [Foreign(1), Foreign(2), Foreign(3)],
    "bfloat16": lambda: torch.tensor([1, 2, 3], dtype=torch.bfloat16),
    "tensor with gradient": lambda: with_gradient([1.0, 2.0, 3.0]),
    "list of tensors": lambda: [with_gradient(1.0), torch.tensor([2]), torch.tensor(3.0)],
    "sparse": lambda: torch.tensor([1.0, 2.0, 3.0]).to_sparse(),
    "tensor amid floats": lambda: [1.0, with_gradient(2.0), 3.0],
}
every_sequence = pytest.mark.parametrize("make", ONE_TWO_THREE.values(), ids=ONE_TWO_THREE)


def test_every_kind_of_number_counts_as_itself_as_a_value_and_as_a_weight():
    for two in TWOS:
        producer = Offline()
        producer.log_value("x", two, weight=two)
        producer.metric("y", reduce="sum")(two)
        assert producer.result() == {"x": 2, "x:weight": 2, "x:count": 1, "y": 2}, repr(two)


def test_bools_count_as_zero_and_one():
    producer = Offline()
    for value in (True, np.True_, torch.tensor(True), False):
        producer.log_value("x", value)
    producer.log_values("x", np.array([True, False]))
    producer.log_values("x", torch.tensor([False, False]))
    assert producer.peek("x") == 0.5


def test_narrow_types_are_added_up_in_float64():
    producer = Offline()
    producer.log_values("x", np.full(1000, 255, dtype=np.uint8), reduce="sum")
    producer.log_values("x", torch.full((1000,), 60_000.0, dtype=torch.float16))
    assert producer.peek("x") == 60_255_000


@every_sequence
def test_every_kind_of_sequence_counts_as_its_values_and_as_weights(make):
    producer = Offline()
    producer.log_values("x", make(), weight=make())
    producer.log_values("y", [6, 0, 0], weight=make())
    producer.log_values("z", make(), weight=with_gradient(2.0))
    result = producer.result()
    assert (result["x"], result["y"], result["z"]) == (14 / 6, 1, 2)
    assert (result["x:weight"], result["z:weight"], result["z:count"]) == (6, 6, 3)


@pytest.mark.parametrize("empty", [[], (), np.array([]), torch.tensor([]), iter(())], ids=type)
def test_an_empty_sequence_gives_no_field(empty):
    producer = Offline()
    producer.log_values("x", empty, percentiles=True)
    producer.log_values("y", empty, weight=2)
    assert producer.result() == {}


def test_a_later_change_to_what_was_logged_changes_nothing():
    producer = Offline()
    values, tensor, item = np.ones(2), torch.ones(2, dtype=torch.float64), {"a": [1]}
    producer.log_values("x", values, weight=tensor)
    producer.log_value("item", item, reduce="item")
    values += 1
    tensor += 1
    item["a"].append(2)
    assert producer.result() == {"x": 1, "x:weight": 2, "x:count": 2, "item": {"a": [1]}}


def test_a_replicated_dtensor_is_its_value_and_a_sharded_one_is_refused():
    from torch import distributed
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore  # It opens no socket.

    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        mesh, producer = init_device_mesh("cpu", (2,)), Offline()
        whole, shard = (
            DTensor.from_local(torch.ones(1), mesh, [p]) for p in (Replicate(), Shard(0))
        )
        producer.log_value("x", whole, reduce="sum")
        producer.log_values("x", whole)
        assert producer.result() == {"x": 2}
        with pytest.raises(TypeError, match=r"key 'x'.*\.full_tensor\(\)"):
            producer.log_values("x", shard)
        with pytest.raises(TypeError, match=r"key 'x'.*; log \.full_tensor\(\)$"):
            producer.log_value("x", DTensor.from_local(torch.ones(1), mesh, [Partial()]))
    finally:
        distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("key", "text"),
    [
        (("a", "b"), "a/b"),
        (("layer", np.int64(3), ("w", Phase.TEST)), "layer/3/w/2"),
        ((Split.TRAIN, Colour.RED), "train/red"),
        (Split.TRAIN, "train"),
        (np.str_("a"), "a"),
        *(
            (key, key)
            for key in ("<b>x</b>", "=1+1", "损失 🎲", "{a}", 'a "b" \\', "a:b", "/", " ")
        ),
    ],
)
def test_a_key_stands_as_typed_however_it_is_spelt(key, text):
    producer = Offline()
    producer.log_value(key, 1, reduce="sum")
    producer.log_value(text, 2.0)
    assert (producer.peek(key), producer.result()) == (3, {text: 3})


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("", "key is empty"),
        ((), "key is empty"),
        (":status", "key ':status' starts with ':'"),
        ("a\nb", r"key 'a\nb' contains a character that is not printable"),
        ("a\udcff", "not printable"),
        (5, "key 5 is neither text nor a tuple"),
        (None, "key None is neither"),
        (["a", "b"], "key ['a', 'b'] is neither"),
        (b"a", "key b'a' is neither"),
        (("lr", 0.1), "key ('lr', 0.1) is neither"),
    ],
)
def test_a_key_that_cannot_be_is_refused(key, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        Offline().log_value(key, 1.0)


@pytest.mark.parametrize(
    ("item", "text"),
    [
        (None, "null"),
        (np.True_, "true"),
        ("", '""'),
        ("nan", '"nan"'),
        ("\x1b[31m", r'"\u001b[31m"'),
        ("caf\udce9", r'"caf\udce9"'),
        (math.inf, "inf"),
        (2**70, "1180591620717411303424"),
        (Decimal("0.5"), "0.5"),
        ([Split.TRAIN, Colour.RED, Phase.TEST], '["train","red",2]'),
        (OrderedDict({Split.TRAIN: (1, np.float32(0.5)), 3: {}}), '{"train":[1,0.5],"3":{}}'),
        (namedtuple("Point", "x y")(1, 2), "[1,2]"),
        (np.eye(2, dtype=int), "[[1,0],[0,1]]"),
        (with_gradient([0.5]), "[0.5]"),
        (Foreign([1, 2]), "[1,2]"),
        (torch.eye(2).to_sparse(), "[[1,0],[0,1]]"),
        ({"a": torch.tensor([0, 2]).to_sparse()}, '{"a":[0,2]}'),
    ],
)
def test_an_item_is_kept_as_its_json(item, text):
    producer = Offline()
    producer.log_value("x", item, reduce="item")
    producer.log_values("xs", [item, 0], reduce="item_series")
    in_series = "1e999" if text == "inf" else text
    assert texts_of([producer.snapshot()]) == {"x": text, "xs": f"[{in_series},0]"}


def test_a_config_turns_what_json_lacks_into_text():
    config = {
        "out": PurePosixPath("/a"),
        "dtype": torch.bfloat16,
        "kind": np.float32,
        "n": np.int8(1),
    }
    assert config_text(config) == (
        '{"out":"/a","dtype":"torch.bfloat16","kind":"<class \'numpy.float32\'>","n":1}'
    )


def holding_itself():
    value = []
    value.append(value)
    return value


ITEM = {"reduce": "item"}
MISTAKES = [
    ("log_value", "0.5", {}, TypeError, "expected a number, got text"),
    ("log_value", None, {}, TypeError, "expected a number, got NoneType"),
    ("log_value", 1j, {}, TypeError, "got complex"),
    ("log_value", Colour.RED, {}, TypeError, "got Colour"),
    ("log_value", np.timedelta64(1, "s"), {}, TypeError, "got timedelta"),
    ("log_value", torch.tensor(1j), {}, TypeError, "complex"),
    ("log_value", torch.empty((), device="meta"), {}, ValueError, "meta device"),
    ("log_value", [with_gradient(1.0)], {}, TypeError, "requires grad"),
    ("log_value", [torch.empty((), device="meta")], ITEM, TypeError, "meta tensor"),
    (
        "log_value",
        torch.zeros(10**6, 10**6, layout=torch.sparse_coo),
        ITEM,
        ValueError,
        "the limit",
    ),
    ("log_value", 10**400, {}, ValueError, "too large"),
    ("log_value", [1, 2], {}, ValueError, "got 2; log_values takes several"),
    ("log_value", torch.ones(2), {}, ValueError, "got 2; log_values takes several"),
    ("log_value", 1.0, {"weight": -1}, ValueError, "weight is negative"),
    ("log_value", 1.0, {"weight": "1"}, TypeError, "got text"),
    ("log_value", 1.0, {"weight": 1, "reduce": "mean"}, ValueError, "'mean' takes no weight="),
    ("log_value", 1.0, {"reduce": "avg"}, ValueError, "unknown reducer 'avg'; choose from mean"),
    ("log_value", 1.0, {"reduce": max}, ValueError, "unknown reducer"),
    ("log_value", 1.0, {"reduce": "ema", "window": 3}, ValueError, "'ema' takes no window="),
    ("log_value", 1.0, {"with_throughput": True}, ValueError, "'mean' takes no with_throughput="),
    ("log_value", 1.0, {"window": 0}, ValueError, "window must be an int from 1"),
    ("log_value", 1.0, {"window": math.inf}, ValueError, "window must be an int from 1"),
    ("log_value", 1.0, {"ema_coeff": 0}, ValueError, "ema_coeff must be above 0"),
    ("log_value", 1.0, {"ema_coeff": "0.1"}, TypeError, "ema_coeff must be a number"),
    ("log_value", 1.0, {"percentiles": 99}, ValueError, "a list of numbers, or True"),
    ("log_value", 1.0, {"percentiles": []}, ValueError, "give from 1 to 100"),
    ("log_value", 1.0, {"percentiles": ["p99"]}, TypeError, "percentile must be a number"),
    ("log_value", 1.0, {"percentiles": [math.nan]}, ValueError, "from 0 to 100"),
    ("log_value", {1, 2}, ITEM, TypeError, "a set is not"),
    ("log_value", b"raw", ITEM, TypeError, "a bytes is not"),
    ("log_value", np.clongdouble(1), ITEM, TypeError, "is not a number, text"),
    ("log_value", holding_itself(), ITEM, ValueError, "nested more than 16 deep"),
    ("log_value", {"a": range(10**12)}, ITEM, ValueError, "over the limit of 65536 bytes"),
    ("log_value", np.broadcast_to(0, (10**6, 10**6)), ITEM, ValueError, "over the limit"),
    ("log_values", 1.0, {}, TypeError, "expected a sequence of values, got float"),
    ("log_values", "123", {}, TypeError, "expected a sequence of values, got str"),
    ("log_values", {"a": 1}, {}, TypeError, "expected a sequence of values, got dict"),
    ("log_values", [1, "2"], {}, TypeError, "got text"),
    ("log_values", [1, None], {}, TypeError, "got NoneType"),
    ("log_values", [[1], [2, 3]], {}, ValueError, "inhomogeneous"),
    ("log_values", np.ones((3, 1)), {}, ValueError, "expected 1 dimension, got (3, 1)"),
    ("log_values", np.ones((3, 1)), ITEM, ValueError, "expected 1 dimension, got (3, 1)"),
    ("log_values", torch.tensor(1.0), {}, ValueError, "expected 1 dimension, got ()"),
    ("log_values", pd.DataFrame({"a": [1]}), {}, ValueError, "expected 1 dimension"),
    ("log_values", np.ma.array([1, 2], mask=[0, 1]), {}, TypeError, ".compressed()"),
    ("log_values", [1, 2, 3], {"weight": [1, 2]}, ValueError, "2 weights for 3 values"),
    ("log_values", [torch.ones(1)] * 3, {"weight": [1, 2]}, ValueError, "2 weights for 3 values"),
    ("log_values", [1, 2], {"weight": [1, -2]}, ValueError, "weight is negative"),
    ("log_values", range(10**12), {}, ValueError, "more than the limit"),
    ("log_values", itertools.repeat("a"), ITEM, ValueError, "more than the limit"),
]


@pytest.mark.parametrize(
    ("call", "value", "options", "kind", "message"), MISTAKES, ids=[m[-1] for m in MISTAKES]
)
def test_a_mistake_raises_at_the_call_names_the_key_and_logs_nothing(
    call, value, options, kind, message
):
    producer = Offline()
    with pytest.raises(kind, match=f"^key 'a/b': .*{re.escape(message)}"):
        getattr(producer, call)(("a", "b"), value, **options)
    assert producer.result() == {}


@pytest.mark.parametrize(
    ("first", "same", "changed"),
    [
        ({"reduce": "max"}, {"reduce": "max"}, {"reduce": "min"}),
        ({}, {"reduce": "mean", "percentiles": False}, {"window": 5}),
        ({}, {}, {"weight": 2}),
        ({"weight": 1}, {"reduce": "pooled_mean"}, {"reduce": "mean"}),
        ({"window": 5}, {"window": np.int64(5)}, {"window": 6}),
        ({"window": 1e3}, {"window": 1000}, {"window": 1e2}),
        ({"ema_coeff": 0.1}, {"ema_coeff": np.float32(0.1)}, {"ema_coeff": 0.2}),
        ({"reduce": "ema"}, {"ema_coeff": 0.01}, {"ema_coeff": 0.2}),
        ({"percentiles": [1, 99]}, {"percentiles": np.array([99, 1])}, {"percentiles": [1]}),
        ({"percentiles": (1, 99)}, {}, {"percentiles": True}),
        ({"reduce": "percentiles"}, {"percentiles": True}, {"reduce": "sketch"}),
        ({"reduce": "sum"}, {}, {"with_throughput": True}),
    ],
)
def test_options_may_be_repeated_or_left_out_but_not_changed(first, same, changed):
    producer = Offline()
    for options in (first, same, {}, first, same):
        producer.log_value("x", 1.0, **options)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"^key 'x': (it was first logged|'mean' takes no)"):
            producer.log_value("x", 1.0, **changed)


def test_a_list_of_percentiles_changed_in_place_is_noticed():
    producer, percents = Offline(), [50]
    producer.log_value("x", 1.0, percentiles=percents)
    percents.append(99)
    with pytest.raises(ValueError, match="first logged with percentiles"):
        producer.log_value("x", 1.0, percentiles=percents)
