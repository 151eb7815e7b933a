"""What the fuzzers check, and the snapshots that they start from."""

import json
import math
from dataclasses import make_dataclass

import msgpack

from runfold import SequenceSummaryStats
from runfold.core.merge import merge
from runfold.core.reducers import CHOICES
from runfold.core.stored.text import parse, render
from runfold.core.wire.decoder import Decoder, Invalid
from support.offline import Offline, floats

ODD_VALUES = [
    *(None, True, 0, 1, -1, 2**53, 2**64 - 1, 0.5, -0.0, 1e308, math.nan, math.inf),
    *("", "x", ":x", "x:count", "\0", "mean", "record", "item", "[", "NaN", "9" * 400, "[" * 5000),
    *(b"", b"\0", floats(1), floats(2, 1), floats(math.nan, 1), [], [[]], [1, 1], {}, {"x": []}),
]
ODD_FLOATS = [0.0, -1.0, 0.5, 2.0, 5e-324, 2.0**53 - 1, 1e308, -1e308, math.nan, math.inf]


def seeds():
    """A valid snapshot for each reducer, and one with a record, a config and non-finite values."""
    payloads = []
    for reduce in CHOICES:
        producer = Offline(reduce, world_size=2, launch="job", resume_from=0)
        producer.log_values("x", [3, 1.5, -2], reduce=reduce)
        producer.log_time(f"t/{reduce}", reduce=reduce)  # Not entered: the same bytes on every run.
        producer.log_value(f"t/{reduce}", 2)
        payloads.append(producer.snapshot())
    for ids in (None, [4, 5, 4]):
        producer, scores = (
            Offline(f"eval {bool(ids)}"),
            [[0.5, 0.1, 0.4], [0, 1, 0], [0, 0, math.nan]],
        )
        producer.log_classification("c", scores, [0, 2, 1], ids=ids, top_k=2, class_names=[*"abc"])
        producer.log_classification("l", [0, 1, 3000], [1, 1, 0], ids=ids)
        producer.log_classification("m", scores, [[1, 0, 1], [0, 1, 0], [1, 1, 1]], ids=ids)
        producer.log_regression("r", [1, 2, 4.1], [1, 3, 3], ids=ids)
        producer.log_values("h", [1, 2, 4.1], ids=ids, bins=[0, 2, 3])
        producer.log_array("a", scores, reduce="mean")
        payloads.append(producer.snapshot())
    producer = Offline("guest/a", guest=True, config='{"lr":[0.1]}')
    producer.log_values("x", [math.nan, math.inf])
    stats = make_dataclass("Stats", ["loss", "name", "returns"])
    producer.log_stats(stats(1.0, "a", SequenceSummaryStats.from_sequence([1, 2])))
    payloads.append(producer.snapshot())
    return [_with_header(payload, time=2.0) for payload in payloads]


def check(payload, others):
    """Decodes, merges and renders, as an aggregator does. Says whether the payload was let in."""
    snapshot, *rest = Decoder().decode([payload, *others])
    assert not any(isinstance(each, Invalid) for each in rest)
    if isinstance(snapshot, Invalid):
        assert 0 < len(snapshot.reason.encode()) <= 1200
        return False
    # Beside others, and beside itself as another worker's, a later flush and a later process's.
    changes = {"worker": "twin"}, {"seq": snapshot.header.seq % 9 + 1}, {"process": "next"}
    twins = Decoder().decode([_with_header(payload, **change) for change in changes])
    for group in ([snapshot], [snapshot, *twins[:2]], [snapshot, *twins, *rest]):
        merged = merge(group)
        for name, value in merged.fields().items():
            assert name.encode()[:1] not in (b"", b":")
            text = render(value)
            parse(text.encode().decode())
            if text not in ("nan", "inf", "-inf"):
                json.loads(text, parse_constant=_refuse)
    return True


def mutated(payload, random):
    """One value replaced or removed, so that the rest still parses; now and then, a byte."""
    if random.random() < 0.2:
        at = random.randrange(len(payload))
        return payload[:at] + random.randbytes(random.randrange(3)) + payload[at + 1 :]
    parts = msgpack.unpackb(payload)
    table = parts["table"] = msgpack.unpackb(parts["table"])
    holder, name = random.choice(list(_places(parts)))
    old = holder[name]
    if type(old) is bytes and len(old) >= 8 and random.random() < 0.8:
        at = 8 * random.randrange(len(old) // 8)
        holder[name] = old[:at] + floats(random.choice(ODD_FLOATS)) + old[at + 8 :]
    elif random.random() < 0.9:
        holder[name] = random.choice(ODD_VALUES)
    else:
        del holder[name]
    if parts.get("table") is table:
        parts["table"] = msgpack.packb(table)
    return msgpack.packb(parts)


def _places(holder):
    for name, value in holder.items() if type(holder) is dict else enumerate(holder):
        yield from [(holder, name)] * (10 if type(value) is bytes else 1)
        if type(value) in (dict, list):
            yield from _places(value)


def _with_header(payload, **changes):
    parts = msgpack.unpackb(payload)
    return msgpack.packb(parts | {"header": parts["header"] | changes})


def _refuse(word):
    raise AssertionError(f"{word} is not JSON")
