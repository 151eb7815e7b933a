"""Every field of an evaluation equals scikit-learn's, over seeded data and splits."""

from fractions import Fraction

import numpy as np
import pytest
from pytest import approx
from scipy.special import softmax
from sklearn import metrics as sk

from support.evaluations import probabilities, scattered
from support.offline import fields_of, texts_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:sklearn")
seeds = pytest.mark.parametrize("seed", range(12))

RATES = ("precision", "recall", "f1")


def logged(rng, call, outputs, targets, **options):
    """The metrics by name, and the reasons of those that are left out."""
    with_ids = rng.random() < 0.5

    def log(producer, rows, ids):
        getattr(producer, call)("x", outputs[rows], targets[rows], ids=ids, **options)

    payloads, repeats = scattered(rng, len(targets), log, with_ids)
    fields = fields_of(payloads)
    assert texts_of(payloads[::-1]) == texts_of(payloads)
    assert fields.get("x:duplicates") == (repeats if with_ids else None)
    named = {name[2:]: v for name, v in fields.items() if name[1:2] == "/" and ":" not in name}
    return named, fields.get("x:left_out", {})


def assert_equal(found, wanted):
    """NaN in `wanted` stands for undefined."""
    (actual, reasons), undefined = found, {n for n, v in wanted.items() if v is np.nan}
    assert reasons.keys() == undefined and all(reasons.values())
    assert actual.keys() == wanted.keys() - undefined
    for name, value in actual.items():
        assert np.array(value, float) == approx(wanted[name], rel=1e-11, nan_ok=True), name


def by_class(targets, predicted, labels):
    rates = sk.precision_recall_fscore_support(
        targets, predicted, labels=labels, zero_division=np.nan
    )
    return dict(zip((f"class_{name}" for name in (*RATES, "count")), rates, strict=True))


def of_labels(targets, predicted, classes):
    lists = by_class(targets, predicted, range(classes))
    if classes == 2:
        rates = [np.nan if np.isnan(r := lists[f"class_{name}"][1]) else r for name in RATES]
    else:
        rates = sk.precision_recall_fscore_support(targets, predicted, average="macro")[:3]
    has_mcc = len(set(targets)) > 1 and len(set(predicted)) > 1
    return {
        "count": len(targets),
        "accuracy": sk.accuracy_score(targets, predicted),
        "balanced_accuracy": sk.balanced_accuracy_score(targets, predicted),
        **dict(zip(RATES, rates, strict=True)),
        "mcc": sk.matthews_corrcoef(targets, predicted) if has_mcc else np.nan,
        "confusion": sk.confusion_matrix(targets, predicted, labels=range(classes)),
        **lists,
    }


def of_scores(is_positive, scores):
    has_positives = is_positive.any(axis=0).all()
    has_both = has_positives and not is_positive.all(axis=0).any()
    precision = sk.average_precision_score(is_positive, scores) if has_positives else np.nan
    auroc = sk.roc_auc_score(is_positive, scores) if has_both else np.nan
    return {"auroc": auroc, "average_precision": precision}


def sizes(seed):
    """Few samples leave classes unseen and metrics undefined."""
    return np.random.default_rng(seed), (1, 3, 40, 203)[seed % 4]


@seeds
def test_predicted_labels(seed):
    rng, count = sizes(seed)
    targets, predicted = rng.integers(rng.integers(2, 6), size=(2, count))
    num_classes = 7 if seed % 3 == 0 else None
    found = logged(rng, "log_classification", predicted, targets, num_classes=num_classes)
    classes = num_classes or max(targets.max(), predicted.max(), 1) + 1
    assert_equal(found, of_labels(targets, predicted, classes))


@seeds
def test_binary_scores(seed):
    rng, count = sizes(seed)
    targets = rng.integers(2, size=count)
    both = probabilities(rng, targets, 2, has_ties=seed % 3 > 0)
    are_logits = seed % 5 == 2
    scores = 8 * both - 4 if are_logits else both
    given = scores if rng.random() < 0.5 else scores[:, 1]
    found = logged(rng, "log_classification", given, targets.astype(float), logits=are_logits)
    wanted = of_labels(targets, both.argmax(axis=1), 2) | of_scores(targets == 1, both[:, 1])
    assert_equal(found, wanted)


@seeds
def test_scores_of_many_classes(seed):
    rng, count = sizes(seed)
    classes, are_logits = int(rng.integers(4, 9)), seed % 3 == 0
    targets = np.sort(rng.integers(classes, size=count))  # So a rank sees only some classes.
    given = probabilities(rng, targets, classes, has_ties=seed % 3 == 1)
    given = (9 * given).astype(np.float32) if are_logits else given
    scores = softmax(given.astype(float), axis=1) if are_logits else given
    top_k = (3, 2) if seed % 2 else None
    found = logged(rng, "log_classification", given, targets, logits=are_logits, top_k=top_k)
    wanted = of_labels(targets, scores.argmax(axis=1), classes)
    wanted |= of_scores(np.eye(classes, dtype=bool)[targets], scores)
    if wanted["auroc"] is not np.nan:
        wanted["auroc"] = sk.roc_auc_score(targets, scores, multi_class="ovr")
    for k in top_k or [5] * (classes > 5):
        top = sk.top_k_accuracy_score(targets, scores, k=k, labels=range(classes))
        wanted[f"top{k}_accuracy"] = top
    assert_equal(found, wanted)


@seeds
def test_multi_label(seed):
    rng, count = sizes(seed)
    targets = rng.random((count, 3)) < 0.4
    scores = (rng.integers(7, size=targets.shape) + 2 * targets) / 8
    predicted = scores > 0.5
    given, are_logits = (predicted, scores, scores - 0.5)[seed % 3], seed % 3 == 2
    macro = sk.precision_recall_fscore_support(targets, predicted, average="macro")[:3]
    is_defined = predicted.any(), targets.any(), predicted.any() or targets.any()
    wanted = {
        "count": count,
        "accuracy": sk.accuracy_score(targets, predicted),
        **{n: r if ok else np.nan for n, r, ok in zip(RATES, macro, is_defined, strict=True)},
        **dict.fromkeys(("balanced_accuracy", "mcc"), np.nan),
        "confusion": sk.multilabel_confusion_matrix(targets, predicted),
        **by_class(targets, predicted, None),
        **(of_scores(targets, scores) if seed % 3 else {}),
    }
    assert_equal(logged(rng, "log_classification", given, targets, logits=are_logits), wanted)


def pearson(targets, predictions):
    """In fractions, since NumPy's own loses digits near 1e9."""
    t, p = (np.array([*map(Fraction, each)]) for each in (targets, predictions))
    t, p = t - t.mean(), p - p.mean()
    return float(t @ p) / float((t @ t) * (p @ p)) ** 0.5


@seeds
def test_regression(seed):
    rng, count = sizes(seed)
    shape = (count, 3) if seed % 5 == 2 else (count,)
    targets = rng.normal((0, 1e9, -1e9)[seed % 3], 1, shape)
    predictions = targets + rng.normal(0.1, 0.5, shape)
    outputs = zip(targets.reshape(count, -1).T, predictions.reshape(count, -1).T, strict=True)
    wanted = {
        "count": count,
        "mse": sk.mean_squared_error(targets, predictions),
        "rmse": sk.root_mean_squared_error(targets, predictions),
        "mae": sk.mean_absolute_error(targets, predictions),
        "r2": sk.r2_score(targets, predictions) if count > 1 else np.nan,
        "pearson": np.mean([pearson(*each) for each in outputs]) if count > 1 else np.nan,
    }
    assert_equal(logged(rng, "log_regression", predictions, targets), wanted)


def test_more_classes_than_a_matrix_holds():
    rng = np.random.default_rng(0)
    targets = rng.integers(2000, 2100, size=500)
    predicted = np.where(rng.random(500) < 0.5, targets, rng.permutation(targets))
    wanted = of_labels(targets, predicted, targets.max() + 1) | {"confusion": np.nan}
    assert_equal(logged(rng, "log_classification", predicted, targets), wanted)
