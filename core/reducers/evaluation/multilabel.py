"""`multilabel`: each sample is or is not of each class.

Its totals are the samples, those that are right in every class, and then each class's true
negatives, false positives, false negatives and true positives.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from runfold.core.reducers.base import Fields, Floats, Spec, are_counts, require
from runfold.core.reducers.columns import Columns, Layout, chosen, joined
from runfold.core.reducers.evaluation.classes import (
    LABELS,
    LOGITS,
    MOST_LISTED,
    RATES,
    ClassCounts,
    ClassForm,
    OfClasses,
    add_lists,
    add_macro,
)
from runfold.core.reducers.evaluation.ranking import RANKED, add_ranking, past_limit
from runfold.core.reducers.evaluation.report import NO_SAMPLES, Report, heading
from runfold.core.reducers.samples import FINE, Samples, flaws_in, id_column

# A sample's outcome in one class is 2 × its target + its prediction, or this.
_IGNORED = 4


class Multilabel(OfClasses):
    """Its accuracy is the share of samples that are right in every class."""

    name = "multilabel"
    target_advice = (
        "; N × C targets mean multi-label, so flatten those of tokens or pixels, "
        "and ignore_index= skips a value"
    )

    def load_form(self, data: list[Any]) -> ClassForm:
        form = super().load_form(data)
        require(form.columns and not form.top_k, "an impossible form")
        return form

    def heading(self, form: ClassForm) -> Fields:
        return heading(self.name)

    def label_count(self, form: ClassForm) -> int:
        return 2

    def row_width(self, form: ClassForm) -> int:
        return 1 + form.columns // 16

    def layouts(self, form: ClassForm, logged: int) -> dict[str, Layout]:
        outcomes = {"outcomes": Layout((form.columns,), below=_IGNORED + 1)}
        if form.scores != LABELS and not past_limit(form.columns, logged):
            return outcomes | {"scores": Layout((form.columns,), is_float=True)}
        return outcomes if form.has_ids else {}

    def digest(self, form: ClassForm, samples: Samples) -> Columns:
        assert samples.targets is not None
        self.check(form, samples.values, samples.targets)
        targets, scores = samples.targets, samples.values.astype(float)
        counted = targets != (np.nan if form.ignore_index is None else form.ignore_index)
        flaws = flaws_in(np.where(counted, scores, 0.0))
        scores = np.where(counted & (flaws == FINE)[:, None], scores, 0.0)
        predicted = scores > (0.0 if form.scores == LOGITS else 0.5)
        outcomes = np.where(counted, 2 * (targets == 1) + predicted, _IGNORED)
        rows = {"outcomes": outcomes, "scores": scores, "flaw": flaws, **id_column(samples)}
        return chosen(rows, counted.any(axis=1))

    def summarize(self, form: ClassForm, rows: Columns) -> Floats:
        outcomes = rows["outcomes"]
        wrong = np.count_nonzero(((outcomes == 1) | (outcomes == 2)).any(axis=1))
        cells = np.array([np.count_nonzero(outcomes == each, axis=0) for each in range(_IGNORED)])
        return np.append([len(outcomes), len(outcomes) - int(wrong)], cells.T).astype(float)

    def possible(self, form: ClassForm, totals: Floats, samples: int) -> bool:
        if len(totals) != 2 + 4 * form.columns or not are_counts(totals + 1):
            return False
        by_class = totals[2:].reshape(-1, 4).sum(axis=1)
        return bool(totals[0] == samples >= max(totals[1], by_class.max()))

    def report(
        self,
        form: ClassForm,
        logged: int,
        totals: Floats | None,
        rows: Sequence[Columns],
        spec: Spec,
    ) -> Fields:
        ranked = RANKED if form.scores != LABELS else ()
        report = Report(self.name, 0 if totals is None else int(totals[0]))
        report.leave_out(["balanced_accuracy", "mcc"], "it needs one target class for each sample")
        if totals is None:
            report.leave_out(["accuracy", *RATES, *ranked, "confusion"], NO_SAMPLES)
            return report.fields
        cells = totals[2:].reshape(-1, 2, 2)
        by_class = ClassCounts(cells[:, 1].sum(axis=1), cells[:, :, 1].sum(axis=1), cells[:, 1, 1])
        report.add("accuracy", float(totals[1] / totals[0]))
        add_macro(report, by_class, np.arange(form.columns))
        if ranked:
            _add_ranking(report, form, logged, rows)
        if form.columns > MOST_LISTED:
            report.leave_out(["confusion"], f"there are more than {MOST_LISTED:,} classes")
        else:
            report.add("confusion", cells.astype(np.int64).tolist(), "confusion_per_label")
        add_lists(report, form, by_class)
        return report.fields


def _add_ranking(report: Report, form: ClassForm, logged: int, rows: Sequence[Columns]) -> None:
    if reason := past_limit(form.columns, logged):
        report.leave_out(RANKED, reason)
        return
    together = joined(rows)
    by_class = zip(together["scores"].T, together["outcomes"].T, strict=True)
    counted = ((scores[own != _IGNORED], own[own != _IGNORED] >= 2) for scores, own in by_class)
    add_ranking(report, form, ((label, *each) for label, each in enumerate(counted)))
