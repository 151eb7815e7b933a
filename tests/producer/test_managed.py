"""What the frameworks' callbacks share, with no framework."""

import subprocess
import sys

from runfold.producer.integrations.managed import ManagedProducer
from runfold.producer.integrations.patches import Patches

CRASH = """
from runfold.producer.integrations.managed import ManagedProducer

managed = ManagedProducer("run", {})
managed.open_training(None, finish=lambda: managed.flush(17))
managed.flush(10)
managed.log("loss", 2, reduce="max")
raise KeyboardInterrupt
"""


def test_the_last_steps_of_a_training_that_ends_the_process_keep_their_number(rig):
    subprocess.run([sys.executable, "-c", CRASH], capture_output=True, check=False)
    assert {r.iteration: dict(r) for r in rig.drain().history()} == {10: {}, 17: {"loss": 2}}


def test_values_logged_before_training_are_not_dropped_silently(caplog):
    managed = ManagedProducer("run", {})
    for _ in range(2):
        managed.for_user().log_value("x", 1)
    assert caplog.text.count("ignores values until training starts") == 1


def test_an_evaluation_goes_on_when_the_server_cant_say_which_keys_a_step_has():
    managed = ManagedProducer("run", {})
    assert managed.renamer(3)("loss") == "loss"


def test_two_callbacks_wrappers_can_be_undone_in_the_order_in_which_they_were_made():
    class Trainer:
        def step(self, value):
            return value

    trainer, first, second = Trainer(), Patches(), Patches()
    first.wrap(trainer, "step", lambda step, value: step(value) + 1)
    second.wrap(trainer, "step", lambda step, value: step(value) * 10)
    assert trainer.step(1) == 20
    first.undo()
    assert trainer.step(1) == 10
    second.undo()
    assert trainer.step(1) == 1
