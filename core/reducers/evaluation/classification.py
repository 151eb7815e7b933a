"""`classification`: one target class for each sample.

Its totals are the cells of a sparse table: ascending codes of row × `_STRIDE` + column, and then
their counts. Rows are targets, and columns are predictions.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from runfold.core.limits import MAX_CLASSES
from runfold.core.reducers.base import Fields, Floats, Spec, are_counts, require
from runfold.core.reducers.columns import Array, Columns, Layout, joined
from runfold.core.reducers.evaluation.classes import (
    LABELS,
    LOGITS,
    RATES,
    ClassCounts,
    ClassForm,
    OfClasses,
    add_lists,
    add_macro,
    why_undefined,
)
from runfold.core.reducers.evaluation.ranking import (
    MOST_RANKED_CLASSES,
    RANKED,
    add_ranking,
    past_limit,
)
from runfold.core.reducers.evaluation.report import NO_SAMPLES, Report, heading
from runfold.core.reducers.samples import FINE, Samples, flaws_in, id_column
from runfold.core.stored.matrix import MOST_ROWS, Matrix

_STRIDE = 2**20
# Past the size of a matrix, a miss is counted as two cells that each pair a class with this, so
# that the table grows with the classes and not with their square.
_OTHER = _STRIDE - 2
_TOP = _STRIDE - 1  # The row that counts targets by how many of `top_k` they fall outside.


class Classification(OfClasses):
    """With two classes, precision, recall, F1 and the ranking are those of class 1."""

    name = "classification"

    def load_form(self, data: list[Any]) -> ClassForm:
        form = super().load_form(data)
        require(form.scores != LABELS or not form.columns, "labels in several columns")
        return form

    def heading(self, form: ClassForm) -> Fields:
        return heading("binary" if form.num_classes == 2 else "multiclass")

    def layouts(self, form: ClassForm, logged: int) -> dict[str, Layout]:
        label = Layout(below=self.label_count(form))
        layouts: dict[str, Layout] = {}
        if form.scores != LABELS and not past_limit(_ranked_columns(form), logged):
            layouts |= {"target": label, "scores": Layout((_ranked_columns(form),), is_float=True)}
        if form.has_ids:
            layouts |= {"target": label, "predicted": label}
            if form.top_k:
                layouts["outside"] = Layout(below=len(form.top_k) + 1)
        return layouts

    def digest(self, form: ClassForm, samples: Samples) -> Columns:
        assert samples.targets is not None
        scores, targets, rows = samples.values, samples.targets, id_column(samples)
        self.check(form, scores, targets)
        if form.ignore_index is not None and not (counted := targets != form.ignore_index).all():
            scores, targets = scores[counted], targets[counted]
            rows = {name: column[counted] for name, column in rows.items()}
        rows["target"] = targets = targets.astype(np.int64)
        # A logit of -inf rules its class out. Only a row of nothing else is spoilt.
        is_softmax = form.scores == LOGITS and form.columns
        rows["flaw"] = flaws = flaws_in(scores.max(axis=1) if is_softmax else scores)
        if form.scores == LABELS:
            return rows | {"predicted": scores.astype(np.int64)}
        scores = scores if scores.dtype.kind == "f" else scores.astype(float)
        if flaws.any():
            scores = np.where((flaws == FINE).reshape(-1, *[1] * (scores.ndim - 1)), scores, 0.0)
        if not form.columns:
            predicted = scores > (0.0 if form.scores == LOGITS else 0.5)
            return rows | {"predicted": predicted.astype(np.int64), "scores": scores[:, None]}
        rows["predicted"] = scores.argmax(axis=1)
        if form.top_k:
            rows["outside"] = np.searchsorted(form.top_k, _ahead_of(targets, scores), side="right")
        if form.columns <= MOST_RANKED_CLASSES:
            rows["scores"] = _to_rank(scores, form.scores == LOGITS)
        return rows

    def summarize(self, form: ClassForm, rows: Columns) -> Floats:
        targets, predicted = rows["target"].astype(np.int64), rows["predicted"].astype(np.int64)
        codes = [targets * _STRIDE + predicted]
        if max(targets.max(), predicted.max()) >= MOST_ROWS:
            is_far = (np.maximum(targets, predicted) >= MOST_ROWS) & (targets != predicted)
            halves = targets[is_far] * _STRIDE + _OTHER, _OTHER * _STRIDE + predicted[is_far]
            codes = [codes[0][~is_far], *halves]
        if form.top_k:
            codes.append(_TOP * _STRIDE + rows["outside"].astype(np.int64))
        return np.concatenate(np.unique(np.concatenate(codes), return_counts=True), dtype=float)

    def add(self, form: ClassForm, totals: Sequence[Floats]) -> Floats:
        all_codes, counts = np.concatenate([each.reshape(2, -1) for each in totals], axis=1)
        codes, places = np.unique(all_codes, return_inverse=True)
        return np.concatenate([codes, np.bincount(places, counts)])

    def possible(self, form: ClassForm, totals: Floats, samples: int) -> bool:
        codes = totals[: len(totals) // 2]
        in_order = are_counts(codes + 1) and (codes[1:] > codes[:-1]).all()
        if len(totals) % 2 or not in_order:
            return False
        rows, columns, counts = _cells(totals)
        is_top, labels = rows == _TOP, self.label_count(form)
        has_target, has_prediction = rows < labels, (columns < labels) & ~is_top
        is_near = (rows == columns) | (np.maximum(rows, columns) < MOST_ROWS)
        is_cell = has_target & has_prediction & is_near
        is_half = (has_target & (columns == _OTHER)) | (has_prediction & (rows == _OTHER))
        return bool(
            are_counts(counts)
            and (is_cell | is_half | (is_top & (columns <= len(form.top_k)))).all()
            and counts[has_target].sum() == counts[has_prediction].sum() == samples
            and counts[is_top].sum() == (samples if form.top_k else 0)
        )

    def report(
        self,
        form: ClassForm,
        logged: int,
        totals: Floats | None,
        rows: Sequence[Columns],
        spec: Spec,
    ) -> Fields:
        ranked = RANKED if form.scores != LABELS else ()
        tops = [f"top{k}_accuracy" for k in form.top_k]
        if totals is None:
            report = Report(self.heading(form)[""], 0)
            names = ["accuracy", "balanced_accuracy", *RATES, "mcc", *tops, *ranked, "confusion"]
            report.leave_out(names, NO_SAMPLES)
            return report.fields
        targets, predictions, counts = _cells(totals)
        by_class = _by_class(form, targets, predictions, counts)
        classes, samples = len(by_class.hits), float(by_class.actual.sum())
        report = Report("binary" if classes == 2 else "multiclass", int(samples))
        _add_rates(report, form, by_class)
        is_top = targets == _TOP
        within = np.bincount(predictions[is_top], counts[is_top], len(tops)).cumsum()
        for name, hits in zip(tops, within.tolist(), strict=False):
            report.add(name, hits / samples)
        if ranked:
            _add_ranking(report, form, logged, rows)
        if classes > MOST_ROWS:
            report.leave_out(["confusion"], f"there are more than {MOST_ROWS:,} classes")
        else:
            is_cell = np.maximum(targets, predictions) < classes
            cells = ([*map(int, each[is_cell].tolist())] for each in (targets, predictions, counts))
            report.add("confusion", Matrix(classes, *cells), "confusion")
        add_lists(report, form, by_class)
        return report.fields


def _ranked_columns(form: ClassForm) -> int:
    return form.columns if form.columns > 2 else 1


def _ahead_of(targets: Array, scores: Array) -> Array:
    """How many classes rank before each target. On a tie, scikit-learn puts the higher first."""
    own = np.take_along_axis(scores, targets[:, None], axis=1)
    is_higher = np.arange(scores.shape[1]) > targets[:, None]
    return np.asarray(np.count_nonzero((scores > own) | ((scores == own) & is_higher), axis=1))


def _to_rank(scores: Array, are_logits: bool) -> Array:
    """What orders the samples as each class's probability does."""
    is_binary = scores.shape[1] == 2
    if not are_logits:
        return scores[:, 1:].copy() if is_binary else scores
    logits = scores.astype(float)
    if is_binary:  # A probability would round to 1, and so tie, once the model is sure.
        return np.asarray(logits[:, 1:] - logits[:, :1])
    powers = np.exp(logits - logits.max(axis=1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=1, keepdims=True))


def _cells(totals: Floats) -> tuple[Array, Array, Floats]:
    codes, counts = totals.reshape(2, -1)
    rows, columns = np.divmod(codes.astype(np.int64), _STRIDE)
    return rows, columns, counts


def _by_class(form: ClassForm, rows: Array, columns: Array, counts: Floats) -> ClassCounts:
    has_target, has_prediction = rows < MAX_CLASSES, (columns < MAX_CLASSES) & (rows != _TOP)
    highest = max(rows[has_target].max(), columns[has_prediction].max())
    classes = form.num_classes or max(int(highest) + 1, 2)
    sides = (rows, has_target), (columns, has_prediction), (rows, rows == columns)
    sums = (np.bincount(labels[which], counts[which], classes) for labels, which in sides)
    return ClassCounts(*(each.astype(float) for each in sums))


def _add_rates(report: Report, form: ClassForm, counts: ClassCounts) -> None:
    actual, predicted, hits = counts
    samples, right = float(actual.sum()), float(hits.sum())
    report.add("accuracy", right / samples)
    report.add("balanced_accuracy", float((hits[actual > 0] / actual[actual > 0]).mean()))
    if len(hits) == 2:
        for name, (part, whole) in counts.rates().items():
            report.add_ratio(name, part[1], whole[1], why_undefined(name, f"of {form.named(1)}"))
    else:
        add_macro(report, counts, np.flatnonzero(actual + predicted))
    # Python's ints, since the differences of these products would lose digits as floats.
    seen = np.flatnonzero(actual + predicted)
    a, p = ([*map(int, each[seen].tolist())] for each in (actual, predicted))
    total = sum(a)
    spread_a, spread_p = (total**2 - sum(n * n for n in each) for each in (a, p))
    shared = int(right) * total - sum(x * y for x, y in zip(a, p, strict=True))
    alike = f"the {'predictions' if spread_a else 'targets'} are all of one class"
    report.add_ratio("mcc", shared, math.sqrt(max(spread_a * spread_p, 0)), alike)


def _add_ranking(report: Report, form: ClassForm, logged: int, rows: Sequence[Columns]) -> None:
    if reason := past_limit(_ranked_columns(form), logged):
        report.leave_out(RANKED, reason)
        return
    together = joined([{name: own[name] for name in ("target", "scores")} for own in rows])
    labels = range(form.columns) if form.columns > 2 else [1]
    by_class = zip(labels, np.ascontiguousarray(together["scores"].T), strict=True)
    add_ranking(report, form, ((n, own, together["target"] == n) for n, own in by_class))
