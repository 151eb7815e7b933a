"""Seeded samples, and their split over workers, flushes and batches."""

import numpy as np

from support.offline import Offline


def probabilities(rng, targets, classes, has_ties):
    """Better than chance. With ties they are multiples of 1/8, so each row's sum is exactly 1."""
    leaning = rng.dirichlet(np.ones(classes), len(targets)) + 0.3 * np.eye(classes)[targets]
    leaning /= leaning.sum(axis=1, keepdims=True)
    return rng.multinomial(8, leaning) / 8 if has_ties else leaning


def scattered(rng, count, log, with_ids=False):
    """Snapshots of `log(producer, rows, ids)`, and how many rows were repeats.

    Ranks get runs of the rows, of any length down to none. With ids, some rows come again, as
    copies of other samples: those would change the result if they counted.
    """
    ranks = np.split(np.arange(count), np.sort(rng.integers(count + 1, size=rng.integers(4))))
    payloads, repeats = [], 0
    for rank, rows in enumerate(ranks):
        ids = rows
        if with_ids and len(rows):
            again = rng.integers(rows[-1] + 1, size=rng.integers(4))
            rows = np.append(rows, rng.integers(count, size=len(again)))
            ids, repeats = np.append(ids, again), repeats + len(again)
        producer = Offline(5 * rank)  # As text, 10 would come before 5.
        for batch in np.split(np.arange(len(rows)), np.sort(rng.integers(len(rows) + 1, size=3))):
            log(producer, rows[batch], ids[batch] if with_ids else None)
            if rng.random() < 0.3:
                producer.flush(0)
        producer.flush(0)
        payloads += producer.packed()
    return [payloads[at] for at in rng.permutation(len(payloads))], repeats
