"""A cell run again in an interactive interpreter, while something still holds the old Producer."""

import code
import gc
import sys

import pytest

from runfold import Producer

SETUP = """
class Trainer:
    def __init__(self, metrics):
        self.callbacks = [{"metrics": metrics}]

    def fit(self, value, interrupted=False, flushes=True):
        for iteration in range(3 if flushes else 1):
            self.callbacks[0]["metrics"].log_value("n", value, reduce="sum")
            if flushes:
                self.callbacks[0]["metrics"].flush(iteration)
        if interrupted:
            raise KeyboardInterrupt
"""


@pytest.fixture
def run_cell(rig, monkeypatch):
    monkeypatch.setattr(sys, "excepthook", lambda *error: None)
    names = {"Producer": Producer, "run": rig.run}
    interpreter = code.InteractiveInterpreter(names)

    def run(source):
        interpreter.runcode(compile(source, "<cell>", "exec"))

    run(SETUP)
    gc.disable()  # So that no cycle is collected by luck.
    yield run
    gc.enable()
    for each in names.values():
        if isinstance(each, Producer):
            each.close()


@pytest.mark.parametrize(
    "first",
    [
        "Trainer(metrics).fit(10, interrupted=True)",
        "Trainer(metrics).fit(10, interrupted=True, flushes=False)",
        "Trainer(metrics).fit(10, flushes=False)",
        "trainer = Trainer(metrics); trainer.itself = trainer; trainer.fit(10)",
    ],
)
def test_a_producer_that_nobody_can_use_any_more_is_no_live_worker(rig, run_cell, first):
    run_cell(f"metrics = Producer(run); {first}")
    run_cell("metrics = Producer(run); trainer = Trainer(metrics); trainer.fit(1); metrics.close()")
    assert [(each["n"], each.attempt) for each in rig.drain().history()] == [(1, 1)] * 3
    assert rig.reader(attempt=0).get(0)["n"] == 10


def test_a_producer_that_still_has_a_name_is_a_peer_with_a_warning(rig, run_cell, caplog):
    run_cell("one = Producer(run); Trainer(one).fit(10)")
    run_cell("(lambda: misspelt)()")
    run_cell("two = Producer(run); Trainer(two).fit(1); two.close(); one.close()")
    assert [each["n"] for each in rig.drain().history()] == [11] * 3
    assert caplog.text.count("is still open in this process") == 1
