"""A Producer's calls for what is more than numbers of one kind: predictions, arrays and bins."""

from collections.abc import Iterable, Mapping
from typing import Any

from runfold.core.names import Key
from runfold.producer.recording import calls, compiled, evaluation
from runfold.producer.recording.recorder import Recorder
from runfold.producer.worker import Worker


class Evaluating:
    """Only a base of `Producer`."""

    _worker: Worker | None  # None if it is not enabled.
    _recorder: Recorder

    @compiled.made_after_graph
    def log_classification(
        self,
        key: Key,
        scores: Any,
        targets: Any,
        *,
        ids: Any = None,
        logits: bool = False,
        num_classes: int | None = None,
        class_names: Iterable[str] | Mapping[int, str] | None = None,
        top_k: int | Iterable[int] | None = None,
        ignore_index: int | None = None,
    ) -> None:
        """Logs a batch towards `KEY/accuracy`, `/f1`, `/auroc`, `/confusion` and the rest.

        Args:
            scores: N predicted labels, N probabilities of class 1, or N × C probabilities.
            targets: N labels, or N × C zeros and ones for multi-label.
            ids: N names of the samples. Each counts once in an iteration, over all workers.
            logits: The scores are logits.
            num_classes: For predicted labels. Default: the highest label + 1.
            top_k: Each k that gets a `/topK_accuracy`. Default: 5, if there are more classes.
            ignore_index: Skip the targets that have this value.
        """
        if self._worker is not None:
            options = num_classes, class_names, top_k, ignore_index
            evaluation.log_classification(
                self._recorder, key, scores, targets, ids, logits, options
            )

    @compiled.made_after_graph
    def log_regression(self, key: Key, predictions: Any, targets: Any, *, ids: Any = None) -> None:
        """Logs a batch towards `KEY/mse`, `/rmse`, `/mae`, `/r2` and `/pearson`."""
        if self._worker is not None:
            evaluation.log_regression(self._recorder, key, predictions, targets, ids)

    @compiled.made_after_graph
    def log_array(self, key: Key, array: Any, *, reduce: str | None = None) -> None:
        """Logs an array that merges element by element: "sum" (default), "mean", "min" or "max"."""
        if self._worker is not None:
            evaluation.log_array(self._recorder, key, array, reduce)

    @compiled.never_traced
    def _log_histogram(
        self,
        key: Key,
        counts: Any,
        edges: Any,
        *,
        total: float | None = None,
        low: float | None = None,
        high: float | None = None,
    ) -> None:
        """Logs values that are binned already to a `histogram` key: n counts, and n + 1 edges.

        Give the values' `total` and their extremes if they are known; else the bins' middles and
        outer edges stand in. The number of values is the sum of the counts. The result keeps these
        edges if all that the iteration has for the key came with the same ones. Otherwise each
        bin's count goes to the key's own bins, as that many values at its middle.
        """
        if self._worker is not None:
            calls.log_binned(self._recorder, key, counts, edges, (total, low, high))
