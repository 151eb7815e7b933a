"""One run as the page asks for it: its keys, charts, workers and hosts."""

import math
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from runfold.core.fields import base_key
from runfold.core.limits import MIB
from runfold.reader.by_worker import may_be_extremes
from runfold.reader.dashboard.catalog import Band, Catalog
from runfold.reader.dashboard.columns import NONFINITE, ColumnCache, even_sample
from runfold.reader.dashboard.curves import Axis, curve, resume_marks, within
from runfold.reader.dashboard.figures import Grid, grids_of, marker_of, over_time, remarks_on
from runfold.reader.dashboard.system import system_view
from runfold.reader.dashboard.tiles import OwnParts, cards, most_telling, tiles
from runfold.reader.fields import finite
from runfold.reader.figures import HISTOGRAM_SUFFIXES, Histogram, kind_of
from runfold.reader.findings.gathering import findings_of
from runfold.reader.findings.lookout import Lookout
from runfold.reader.sources.blocks import values_of
from runfold.reader.sources.interface import StoredRun
from runfold.reader.sources.values import WHOLE_RUN, Floats, Iterations, Span

_COLUMNS_BYTES = 256 * MIB
_CHART_BUDGET_S = 1.0  # For reading, in one request. The page asks again for the rest.
_BUDGETS_IN_A_REQUEST = 4  # More runs than this share as many.
_WORKER_BUDGET_S = 0.5
_RECENT_ITERATIONS = 20
_STOPS, _HISTOGRAMS = 500, 120  # Of a figure's slider, and side by side.
_CLOCKS = (":time", ":elapsed")


@dataclass(frozen=True)
class ChartQuery:
    """Which curves the page wants, over which stretch of which axis, and how fine."""

    keys: list[str]
    x: str = ":iteration"  # Or `:time`, `:elapsed`, or any field.
    low: float = -math.inf
    high: float = math.inf
    points: int = 600
    bands: bool = True
    smoothing: float = 0.0
    log: bool = False
    together: int = 1  # How many runs the request is about.

    @property
    def budget_s(self) -> float:
        return _CHART_BUDGET_S * min(1, _BUDGETS_IN_A_REQUEST / self.together)


class RunView:
    """Answers the page's requests about one run, and keeps what they read. Not thread-safe."""

    def __init__(self, run: StoredRun) -> None:
        self._run = run
        self._columns = ColumnCache(run)
        self._catalog = Catalog({})
        self._catalog_is_stale = True
        self._lookout = Lookout(run)
        self._parts: dict[tuple[Any, ...], OwnParts] = {}

    @property
    def size_bytes(self) -> int:
        return self._columns.size_bytes

    def close(self) -> None:
        """Hangs up. The next call connects again."""
        self._run.source.close()

    def keys(self) -> dict[str, Any]:
        """Quick however long the run is, so that the page can lay out its charts at once."""
        return Catalog(self._run.latest() or {}).listing()

    def charts(self, query: ChartQuery) -> dict[str, Any]:
        """The curves. Until `progress` is 1 they stand on a sample, which each call makes finer."""
        self._catch_up()
        columns = self._columns
        bands = {key: self._catalog.bands(key) if query.bands else [] for key in query.keys}
        fields = [":status", ":time" if query.x in _CLOCKS else query.x]
        for key in query.keys:
            edges = [key + suffix for band in bands[key] for suffix in (band.low, band.high)]
            fields += [key, base_key(key) + NONFINITE, *edges]
        progress = columns.read(fields, query.budget_s)
        columns.shrink(_COLUMNS_BYTES, spared=fields)
        axis = self._axis(query)
        with np.errstate(all="ignore"):  # An edge that overflows is left out.
            curves = [
                curve(
                    axis,
                    columns[key],
                    columns[base_key(key) + NONFINITE] == 1,
                    {band.label: self._edges(key, band) for band in bands[key]},
                    query.points,
                    query.smoothing,
                    query.log,
                )
                for key in query.keys
            ]
        resumes = resume_marks(axis, columns.resumed_from)
        return {"progress": progress, "curves": curves, "resumes": resumes}

    def values(self, query: ChartQuery) -> tuple[float, Floats, list[Floats]]:
        """The progress as `charts` has it, and each iteration's x and its value of each key."""
        self._catch_up()
        x, keys = query.x, query.keys
        fields = [":time" if x in _CLOCKS else x, *keys]
        progress = self._columns.read(fields, query.budget_s)
        self._columns.shrink(_COLUMNS_BYTES, spared=fields)
        # Copies, since the next request may fill in more while these are still in use.
        return progress, self._x(x).copy(), [self._columns[key].copy() for key in keys]

    def figure(self, key: str, at: int | None, known: str) -> dict[str, Any]:
        """As of the last iteration up to `at` that has it. With no grids if they are `known`."""
        self._catch_up()
        kind = self._catalog.figures().get(key, "")
        progress = self._columns.read([marker := marker_of(key, kind)], _CHART_BUDGET_S)
        having = self._columns.iterations[~np.isnan(self._columns[marker])]
        place = len(having) if at is None else max(1, int(having.searchsorted(at, "right")))
        result = self._run.result(int(having[place - 1])) if len(having) else None
        remarks = remarks_on(key, result or {})
        if (error := self._catalog.error_of(key)) and error not in remarks:
            remarks.append(f"latest: {error}")
        answer = {"progress": progress, "remarks": remarks, "count": len(having)}
        if result is None:
            return {**answer, "stops": [], "grids": [], "stamp": ""}
        stamp = f"{result.iteration} {result.revision} {result.time} {len(having)}"
        stops = np.union1d(even_sample(having, _STOPS), [result.iteration]).tolist()
        answer |= {"iteration": result.iteration, "stops": stops, "stamp": stamp}
        if stamp == known:
            return answer
        grids = grids_of(key, result)
        if kind == "histogram":
            grids[:0] = self._histograms(key, even_sample(having, _HISTOGRAMS))
        return {**answer, "grids": [grid._asdict() for grid in grids]}

    def _histograms(self, key: str, iterations: Iterations) -> list[Grid]:
        columns = self._run.columns(iterations, [key + suffix for suffix in HISTOGRAM_SUFFIXES])
        values = {name: values_of(name, column, None) for name, column in columns.items()}
        found = {}
        for row, iteration in enumerate(iterations.tolist()):
            fields = {name: own[row] for name, own in values.items() if own[row] is not None}
            if kind_of(key, fields):
                found[iteration] = Histogram.of(key, fields)
        return [over_time(found)] if len(found) > 1 else []

    def workers(self, key: str | None, until: int | None, start: int = 0) -> dict[str, Any]:
        """The findings from `start` to `until`, and each worker's last values of `key` there."""
        self._catch_up()
        published, timed = self._columns.iterations, self._catalog.timed_keys()
        stop = None if until is None else published.searchsorted(until, "right")
        if not (key or timed):
            key = next(iter(self._catalog.numeric_keys()), None)
        wanted = frozenset([*timed, key] if key else timed)
        recent = self._recent(
            published[published.searchsorted(start) : stop][-_RECENT_ITERATIONS:], wanted
        )
        health, span = self._run.health(), Span(start, None if until is None else until + 1)
        if span == WHOLE_RUN:
            found = self._lookout.findings(health)
        else:
            found = findings_of(self._run, span, health)
        key = key or most_telling(recent, timed, found)
        return {
            **cards(found),
            "key": key,
            "timed": timed,
            "iterations": [each.iteration for each in recent],
            "sealed": bool(recent) and bool(wanted) and not any(each.values for each in recent),
            "extremes": any(each.has_only_extremes for each in recent),
            "workers": tiles(health.workers, recent, key, found),
        }

    def system(self, host: str) -> dict[str, Any]:
        return system_view(self._run.readings(), host)

    def _catch_up(self) -> None:
        self._catalog_is_stale |= self._columns.catch_up()
        if self._catalog_is_stale:
            self._catalog, self._catalog_is_stale = Catalog(self._run.latest() or {}), False

    def _x(self, name: str) -> Floats:
        x = self._columns[":time" if name in _CLOCKS else name]
        return x - x[0] if name == ":elapsed" and len(x) else x

    def _axis(self, query: ChartQuery) -> Axis:
        x, partial = self._x(query.x), self._columns[":status"] == 1
        return Axis(self._columns.iterations, x, partial, within(x, query.low, query.high))

    def _edges(self, key: str, band: Band) -> tuple[Floats, Floats]:
        value, low, high = (self._columns[key + suffix] for suffix in ("", band.low, band.high))
        return (value - low, value + high) if band.low == ":std" else (low, high)

    def _recent(self, iterations: Iterations, keys: frozenset[str]) -> list[OwnParts]:
        """As many of the newest as there is time for: a thousand workers' snapshots are slow."""
        about = self._run.columns(iterations, (":revision", ":attempt", ":time")).values()
        rows = zip(iterations.tolist(), *(each.numbers.tolist() for each in about), strict=True)
        versions = [(*row, keys) for row in rows]
        give_up_at, found = math.inf, {}
        for version in reversed(versions):
            if version in self._parts:
                found[version] = self._parts[version]
            elif time.monotonic() < give_up_at:
                give_up_at = min(give_up_at, time.monotonic() + _WORKER_BUDGET_S)
                found[version] = self._examine(version[0], keys)
        self._parts = found
        return list(found.values())[::-1]

    def _examine(self, iteration: int, keys: frozenset[str]) -> OwnParts:
        result, parts = self._run.result(iteration), self._run.worker_fields(iteration)
        values = {
            key: {worker: own[key] for worker, own in parts.items() if finite(own.get(key))}
            for key in (keys if parts else ())
        }
        if result is None:
            return OwnParts(iteration, [], values)
        is_cut = any(may_be_extremes(key, own, result) for key, own in values.items())
        return OwnParts(iteration, result.missing, values, is_cut)
