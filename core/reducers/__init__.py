"""The registry of reducers. A new one is a file, a line here and a line in the law suite."""

from typing import Any

from runfold.core.reducers.arrays import Elementwise
from runfold.core.reducers.base import Reducer, Spec
from runfold.core.reducers.by_id import ById
from runfold.core.reducers.ema import Ema
from runfold.core.reducers.evaluation.classification import Classification
from runfold.core.reducers.evaluation.multilabel import Multilabel
from runfold.core.reducers.evaluation.regression import Regression
from runfold.core.reducers.extremes import Max, Min
from runfold.core.reducers.histogram import Histogram
from runfold.core.reducers.items import Item, ItemSeries
from runfold.core.reducers.means import Mean, Perplexity, PooledMean
from runfold.core.reducers.percentiles import Percentiles
from runfold.core.reducers.record import Record
from runfold.core.reducers.rolling import Rolling
from runfold.core.reducers.same import Same
from runfold.core.reducers.sketch import Sketch
from runfold.core.reducers.summary import Summary
from runfold.core.reducers.sums import LifetimeSum, Sum

_ALL: list[Reducer[Any]] = [
    Mean(),
    PooledMean(),
    Sum(),
    Min(),
    Max(),
    LifetimeSum(),
    Ema(),
    Item(),
    ItemSeries(),
    Summary(),
    Percentiles(),
    Sketch(),
    Rolling(),
    Same(),
    Perplexity(),
    Histogram(),
]

DEFAULT_REDUCER = Mean.name
CHOICES = {reducer.name: reducer for reducer in _ALL}  # What `reduce=` may name.

_OF_OTHER_CALLS: list[Reducer[Any]] = [
    Record(),
    ById(CHOICES),
    Elementwise(),
    Classification(),
    Multilabel(),
    Regression(),
]

REDUCERS = {
    reducer.name: reducer for reducer in _ALL + _OF_OTHER_CALLS
}  # What a snapshot may hold.


def reducer_of(spec: Spec) -> Reducer[Any]:
    """The one that makes a worker's state."""
    return REDUCERS[ById.name if spec.by_id else spec.reduce]
