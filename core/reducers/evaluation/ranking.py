"""AUROC and average precision, exactly, from every score."""

from collections.abc import Iterable

import numpy as np

from runfold.core.reducers.columns import Array
from runfold.core.reducers.evaluation.classes import ClassForm
from runfold.core.reducers.evaluation.report import Report

MOST_SCORES = 8_000_000  # Over all workers. As float64 and with ids, they fit one snapshot.
# A worker can't know the others' share of the scores. This spares it gathering its own in vain.
MOST_RANKED_CLASSES = 256

RANKED = ("auroc", "average_precision")


def past_limit(columns: int, samples: int) -> str | None:
    """Why the scores of so many samples are not kept, if they are not."""
    if columns > MOST_RANKED_CLASSES:
        return f"it needs every score, and there are more than {MOST_RANKED_CLASSES} classes"
    if columns * samples > MOST_SCORES:
        return f"it needs every score, and there are more than {MOST_SCORES:,}"
    return None


def add_ranking(
    report: Report, form: ClassForm, classes: Iterable[tuple[int, Array, Array]]
) -> None:
    """The means over `classes`, each a label, its scores, and which of those are of its targets."""
    aurocs, precisions, lacks_negatives = [], [], None
    for label, scores, is_positive in classes:
        positives, negatives = np.sort(scores[is_positive]), np.sort(scores[~is_positive])
        if not len(positives):
            report.leave_out(RANKED, f"no target is of {form.named(label)}")
            return
        lower = negatives.searchsorted(positives)
        # With each positive as the threshold, what lies at or above it.
        true, false = len(positives) - positives.searchsorted(positives), len(negatives) - lower
        precisions.append((true / (true + false)).mean())
        if len(negatives):
            # A positive wins over each lower negative, and half wins over an equal one.
            half_wins = int(lower.sum()) + int(negatives.searchsorted(positives, "right").sum())
            aurocs.append(half_wins / (2 * len(positives) * len(negatives)))
        else:
            lacks_negatives = lacks_negatives or f"every target is of {form.named(label)}"
    if lacks_negatives:
        report.leave_out(["auroc"], lacks_negatives)
    else:
        report.add("auroc", float(np.mean(aurocs)))
    report.add("average_precision", float(np.mean(precisions)))
