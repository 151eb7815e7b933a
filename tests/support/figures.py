"""A run with a figure of each kind, whose counts can be checked by eye."""

import numpy as np

NAMES = ["cat", "<b>dog</b>", "[red]=bird|"]
MATRICES = [[[1, 1, 0], [0, 2, 0], [2, 0, 0]], [[2, 0, 0], [0, 2, 0], [1, 0, 1]]]
WEIGHTS = [[-5, 0.5, 0.5, 1.5], [0.5, 1.5, 1.5, 9]]


def log_figures(rig):
    """In iterations 0 and 5, with a plain number in those between."""
    producer = rig.producer(0, 1)
    for turn, predicted in enumerate(([0, 1, 1, 1, 0, 0], [0, 0, 1, 1, 0, 2])):
        producer.log_classification("val", predicted, [0, 0, 1, 1, 2, 2], class_names=NAMES)
        producer.log_classification("one", [0.2, 0.9], [0, 0])
        producer.log_values("weights", WEIGHTS[turn], bins=[0, 1, 2])
        producer.log_array("load", [turn, 1234.56789])
        for iteration in range(5 * turn, 5 + turn):
            producer.log_value("loss", iteration)
            producer.flush(iteration)
    producer.close()
    return rig.drain()


def log_many_classes(rig):
    """Class 7 is taken for 150 three times, and 8 for 9 once."""
    producer, targets = rig.producer(0, 1), np.arange(200).repeat(3)
    predicted = np.where(targets == 7, 150, targets)
    predicted[24] = 9
    producer.log_classification("val", predicted, targets, num_classes=200)
    producer.flush(0)
    producer.close()
    return rig.drain()
