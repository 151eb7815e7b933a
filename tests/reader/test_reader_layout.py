"""A run that a later version of runfold stored."""

import pytest

CALLS = {
    "get": lambda reader: reader.get(0),
    "latest": lambda reader: reader.latest(),
    "wait": lambda reader: reader.wait(0, timeout=30),
    "history": lambda reader: list(reader.history()),
    "follow": lambda reader: next(reader.follow()),
    "by_worker": lambda reader: reader.by_worker(0, "loss"),
    "epoch": lambda reader: reader.epoch(0),
    "config": lambda reader: reader.config(),
}


@pytest.mark.parametrize("attempt", [None, 0])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_every_call_says_to_upgrade_even_if_the_run_began_after_the_reader(rig, call, attempt):
    with rig.reader(attempt=attempt) as reader:
        assert reader.latest() is None
        rig.client.hset(rig.keys.meta, "layout", 99)
        with pytest.raises(ValueError, match="layout 99; upgrade runfold"):
            call(reader)
