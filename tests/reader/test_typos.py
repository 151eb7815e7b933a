"""A Reader that is given the name of a run or a key with a slip in it."""

import threading

import pytest

from runfold import Producer, Reader
from runfold.reader import reader as reader_module
from support.servers import poll

READS = {
    "get": lambda reader: reader.get(5),
    "latest": lambda reader: reader.latest(),
    "history": lambda reader: list(reader.history(start=5)),
    "history of a key": lambda reader: list(reader.history(["loss:nan"])),
    "by_worker": lambda reader: reader.by_worker(5, "loss"),
    "epoch": lambda reader: reader.epoch(5),
    "config": lambda reader: reader.config(),
    "to_pandas": lambda reader: reader.to_pandas(),
}


@pytest.fixture
def warnings(rig, caplog):
    """What readers have logged, on a server that has the run "run" with the key "loss"."""
    producer = rig.producer(0, 1)
    producer.log_value("loss", 1)
    producer.flush(0)
    rig.drain()
    return lambda: [each.getMessage() for each in caplog.records if each.module == "typos"]


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_every_read_of_a_run_that_is_not_there_warns_once_with_near_ones(rig, warnings, read):
    with Reader("run") as right, Reader("runn") as wrong:
        read(right)
        assert warnings() == []
        read(wrong)
        read(wrong)
    assert warnings() == [f"runfold: there is no run 'runn' on {rig.url}; did you mean 'run'?"]


@pytest.mark.parametrize(
    "read", [lambda r: list(r.history(["loss", "los"])), lambda r: r.by_worker(0, "los")]
)
def test_a_key_that_the_run_lacks_warns_once_with_near_ones(warnings, read):
    with Reader("run") as reader:
        read(reader)
        read(reader)
    assert warnings() == ["runfold: run 'run' has no key 'los' so far; did you mean 'loss'?"]


def test_a_short_wait_for_a_run_is_quiet_and_its_timeout_names_near_ones(warnings):
    with Reader("runn") as reader, pytest.raises(TimeoutError, match="did you mean 'run'"):
        reader.wait(0, timeout=0.05)
    assert warnings() == []


@pytest.mark.parametrize("read", [lambda r: r.wait(0, 60), lambda r: next(r.follow())])
def test_a_long_wait_warns_and_goes_on_waiting(rig, warnings, monkeypatch, read):
    def begin_after_the_warning():
        try:
            poll(warnings)
        finally:
            with Producer("runn", worker=0, world_size=1) as producer:
                producer.flush(0)

    monkeypatch.setattr(reader_module, "_START_S", 0)
    rig.serve()
    late = threading.Thread(target=begin_after_the_warning)
    late.start()
    with Reader("runn") as reader:
        assert read(reader).iteration == 0
    late.join()
    assert len(warnings()) == 1
