"""Each stated limit, at it and just past it. tests/servers/test_scale.py has the large ones."""

import numpy as np
import pytest

from runfold import Producer
from runfold.core import limits
from runfold.core.wire.decoder import Decoder
from runfold.producer.recording.configs import config_text
from support.offline import Offline, by_hand, decoded, floats


def refusal(payload):
    (outcome,) = Decoder().decode([payload])
    return outcome.reason


def nested(depth):
    return [nested(depth - 1)] if depth else 1


def test_the_length_of_a_key():
    key, producer = "🎲" * limits.MAX_KEY_CHARS, Offline()
    producer.log_value(key, 1, reduce="max")
    assert producer.result() == {key: 1}
    with pytest.raises(ValueError, match="has 1001 characters; the limit is 1000"):
        producer.log_value(key + "x", 1)
    assert "the limit is 1000" in refusal(by_hand({"max": [key + "x"]}, columns=floats(1, 1)))


@pytest.mark.parametrize("field", ["run", "worker", "launch"])
def test_the_length_of_a_name(rig, field):
    name = "é" * limits.MAX_NAME_CHARS
    arguments = {"run": "run", "worker": 0, "world_size": 1, field: name}
    with Producer(**arguments) as producer:
        producer.log_value("x", 1, reduce="max")
    rig.run = arguments["run"]
    assert rig.drain().get(0) == {"x": 1}
    with pytest.raises(ValueError, match=f"{field} .* has 201 characters; the limit is 200"):
        Producer(**arguments | {field: name + "x"})
    if field != "run":
        assert f"header.{field}" in refusal(by_hand(header={field: name + "x"}))


def test_the_size_of_an_item():
    item, producer = "é" * (limits.MAX_ITEM_BYTES // 2 - 1), Offline()  # With its quotes.
    producer.log_value("x", item, reduce="item")
    assert producer.result() == {"x": item}
    with pytest.raises(ValueError, match="key 'x': an item is over the limit of 65536 bytes"):
        producer.log_value("x", item + "x")
    assert "65536 bytes" in refusal(by_hand({"item": ["x"]}, states=[[1.0, f'"{item}x"']]))


def test_the_depth_of_an_item(rig):
    (producer,), item = rig.ranks(1), nested(limits.MAX_ITEM_DEPTH)
    producer.log_value("x", item, reduce="item_series")
    producer.flush()
    assert rig.drain().get(0) == {"x": [item]}
    with pytest.raises(ValueError, match="key 'x': the value is nested more than 16 deep"):
        producer.log_value("x", [item])
    assert "more than 16 deep" in refusal(by_hand({"item": ["x"]}, states=[[1.0, str([item])]]))


def test_the_size_of_a_config():
    value = "x" * (limits.MAX_CONFIG_BYTES - len('{"a":""}'))
    text = config_text({"a": value})
    assert decoded([Offline(config=text).snapshot()])[0].config == text
    with pytest.raises(ValueError, match="config: it is over the limit of 1048576 bytes"):
        config_text({"a": value + "x"})
    assert "config is not short text" in refusal(by_hand(config=text + " "))


def test_the_number_of_percentiles():
    producer, percents = Offline(), list(range(limits.MAX_PERCENTILES + 1))
    producer.log_value("x", 1, percentiles=percents[:-1])
    assert len(producer.result()) == limits.MAX_PERCENTILES + 2
    with pytest.raises(ValueError, match="key 'y': give from 1 to 100 percentiles"):
        producer.log_value("y", 1, percentiles=percents)
    options = {"percentiles": {"x": percents}}
    assert "1 to 100" in refusal(by_hand({"percentiles": ["x"]}, {}, options, states=[floats(1)]))


def test_the_length_of_a_window():
    producer = Offline()
    producer.log_values("x", np.ones(limits.MAX_WINDOW + 5), reduce="sum", window=limits.MAX_WINDOW)
    assert producer.result() == {"x": limits.MAX_WINDOW}
    with pytest.raises(ValueError, match="key 'y': window must be an int from 1 to 1000000"):
        producer.log_value("y", 1, window=limits.MAX_WINDOW + 1)


def test_the_world_size(rig):
    producer = rig.producer(0, limits.MAX_WORLD_SIZE)
    producer.flush(0)
    assert rig.drain().get(0).expected == limits.MAX_WORLD_SIZE
    with pytest.raises(ValueError, match="world_size must be from 1 to 100000"):
        rig.producer(0, limits.MAX_WORLD_SIZE + 1)
    assert "world_size" in refusal(by_hand(header={"world_size": limits.MAX_WORLD_SIZE + 1}))


def test_the_highest_iteration(rig):
    (producer,) = rig.ranks(1)
    producer.log_value("x", 1, reduce="max")
    producer.flush(limits.MAX_WHOLE)
    assert [(r.iteration, r) for r in rig.drain().history()] == [(limits.MAX_WHOLE, {"x": 1})]
    with pytest.raises(ValueError, match="iteration must be from 0 to 9007199254740991"):
        producer.flush(limits.MAX_WHOLE + 1)
    assert "iteration" in refusal(by_hand(header={"iteration": limits.MAX_WHOLE + 1}))
