"""Entries that no Producer would send: refused with a reason, and never at the daemon's cost."""

import math
import pickle
import random
import struct
import tracemalloc
from collections import Counter
from pathlib import Path

import msgpack
import pytest

from runfold.core.limits import MIB
from runfold.core.wire.decoder import Decoder, Invalid
from support.fuzzing import check, mutated, seeds
from support.offline import by_hand, fields_of, floats
from support.servers import poll


class LeavesAMark:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def columns(reduce, *values):
    return {"keys": {reduce: ["x"]}, "columns": floats(*values)}


def state(reduce, data):
    return {"keys": {reduce: ["x"]}, "states": [data]}


GOOD = by_hand(**columns("sum", 1, 5, 0))

# The reason, and either an entry's bytes or the arguments of `by_hand`.
BAD = [
    ("cut short", b""),
    ("cut short", GOOD[:-3]),
    ("cut short", b"\xdd\x00\x01\x00\x00"),
    ("not readable as msgpack", b"\xc1junk"),
    ("not readable as msgpack", GOOD + b"\0"),
    ("not readable as msgpack", b'{"loss": 1}'),
    ("not readable as msgpack", b"\x81\xa1v\xa2\xff\xfe"),
    ("not readable as msgpack", pickle.dumps(LeavesAMark())),
    ("not readable as msgpack", {"extra": msgpack.ExtType(1, pickle.dumps(LeavesAMark()))}),
    ("nested too deeply", b"\x91" * 5000 + b"\0"),
    ("more than 1,000,000 msgpack values", b"\xdd\xff\xff\xff\xff"),
    ("no format version", msgpack.packb([1, 2])),
    ("no format version", {"v": "1"}),
    ("unknown format version 2; upgrade", msgpack.packb({"v": 2, "header": "of another shape"})),
    ("header: Input should be", msgpack.packb({"v": 1})),
    ("header.seq", {"header": {"seq": 0}}),
    ("header.iteration", {"header": {"iteration": -1}}),
    ("header.iteration", {"header": {"iteration": 1.0}}),
    ("header.time", {"header": {"time": math.nan}}),
    ("header.worker", {"header": {"worker": "\x1b[2J"}}),
    ("header.worker", {"header": {"worker": b"0"}}),
    ("header.time", {"header": {"time": "2.0"}}),
    ("header.guest", {"header": {"guest": 1}}),
    ("header.seq", {"header": {"seq": True}}),
    ("header.kind", {"header": {"kind": "other"}}),
    ("names no iteration", {"header": {"iteration": None}}),
    ("key table is not binary", {"table": {"keys": {}}}),
    ("key table: not readable", {"table": pickle.dumps(LeavesAMark())}),
    ("key table: no lists of keys", {"keys": {"sum": [1]}}),
    ("key table: unknown reducer 'eval'", {"keys": {"eval": ["x"]}}),
    ("key table: a key appears twice", {"keys": {"sum": ["x"], "max": ["x"]}}),
    ("key table: key ':status' starts with", {"keys": {"sum": [":status"]}}),
    ("from 0 to 100", state("percentiles", floats(1)) | {"options": {"percentiles": {"x": [101]}}}),
    ("columns don't match", columns("sum", 1, 5)),
    ("states don't match", {"keys": {"item": ["x"]}}),
    ("impossible counts or values for 'mean'", columns("mean", 0, 5)),
    ("impossible counts or values for 'mean'", columns("mean", 1.5, 5)),
    ("impossible counts or values for 'sum'", columns("sum", math.nan, 5, 0)),
    ("impossible counts or values for 'sum'", columns("sum", 1, 5, -1)),
    ("impossible counts or values for 'max'", columns("max", 1, math.nan)),
    ("impossible counts or values for 'ema'", columns("ema", 2.0**60, 1)),
    ("impossible counts or values for 'pooled_mean'", columns("pooled_mean", 1, 5, 0)),
    ("impossible counts or values for 'summary'", columns("summary", 2, 1, -1, 0, 2)),
    ("impossible counts or values for 'summary'", columns("summary", 2, 1, 1, 2, 0)),
    ("key 'x': unsorted samples", state("percentiles", floats(1, 3, 2))),
    ("key 'x': unsorted samples", state("percentiles", floats(1, math.nan, 2))),
    ("key 'x': samples that are not finite", state("percentiles", floats(1, math.inf))),
    ("key 'x': not a block of float64", state("percentiles", b"1234567")),
    ("key 'x': an impossible count", state("rolling", floats(1, 5, 6))),
    ("key 'x': unsorted buckets", state("sketch", floats(1, 2, 40035, 40000, 1, 1))),
    ("key 'x': impossible counts", state("sketch", floats(1, 1, 40000, -1))),
    ("key 'x': an item without a time", state("item", [math.nan, "1"])),
    ("key 'x': an item that is not readable", state("item", [1.0, "[" * 50_000])),
    ("key 'x': an item that is not text", state("item_series", ["1", b"2"])),
    ("key 'x': not a record", state("record", [])),
    ("impossible counts of non-finite", {"nonfinite": {"x": [-1, 2]}}),
    ("key ':time' starts with", {"nonfinite": {":time": [1, 0]}}),
    ("config is not readable", {"config": "{" * 50_000}),
    ("config is not a mapping", {"config": "[]"}),
]


def payload_of(number):
    bad = BAD[number][1]
    if isinstance(bad, bytes):
        return bad
    header = {"worker": "guest/bad", "guest": "iteration" not in bad.get("header", ())}
    return by_hand(**bad | {"header": header | {"process": f"p{number}"} | bad.get("header", {})})


def test_bad_entries_reach_the_dead_letters_with_their_reasons_and_the_daemon_goes_on(rig):
    aggregator = rig.serve()
    (producer,) = rig.ranks(1)
    producer.log_value("x", 1, reduce="sum")
    producer.flush(0)
    rig.reader().wait(0, timeout=30)
    for number in range(len(BAD)):
        rig.client.xadd(rig.keys.snapshots, {"data": payload_of(number)})
    rig.client.xadd(rig.keys.snapshots, {"other": "field"})
    producer.log_value("x", 2)
    producer.flush(1)

    assert rig.reader().wait(1, timeout=30, complete=True) == {"x": 2}
    wanted = [reason for reason, _ in BAD] + ["the entry has no data"]
    reasons = zip(wanted, rig.dead_letters(), strict=True)
    assert [(part, reason) for part, reason in reasons if part not in reason] == []
    assert (rig.reader().get(0), rig.state().refused) == ({"x": 1}, len(wanted))
    assert poll(lambda: not rig.client.xpending(rig.keys.snapshots, "aggregators")["pending"])
    assert aggregator.counts()["reloads"] == 0
    assert not Path("unpickled").exists()


def test_one_impossible_snapshot_does_not_condemn_others_with_its_key_table():
    outcomes = Decoder().decode([GOOD, by_hand(**columns("sum", -1, 5, 0)), GOOD])
    assert [isinstance(outcome, Invalid) for outcome in outcomes] == [False, True, False]


def test_a_snapshot_cut_anywhere_is_refused():
    payload = seeds()[-1]
    cut = Decoder().decode([payload[:end] for end in range(len(payload))])
    assert all(isinstance(outcome, Invalid) for outcome in cut)


def test_unknown_fields_are_ignored_at_every_level():
    new = {"later": [{"a": b"b"}] * 2000}
    payload = by_hand(header=new, options=new, **columns("sum", 1, 5, 0), **new)
    assert fields_of([payload]) == {"x": 5}


def claiming(marker, length, size):
    """Lists or maps inside each other, each saying that it is `length` long."""
    return (struct.pack(">BI", marker, length) * 1000).ljust(size, b"\xc1")


@pytest.mark.parametrize(
    "make",
    [
        lambda: claiming(0xDD, 2**32 - 1, 5000),
        lambda: claiming(0xDD, 1024, 5000),
        lambda: claiming(0xDD, 100_000, 200_000),
        lambda: claiming(0xDF, 100_000, 200_000),
        lambda: b"\xc6\xff\xff\xff\xff",
        lambda: by_hand(table=claiming(0xDD, 100_000, 200_000)),
        lambda: by_hand(table=msgpack.packb({"keys": {"sum": [0] * 20_000}})),
        lambda: struct.pack(">BI", 0xDD, 2_000_000) + b"\x90" * 2_000_000,
    ],
)
def test_a_small_payload_cannot_make_the_decoder_allocate_much(make):
    payload = make()
    tracemalloc.start()
    try:
        (outcome,) = Decoder().decode([payload])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert isinstance(outcome, Invalid)
    assert peak < 16 * MIB


def test_whatever_mutation_the_decoder_lets_through_can_be_merged_and_rendered():
    rng, valid, outcomes = random.Random(0), seeds(), Counter()
    assert all(check(payload, valid) for payload in valid)
    for _ in range(3000):
        outcomes[check(mutated(rng.choice(valid), rng), [rng.choice(valid)])] += 1
    assert min(outcomes[True], outcomes[False]) > 300


def test_a_timed_item_too_large_for_a_float_can_be_merged():
    timed = state("item", [1.0, "9" * 400]) | {"options": {"timed": ["x"]}}
    assert check(by_hand(**timed), [])
