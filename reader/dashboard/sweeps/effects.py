"""A metric against each setting, and how much of it each setting explains. Pure."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from runfold.reader.dashboard.sweeps.cells import NOT_SET, Cell, Row, title_of
from runfold.reader.sources.values import Floats

_MOST_LEVELS = 8  # With more different numbers than this, a setting was sampled from a range.
_MOST_BINS, _LEAST_IN_BIN = 5, 3
_WIDE = 50  # The ratio of its ends from which an axis may be logarithmic.


def effects(rows: Sequence[Row], settings: Sequence[str], metric: str) -> dict[str, Any]:
    """An axis for the metric, and one for each setting, the one that explains most first.

    Each has a place from 0 to 1 for every run. On the metric's, one that has no finite value, or
    has diverged since, has none.
    """
    cells = [row.cell(metric) for row in rows]
    values = np.array([c.number if c and c.is_finite else math.nan for c in cells], float)
    values[[row.has_diverged(metric) for row in rows]] = math.nan
    axes = [
        _setting_axis(column, [row.cell(column) for row in rows], values) for column in settings
    ]
    axes.sort(key=lambda axis: 1 if axis["explains"] is None else -axis["explains"])
    scale = _Scale(values[np.isfinite(values)])
    for axis in axes:
        axis["medians"] = [[place, scale.place(median)] for place, median in axis["medians"]]
    own = {"places": [scale.place(v) for v in values.tolist()], "ticks": scale.ticks()}
    return {"metric": own | {"id": metric, "texts": _texts(cells)}, "settings": axes}


def explained(values: Floats, levels: Floats) -> float | None:
    """The share of the variance in the ranks of `values` that lies between `levels`, beyond chance.

    That is Kruskal and Wallis's eta squared. Ranks keep one run that diverged from deciding it.
    """
    _, level, sizes = np.unique(levels, return_inverse=True, return_counts=True)
    distinct, place, ties = np.unique(values, return_inverse=True, return_counts=True)
    if not 1 < len(sizes) < len(values) or len(distinct) < 2:
        return None
    ranks = (ties.cumsum() - (ties - 1) / 2)[place]
    within = ((ranks - (np.bincount(level, ranks) / sizes)[level]) ** 2).sum()
    return max(0.0, float(1 - within / (len(values) - len(sizes)) / ranks.var(ddof=1)))


def _setting_axis(column: str, cells: Sequence[Cell | None], values: Floats) -> dict[str, Any]:
    levels = sorted({cell.text: cell for cell in cells if cell}.values(), key=Cell.order)
    is_range = len(levels) > _MOST_LEVELS and all(map(_fits_a_float, levels))
    places, ticks = (_range_places if is_range else _level_places)(cells, levels)
    bins = _bins(places, np.array([cell is not None for cell in cells])) if is_range else places
    is_known = np.isfinite(values)
    members = [is_known & (bins == each) for each in np.unique(bins[is_known])]
    return {
        "id": column,
        "title": title_of(column),
        "is_range": is_range,
        "places": places.tolist(),
        "ticks": ticks,
        "texts": _texts(cells),
        "explains": explained(values[is_known], bins[is_known]),
        "medians": [[np.median(places[m]).item(), np.median(values[m]).item()] for m in members],
    }


def _level_places(cells: Sequence[Cell | None], levels: list[Cell]) -> tuple[Floats, list[Any]]:
    texts = [None] * (None in cells) + [cell.text for cell in levels]
    place_of = {text: (at + 0.5) / len(texts) for at, text in enumerate(texts)}
    ticks = [[place, NOT_SET if text is None else text] for text, place in place_of.items()]
    return np.array([place_of[text] for text in _texts(cells)]), ticks


def _range_places(cells: Sequence[Cell | None], levels: list[Cell]) -> tuple[Floats, list[Any]]:
    """Runs that lack the setting have a place of their own, before the range."""
    start = 0.2 if None in cells else 0.0
    scale = _Scale(np.array([cell.number for cell in levels], float), start)
    places = [0.0 if cell is None else scale.place(cell.number or 0) for cell in cells]
    return np.array(places), [[0.0, NOT_SET]] * (None in cells) + scale.ticks()


def _bins(places: Floats, is_set: Any) -> Floats:
    """With about as many runs in each."""
    count = max(2, min(_MOST_BINS, int(is_set.sum()) // _LEAST_IN_BIN))
    edges = np.quantile(places[is_set], np.arange(1, count) / count)
    return np.where(is_set, edges.searchsorted(places), -1.0)


def _fits_a_float(cell: Cell) -> bool:
    """Or two seeds past 2^53 would share a place."""
    return cell.is_finite and (isinstance(cell.number, float) or abs(cell.number or 0) < 2**53)


def _texts(cells: Sequence[Cell | None]) -> list[str | None]:
    return [None if cell is None else cell.text for cell in cells]


def _suits_logs(numbers: Floats) -> bool:
    """Whether they span a wide range, and logarithms bring their median nearer to its middle."""
    low, median, high = np.quantile(numbers, [0, 0.5, 1], method="nearest").tolist()
    if high / low < _WIDE:
        return False
    by_logs = (math.log(median) - math.log(low)) / (math.log(high) - math.log(low))
    return bool(abs(by_logs - 0.5) <= abs((median - low) / (high - low) - 0.5) + 1e-9)


class _Scale:
    """Places finite numbers from `start` to 1."""

    def __init__(self, numbers: Floats, start: float = 0.0) -> None:
        self._low = float(numbers.min()) if len(numbers) else 0.0
        self._high = float(numbers.max()) if len(numbers) else 0.0
        self._is_log = self._low > 0 and _suits_logs(numbers)
        self._is_empty = not len(numbers)
        self._start = start

    def place(self, number: float) -> float | None:
        if math.isnan(number):
            return None
        # Halves can't overflow when they are subtracted.
        low, high, own = (
            math.log(each) if self._is_log else each / 2 for each in (self._low, self._high, number)
        )
        share = (own - low) / (high - low) if high > low else 0.5
        return self._start + (1 - self._start) * share

    def ticks(self) -> list[Any]:
        """Round numbers, each with its place."""
        low, high = self._low, self._high
        if not 1e-300 < high - low < math.inf:
            numbers = [] if self._is_empty else sorted({low, high})
        elif self._is_log:
            first, last = math.ceil(math.log10(low)), math.floor(math.log10(high))
            numbers = [float(f"1e{n}") for n in range(first, last + 1, (last - first) // 5 + 1)]
        else:
            power = math.floor(math.log10((high - low) / 5))
            size = next(n for n in (1, 2, 5, 10) if (high - low) / (n * 10.0**power) <= 5.5)
            step = size * 10.0**power
            counts = range(math.ceil(low / step), math.floor(high / step) + 1)
            numbers = [float(f"{count * size}e{power}") for count in counts]
        return [[self.place(n), f"{n:.15g}"] for n in numbers if low <= n <= high]
