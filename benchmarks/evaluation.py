"""Exact evaluation: a batch on the training thread, ImageNet's size, and AUROC of many scores."""

import time
import tracemalloc

import numpy as np
import torch
from harness import duration, figure, heading, race, ratio_heading, ratio_row, row, timed
from sklearn import metrics as sk
from torchmetrics import MetricCollection, classification

from runfold import Producer
from runfold.core.merge import merge
from runfold.core.own_values import OwnValues
from runfold.core.stored.text import parse, render_fields
from runfold.core.wire.decoder import Decoder
from support.offline import Offline

RANKS = 8
BATCH = 256


def main(url: str, scale: float = 1.0) -> None:
    """A `scale` below 1 is for trying it out."""
    torch.set_num_threads(1)
    ratio_heading("Evaluation")
    one_batch(url)
    auroc(int(5_000_000 * scale))
    imagenet(int(50_000 * scale))


def one_batch(url: str, classes: int = 10, batches: int = 100) -> None:
    rng = torch.Generator().manual_seed(0)
    scores = torch.randn(BATCH, classes, generator=rng).softmax(dim=1)
    targets = torch.randint(classes, (BATCH,), generator=rng)
    producer = Producer("evaluation", url=url, worker=0, world_size=1)

    def ours() -> float:
        def work() -> None:
            for _ in range(batches):
                producer.log_classification("val", scores, targets)
            producer.flush()

        seconds = timed(work)
        producer.drain()
        return seconds / batches

    def theirs(collection: MetricCollection) -> float:
        collection.reset()
        return timed(lambda: [collection.update(scores, targets) for _ in range(batches)]) / batches

    checked, unchecked = _collection(classes, True), _collection(classes, False)
    seconds = race(
        {
            "runfold": ours,
            "torchmetrics' `update`": lambda: theirs(checked),
            "the same with `validate_args=False`": lambda: theirs(unchecked),
        },
        rounds=9,
    )
    own = seconds.pop("runfold")
    for name, each in seconds.items():
        ratio_row(f"a batch of {BATCH} × {classes} scores", own, name, each)


def _collection(classes: int, validate: bool) -> MetricCollection:
    """The same metrics. Those that share their state are updated once."""
    options = {"num_classes": classes, "validate_args": validate}
    return MetricCollection(
        {
            "accuracy": classification.MulticlassAccuracy(average="micro", **options),
            "top5": classification.MulticlassAccuracy(average="micro", top_k=5, **options),
            "precision": classification.MulticlassPrecision(**options),
            "recall": classification.MulticlassRecall(**options),
            "f1": classification.MulticlassF1Score(**options),
            "mcc": classification.MulticlassMatthewsCorrCoef(**options),
            "confusion": classification.MulticlassConfusionMatrix(**options),
            "auroc": classification.MulticlassAUROC(**options),
            "average_precision": classification.MulticlassAveragePrecision(**options),
        }
    )


def _result_texts(payloads: list[bytes]) -> dict[str, str]:
    """All that an aggregator computes, each worker's own values too."""
    metrics = merge(Decoder().decode(payloads), OwnValues()).metrics
    return {k + s: text for k, own in metrics.items() for s, text in render_fields(own).items()}


def auroc(count: int) -> None:
    rng = np.random.default_rng(0)
    targets = rng.random(count) < 0.3
    scores = (1 / (1 + np.exp(rng.normal(size=count) - targets))).astype(np.float32)
    payloads = []
    for rank in range(RANKS):
        producer = Offline(rank)
        producer.log_classification("val", scores[rank::RANKS], targets[rank::RANKS])
        payloads.append(producer.snapshot())
    found = {}
    seconds = race(
        {
            "ours": lambda: timed(lambda: found.update(_result_texts(payloads))),
            "theirs": lambda: timed(lambda: found.update(auroc=sk.roc_auc_score(targets, scores))),
        },
        rounds=3,
    )
    assert abs(float(found["val/auroc"]) - found["auroc"]) < 1e-12
    work = f"every metric of {count:,} binary scores on {RANKS} ranks, bytes to result"
    ratio_row(work, seconds["ours"], "scikit-learn's AUROC alone", seconds["theirs"])


def imagenet(count: int, classes: int = 1000) -> None:
    rng = np.random.default_rng(0)
    targets = np.arange(count) % classes
    logits = rng.standard_normal((count, classes), np.float32)
    logits[np.arange(count), targets] += 4  # About three in four are right.
    order = np.resize(rng.permutation(count), count + RANKS)  # Each rank is padded by one.
    payloads, peak = [], 0
    for rank in range(RANKS):
        producer, own = Offline(rank), order[rank::RANKS]
        tracemalloc.start()
        for ids in np.split(own, range(BATCH, len(own), BATCH)):
            producer.log_classification("val", logits[ids], targets[ids], ids=ids, logits=True)
        payloads.append(producer.snapshot())
        peak = max(peak, tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    seconds = timed(lambda: _result_texts(payloads), time.process_time)
    texts, predicted = _result_texts(payloads), logits.argmax(axis=1)
    labels = np.arange(classes)
    wanted = {
        "count": count,
        "accuracy": sk.accuracy_score(targets, predicted),
        "top5_accuracy": sk.top_k_accuracy_score(targets, logits, k=5, labels=labels),
        "f1": sk.f1_score(targets, predicted, average="macro"),
        "confusion": sk.confusion_matrix(targets, predicted, labels=labels),
    }
    for name, value in wanted.items():
        assert np.abs(np.array(parse(texts[f"val/{name}"])) - value).max() < 1e-12, name
    title = f"{count:,} samples of {classes:,} classes on {RANKS} ranks, with ids"
    heading(title, "A worker's scores", "Its peak memory", "Its snapshot", "Merging", "The result")
    row(
        f"{figure(logits.nbytes / RANKS / 1e6)} MB",
        f"{figure(peak / 1e6)} MB",
        f"{figure(max(map(len, payloads)) / 1e3)} kB",
        duration(seconds),
        f"{figure(sum(map(len, texts.values())) / 1e3)} kB",
    )
