"""The large limits, end to end, and memory over long runs."""

import gc
import logging
import tracemalloc

import msgpack
import numpy as np
import pytest

from runfold.aggregator.service.runner import StreamReader
from runfold.aggregator.store.run_store import Store
from runfold.config.redis.client import Server
from runfold.core import limits
from runfold.core.limits import KIB, MIB
from runfold.core.stored.keys import GROUP
from runfold.core.wire.decoder import Decoder
from runfold.core.wire.unpacking import measure
from support.offline import Offline, by_hand, decoded, fields_of, floats


def refusal(payload):
    (outcome,) = Decoder().decode([payload])
    return outcome.reason


@pytest.fixture
def big(own_server, own_rig):
    """A run on a server of its own, which takes its memory with it."""
    own_server.start()
    return own_rig


@pytest.fixture
def traced():
    """Returns a function that gives the bytes that Python and NumPy hold, and their peak since."""

    def held():
        gc.collect()
        now_and_peak = tracemalloc.get_traced_memory()
        tracemalloc.reset_peak()
        return now_and_peak

    tracemalloc.start()
    yield held
    tracemalloc.stop()


def test_fifty_thousand_keys_go_through_a_daemon(big):
    big.serve()
    producers = big.ranks(2)
    reducers = ["mean"] * 6 + ["summary", "lifetime_sum", "percentiles", "item"]
    for producer in producers:
        for n in range(50_000):
            producer.log_value(f"layer/{n}", n, reduce=reducers[n % 10])
        producer.flush(0)
    result = big.reader().wait(0, timeout=100, complete=True)
    wanted = [2 * n if reducers[n % 10] == "lifetime_sum" else n for n in range(50_000)]
    assert [result[f"layer/{n}"] for n in range(50_000)] == wanted


def test_five_million_samples_in_one_flush_go_through_a_daemon(big):
    big.serve()
    (producer,), values = big.ranks(1), np.random.default_rng(0).normal(size=5_000_000)
    for part in np.split(values, 50):
        producer.log_values("x", part, percentiles=[1, 99.9])
    producer.flush(0)
    result = big.reader().wait(0, timeout=100)
    assert [result["x:p1"], result["x:p99.9"]] == np.percentile(values, [1, 99.9]).tolist()
    assert result["x:count"] == 5_000_000


def test_the_most_samples_get_through_and_one_more_is_refused_at_the_call(big):
    (producer,) = big.ranks(1)
    with pytest.raises(ValueError, match="key 'x': more than the limit of 16000000 values"):
        producer.log_values("x", np.broadcast_to(1.0, limits.MAX_SAMPLES + 1), percentiles=True)
    producer.log_values("x", np.broadcast_to(1.0, limits.MAX_SAMPLES))
    producer.flush(0)
    big.serve()
    assert big.reader().wait(0, timeout=100)["x:count"] == limits.MAX_SAMPLES


def test_the_number_of_keys():
    producer, keys = Offline(), list(map(str, range(limits.MAX_KEYS + 1)))
    for key in keys[:-1]:
        producer.log_value(key, 1.0, reduce="max")
    with pytest.raises(ValueError, match="key '200000': a Producer may log at most 200000 keys"):
        producer.log_value(keys[-1], 1.0)
    assert len(producer.result()) == limits.MAX_KEYS
    assert "200001 keys; the limit is 200000" in refusal(by_hand({"max": keys}))


def test_the_size_of_a_snapshot_and_an_oversized_entry_reaches_the_dead_letters(big):
    padding = limits.MAX_SNAPSHOT_BYTES - len(by_hand(padding=bytes(MIB))) + MIB
    assert decoded([by_hand(padding=bytes(padding))])[0].size == limits.MAX_SNAPSHOT_BYTES
    (producer,) = big.ranks(1)
    big.client.xadd(big.keys.snapshots, {"data": by_hand(padding=bytes(padding + 1))})
    producer.log_value("x", 1, reduce="max")
    producer.flush(0)
    big.serve()
    assert big.reader().wait(0, timeout=100) == {"x": 1}
    assert big.dead_letters() == ["invalid: too large: it has more than 128 MiB"]
    assert big.client.memory_usage(big.keys.dead) < MIB


def test_the_number_of_values_in_a_snapshot():
    room = limits.MAX_SNAPSHOT_VALUES - measure(by_hand(padding=[])).values
    decoded([by_hand(padding=[0] * room)])
    assert "more than 1,000,000 msgpack values" in refusal(by_hand(padding=[0] * (room + 1)))


def test_the_text_in_a_snapshot():
    room = limits.MAX_SNAPSHOT_TEXT - measure(by_hand(padding="x" * MIB)).text_bytes + MIB
    decoded([by_hand(padding="x" * room)])
    assert "more than 16 MiB of text" in refusal(by_hand(padding="x" * (room + 1)))


def test_the_number_of_values_in_a_key_table():
    def with_padding(count):
        return by_hand({"max": ["x"]}, options={"padding": [0] * count}, columns=floats(1, 1))

    room = limits.MAX_TABLE_VALUES - measure(msgpack.unpackb(with_padding(0))["table"]).values
    assert fields_of([with_padding(room)]) == {"x": 1}
    assert "key table: too large: it has more than 4,000,000" in refusal(with_padding(room + 1))


@pytest.mark.parametrize(
    ("reduce", "values", "limit"),
    [
        ("percentiles", np.broadcast_to(1.0, 9_000_000), "more than 128 MiB"),
        ("item_series", range(500_001), "more than 1,000,000 msgpack values"),
        ("item_series", ["x" * 60_000] * 150, "more than 16 MiB of text"),
    ],
    ids=["bytes", "values", "text"],
)
def test_a_flush_past_a_limit_loses_only_its_largest_key_and_says_so(
    big, caplog, reduce, values, limit
):
    (producer,) = big.ranks(1)
    for _ in range(2):
        producer.log_values("large", values, reduce=reduce)
    producer.log_values("small", values[:2], reduce=reduce)
    producer.log_value("loss", 1, reduce="max")
    producer.flush(0)
    assert not producer.drain(60)
    counts = producer.close(timeout=60)
    result = big.drain().get(0)
    assert [key in result for key in ("large", "small", "loss")] == [False, True, True]
    assert (counts.dropped, big.state().lost, big.dead_letters()) == (1, 1, [])
    assert f"dropped 'large' from a flush, whose snapshot had {limit}" in caplog.text


@pytest.mark.timeout(600)
def test_a_producers_memory_is_flat_over_ten_million_means_with_no_flush(big, traced):
    (producer,) = big.ranks(1)
    held = []
    for _ in range(10):
        for _ in range(1000):
            for value in [0.5, 1.5] * 500:
                producer.log_value("x", value)
        producer.peek("x")  # The packer answers, so no batch is still on its way to it.
        held.append(traced())
    assert held[-1][0] - held[1][0] < 100 * KIB  # One byte for each value would be 8 MB.
    assert max(peak for _, peak in held[2:]) - held[1][0] < 4 * MIB
    producer.flush(0)
    assert big.drain().get(0) == {"x": 1, "x:pooled": 1, "x:count": 10_000_000}


@pytest.mark.timeout(600)
def test_an_aggregators_memory_is_flat_over_ten_thousand_iterations(big, traced, caplog):
    """The snapshots are written by hand, so that no Producer's replay buffer is measured.

    Up to 256 results wait in memory for the run's extremes. So that it looks when as many do,
    the test takes the batches itself.
    """
    caplog.set_level(logging.ERROR)
    keys = {"lifetime_sum": ["steps"], "mean": ["loss"], "percentiles": ["return"]}
    body = {"columns": floats(1, 10, 0, 2, 3), "states": [floats(*range(50))]}
    # They send no heartbeats, and must not be given up on between two batches.
    settings, held = big.settings(silence_s=600, deadline_s=600, lease_s=600), []
    big.client.xgroup_create(big.keys.snapshots, GROUP, "0", mkstream=True)
    with Server(settings) as server:
        store = Store(server, big.keys, settings.lease_s)
        assert store.claim("test") == "claimed"
        stream = StreamReader(store, settings, lambda counts: None)
        for end in range(256, 10_241, 256):
            pipe = big.client.pipeline(transaction=False)
            for iteration in range(end - 256, end):
                for rank in "01":
                    about = {"worker": rank, "process": rank, "world_size": 2}
                    header = about | {"iteration": iteration, "seq": iteration + 1}
                    pipe.xadd(big.keys.snapshots, {"data": by_hand(keys, header, **body)})
            pipe.execute()
            while not stream.advance(block_s=0):
                pass
            stream.tend()
            if end % 1024 == 0:
                held.append(traced()[0])
    assert big.reader().get(10_239)["steps"] == 20 * 10_240
    assert held[-1] - held[1] < 60 * KIB  # Seven bytes for each iteration.
