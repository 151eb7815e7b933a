"""Evaluates a classifier on several ranks, and prints scikit-learn's answer beside runfold's.

    runfold run -- torchrun --standalone --nproc-per-node 2 examples/evaluate.py

203 samples don't divide by the ranks, so the DistributedSampler pads with repeats, which `ids=`
takes out again. Nothing is gathered, and no rank waits for another. It needs scikit-learn.
"""

import os

import torch
from sklearn import metrics as sk
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from runfold import Producer, Reader

SAMPLES = 203
CLASSES = ["cat", "dog", "fox", "owl"]


def make_data():
    """Each class is a noisy cloud around one axis, and the later classes are rare."""
    rng = torch.Generator().manual_seed(0)
    targets = torch.multinomial(torch.tensor([8.0, 4, 2, 1]), SAMPLES, True, generator=rng)
    noise = torch.randn(SAMPLES, len(CLASSES), generator=rng)
    return torch.eye(len(CLASSES))[targets] + 0.8 * noise, targets


def model(inputs):
    """Stands for a trained network, and gives logits."""
    return 2 * inputs


def reference(inputs, targets):
    """What one process that had all the samples would find."""
    scores = model(inputs).double().softmax(dim=1)
    predicted = scores.argmax(dim=1)
    return {
        "count": len(targets),
        "accuracy": sk.accuracy_score(targets, predicted),
        "f1": sk.f1_score(targets, predicted, average="macro"),
        "mcc": sk.matthews_corrcoef(targets, predicted),
        "auroc": sk.roc_auc_score(targets, scores, multi_class="ovr"),
    }


def main():
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    inputs, targets = make_data()
    dataset = TensorDataset(inputs, targets, torch.arange(SAMPLES))
    sampler = DistributedSampler(dataset, world_size, rank)

    with Producer() as metrics:
        for x, y, ids in DataLoader(dataset, batch_size=32, sampler=sampler):
            metrics.log_classification(
                "val", model(x), y, ids=ids, logits=True, class_names=CLASSES
            )
        metrics.flush(0)

    if rank == 0:
        result = Reader(os.environ["RUNFOLD_RUN"]).wait(0, timeout=120, complete=True)
        print(f"{'':10}{'runfold':>14}{'scikit-learn':>14}")
        for name, value in reference(inputs, targets).items():
            print(f"{name:10}{result[f'val/{name}']:14.10g}{value:14.10g}")
        print(f"repeats dropped: {result['val:duplicates']}")


if __name__ == "__main__":
    main()
