"""A group's curves, as the page's charts take them. Pure."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from runfold.reader.dashboard.curves import or_none
from runfold.reader.dashboard.smoothing import smoothed
from runfold.reader.dashboard.sweeps.seeds import MeanCurve, mean_curve, series_of
from runfold.reader.dashboard.view import ChartQuery
from runfold.reader.sources.values import Floats


def group_curve(runs: Sequence[tuple[Floats, Floats]], query: ChartQuery) -> dict[str, Any]:
    """From each run's x and values. Each is smoothed first, so the interval is still of runs."""

    def mean(smoothing: float) -> MeanCurve:
        series = [series_of(x, smoothed(values, smoothing)) for x, values in runs]
        return mean_curve(series, query.low, query.high, query.points)

    plain = mean(0.0)
    shown = mean(query.smoothing) if query.smoothing else plain
    band = {"label": "95% interval", "low": or_none(shown.low), "high": or_none(shown.high)}
    return {
        "x": plain.x.tolist(),
        "y": or_none(plain.mean),
        **({"smoothed": or_none(shown.mean)} if query.smoothing else {}),
        "count": plain.runs.tolist(),
        "bands": [band] if query.bands and plain.runs.max(initial=0) > 1 else [],
        "nonfinite": _marks(plain),
        "is_averaged": not plain.is_exact,
    }


def _marks(curve: MeanCurve) -> dict[str, Any]:
    """Where more runs have a NaN than at the point before, level with the last mean there was."""
    more = np.diff(curve.spoiled, prepend=0)
    marked, valued = np.flatnonzero(more > 0), np.flatnonzero(np.isfinite(curve.mean))
    before = (valued.searchsorted(marked, "right") - 1).clip(0)
    return {
        "count": int(more[marked].sum()),
        "x": curve.x[marked].tolist(),
        "y": curve.mean[valued[before]].tolist() if len(valued) else [None] * len(marked),
    }
