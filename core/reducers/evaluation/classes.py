"""What both kinds of classification share: the form, its checks, and the metrics of each class."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from runfold.core.limits import MAX_CLASSES, MAX_NAME_CHARS
from runfold.core.reducers.base import Floats, Spec, require
from runfold.core.reducers.columns import Array
from runfold.core.reducers.evaluation.report import Evaluation, Report
from runfold.core.reducers.samples import is_within

LABELS, PROBABILITIES, LOGITS = "labels", "probabilities", "logits"

MOST_LISTED = 32_768  # Classes. It takes in ImageNet-21k, and keeps a result under 3 MB.
MOST_TOP_K = 10

_HIGHEST_PROBABILITY = 1.00001  # A float32 mean or sum of probabilities may round to past 1.

RATES = ("precision", "recall", "f1")
_LISTS = ("class_precision", "class_recall", "class_f1", "class_count")


class ClassForm(NamedTuple):
    """What a key's first call fixes."""

    num_classes: int | None  # Only predicted labels can leave it open.
    scores: str  # What they are.
    columns: int  # Of the scores; 0 if they have one dimension.
    has_ids: bool
    top_k: tuple[int, ...]
    class_names: tuple[str, ...]
    ignore_index: int | None

    def checked(self) -> "ClassForm":
        classes, scores, columns, _, top_k, names, ignored = self
        require(scores in (LABELS, PROBABILITIES, LOGITS), "scores of an unknown kind")
        is_open = classes is None and scores == LABELS and columns == 0
        fits = is_open or is_within(classes, 2, MAX_CLASSES)
        require(fits, f"there must be 2 to {MAX_CLASSES} classes, not {classes!r:.20}")
        matches = type(columns) is int and columns in (0, classes)
        require(matches, f"the scores have {columns!r:.20} columns for {classes} classes")
        one_score = "one float a sample is the positive class's score, so there are 2 classes"
        advice = f"not {classes}; pass predicted labels as integers"
        require(columns or scores == LABELS or classes == 2, f"{one_score}, {advice}")
        require(columns or not top_k, "top_k needs a score for each class")
        fits = len(top_k) <= MOST_TOP_K and all(is_within(k, 1, columns) for k in top_k)
        require(fits, f"top_k takes up to {MOST_TOP_K} numbers from 1 to {columns}")
        require(sorted(set(top_k)) == [*top_k], "an unsorted top_k")
        require(not names or len(names) == classes, f"{len(names)} names for {classes} classes")
        are_short = all(type(n) is str and len(n.encode()) <= MAX_NAME_CHARS for n in names)
        require(are_short, f"a class's name may have at most {MAX_NAME_CHARS} bytes")
        fits = ignored is None or is_within(ignored, -(2**53), 2**53)
        require(fits, "ignore_index must be an int")
        return self

    def named(self, label: int) -> str:
        return f"class {self.class_names[label]!r}" if self.class_names else f"class {label}"


class OfClasses(Evaluation[ClassForm]):
    """A reducer of `log_classification`."""

    logged_by = "log_classification"
    target_advice = "; ignore_index= skips such samples"
    subkeys = (
        *("count", "accuracy", "balanced_accuracy", *RATES, "mcc", "auroc", "average_precision"),
        *(r"top\d+_accuracy", "confusion", "class_names", *_LISTS),
    )

    def form_of(self, spec: Spec) -> ClassForm:
        return ClassForm(*spec.form)

    def load_form(self, data: list[Any]) -> ClassForm:
        form = ClassForm(*data)
        require(list is type(data[4]) is type(data[5]), "an impossible form")
        return form._replace(top_k=tuple(form.top_k), class_names=tuple(form.class_names)).checked()

    def check(self, form: ClassForm, scores: Array | None, targets: Array | None) -> None:
        """Raises for values that can't be right. None stands for what is still on a device."""
        if form.ignore_index is not None:
            if targets is None:
                return
            counted = targets != form.ignore_index
            if not counted.all():
                scores, targets = None if scores is None else scores[counted], targets[counted]
        # Scores first: labels passed as floats also make the targets seem out of range.
        if scores is not None and form.scores == PROBABILITIES:
            _check_probabilities(scores)
        if targets is not None:
            _check_labels(targets, self.label_count(form), "target", self.target_advice)
        if scores is not None and form.scores == LABELS:
            _check_labels(scores, self.label_count(form), "predicted label")

    def label_count(self, form: ClassForm) -> int:
        """How many values a target may take."""
        return form.num_classes or MAX_CLASSES


def _check_labels(labels: Array, count: int, what: str, advice: str = "") -> None:
    if not labels.size:
        return
    if labels.dtype.kind == "f" and len(odd := labels[labels != np.floor(labels)]):
        raise ValueError(f"a {what} is {odd[0]}, which is no class's number")
    for label in (labels.min().item(), labels.max().item()):
        if not 0 <= label < count:
            raise ValueError(f"a {what} is {label:.0f}, outside 0 to {count - 1}{advice}")


def _check_probabilities(scores: Array) -> None:
    if scores.size and not (scores.min() >= 0 and scores.max() <= _HIGHEST_PROBABILITY):
        odd = scores[np.isfinite(scores) & ((scores < 0) | (scores > _HIGHEST_PROBABILITY))]
        if len(odd):
            advice = "pass logits=True for logits, and predicted labels as integers"
            raise ValueError(f"a score is {odd[0]:g}, which is no probability; {advice}")


class ClassCounts(NamedTuple):
    """For each class, how often it was the target, the prediction, and both."""

    actual: Floats
    predicted: Floats
    hits: Floats

    def rates(self) -> dict[str, tuple[Floats, Floats]]:
        """Each one's numerators and denominators."""
        return {
            "precision": (self.hits, self.predicted),
            "recall": (self.hits, self.actual),
            "f1": (2 * self.hits, self.actual + self.predicted),
        }


def add_macro(report: Report, counts: ClassCounts, among: Sequence[int] | Array) -> None:
    """As in scikit-learn, a class whose own rate is undefined counts as 0."""
    for name, (part, whole) in counts.rates().items():
        if whole.any():
            report.add(name, float((part / np.maximum(whole, 1))[among].mean()))
        else:
            report.leave_out([name], why_undefined(name, "positive"))


def add_lists(report: Report, form: ClassForm, counts: ClassCounts) -> None:
    if len(counts.hits) > MOST_LISTED:
        report.leave_out(_LISTS, f"there are more than {MOST_LISTED:,} classes")
        return
    for name, (part, whole) in counts.rates().items():
        rates = zip(part.tolist(), whole.tolist(), strict=True)
        report.add(f"class_{name}", [a / b if b else None for a, b in rates], "per_class")
    report.add("class_count", [*map(int, counts.actual.tolist())], "per_class")
    if form.class_names:
        report.add("class_names", list(form.class_names), "class_names")


def why_undefined(rate: str, what: str) -> str:
    subject = {"precision": "prediction", "recall": "target", "f1": "target or prediction"}[rate]
    return f"no {subject} is {what}"
