"""`same`, with checksums as users make them."""

import hashlib
import math

import numpy as np
import pytest
import torch

from support.offline import Offline, fields_of
from support.standin import Gpu


def merged(*checksums):
    payloads = []
    for rank, checksum in enumerate(checksums):
        producer = Offline(rank * 5)
        producer.log_value("w", checksum, reduce="same")
        payloads.append(producer.snapshot())
    return fields_of(payloads)


@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        (0.1, math.nextafter(0.1, 1)),
        (2**255 + 1, 2**255),
        (np.uint64(2**64 - 1), np.uint64(2**64 - 2)),
        (torch.tensor(2**62 + 1), torch.tensor(2**62)),
        (torch.tensor(0.1, requires_grad=True), torch.tensor(0.1).nextafter(torch.tensor(1.0))),
        (hashlib.sha256(b"a").hexdigest(), hashlib.sha256(b"b").hexdigest()),
        (1, "1"),
        (1.5, math.nan),
        ([1.0, 2.0], [2.0, 1.0]),
    ],
    ids=repr,
)
def test_the_smallest_difference_names_its_worker(usual, odd):
    plain = usual.item() if hasattr(usual, "item") else usual
    assert merged(odd, usual, usual) == {"w": plain, "w:differs": ["0"]}
    assert merged(usual, usual, usual) == {"w": plain}


@pytest.mark.parametrize(
    "equals",
    [
        (2, 2.0, np.float32(2), torch.tensor(2)),
        (0.0, -0.0),
        (math.nan, torch.tensor(math.nan)),
        ({"a": 1, "b": [{"c": 2, "d": 3}]}, {"b": [{"d": 3, "c": 2}], "a": 1}),
    ],
)
def test_equal_values_in_other_forms_do_not_differ(equals):
    assert merged(*equals).keys() == {"w"}


def test_a_tie_lists_every_worker_and_a_plurality_only_the_others():
    assert merged(7, 8) == {"w": 7, "w:differs": ["0", "5"]}
    assert merged(9, 7, 8, 8, 7)["w:differs"] == ["0", "5", "10", "15", "20"]
    assert merged(9, 7, 8, 8) == {"w": 8, "w:differs": ["0", "5"]}


@pytest.mark.parametrize("kind", ["cuda", "xpu"])
@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (2**62 + 1, torch.int64),
        ([[-1, -(2**63)], [3, 2**53 + 1]], torch.int64),
        (2**64 - 1, torch.uint64),
    ],
)
def test_a_wide_integer_on_a_device_keeps_every_bit_and_costs_no_wait(
    monkeypatch, kind, values, dtype
):
    gpu = Gpu(monkeypatch, kind)
    producer = Offline()
    with gpu.busy():
        producer.log_value("w", gpu.tensor(values, dtype), reduce="same")
        producer.flush()
    assert not gpu.stalls
    assert fields_of(producer.packed()) == {"w": values}
