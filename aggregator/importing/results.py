"""Points turned into results and the records around them, a column at a time. Pure."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from runfold.aggregator.importing.points import Flags, Integers, Points
from runfold.aggregator.run.attempts import decide
from runfold.core.key_samples import intersection, sample
from runfold.core.layers import by_metric, keys_digest
from runfold.core.stored.keys import LAYOUT_VERSION
from runfold.core.stored.records import Layer, LayerBody, Process, RunState, Source, Stack
from runfold.core.stored.text import render, render_fields
from runfold.core.stored.troubles import TROUBLES_FIELD, Troubles
from runfold.history.rows import Rows

PROCESS, WORKER = "import", "0"

_ABOUT_NUMBERS = {":workers": 1, ":expected": 1, ":revision": 0, ":attempt": 0}
_ABOUT_TEXTS = {":status": '"complete"', ":missing": "[]"}


class Page(NamedTuple):
    """Some iterations, as they are to be."""

    iterations: Integers  # With those that are to have no result.
    rows: Rows
    stacks: list[Stack]


class _Cells(NamedTuple):
    """The points that stand, by step and then key. A cell is those of one key at one step."""

    places: Integers  # Of the points.
    starts: Integers  # Of the cells, within `places`. The rest have an element for each cell.
    steps: Integers
    codes: Integers


class ImportedRun:
    """A run as its points make it."""

    def __init__(self, points: Points, stands: Flags) -> None:
        self._points = points
        self._steps, self._codes = np.asarray(points.steps), np.asarray(points.codes)
        self._times, self._numbers = np.asarray(points.times), np.asarray(points.numbers)
        places = np.flatnonzero(stands)
        self._places = places[np.lexsort((self._codes[places], self._steps[places]))]
        self._sorted_steps = self._steps[self._places]
        self._is_scalar = np.ones(len(points.keys), bool)
        self._is_scalar[self._codes[list(points.others)]] = False
        self._layers: dict[bytes, tuple[list[bytes], int]] = {}  # By the codes of their keys.

    def pages(self, iterations: Integers, points_each: int) -> Iterator[Page]:
        sizes = np.diff(self._bounds(iterations), axis=0)[0] + 2  # An iteration has its own fields.
        breaks = np.flatnonzero(np.diff(sizes.cumsum() // points_each)) + 1
        for own in np.split(iterations, breaks) if len(iterations) else ():
            cells = self._cells(own)
            yield Page(own, self._rows(cells), self._stacks(cells))

    def small_hashes(self, now: float) -> dict[str, dict[bytes, bytes]]:
        """By the last word of their keys in Redis."""
        iterations = np.unique(self._sorted_steps)
        highest = int(iterations[-1]) if len(iterations) else -1
        process = self._process(iterations, now)
        meta = {
            "layout": str(LAYOUT_VERSION).encode(),
            "state": RunState(reached=highest, highest=highest, published=len(iterations)).pack(),
            TROUBLES_FIELD: self._troubles().pack(),
        }
        if self._points.config:
            config = render(self._points.config).encode()
            process.config = f"config:{hashlib.sha256(config).hexdigest()[:16]}"
            meta[process.config] = config
        meta["tree"] = decide([process]).tree.pack()
        latest, sources = self._latest()
        hashes = {
            "meta": meta,
            "processes": {PROCESS: process.pack()},
            "latest": {name: text.encode() for name, text in latest.items()},
            "sources": {key: source.pack() for key, source in sources.items()},
        }
        return {name: {k.encode(): v for k, v in own.items()} for name, own in hashes.items()}

    def _bounds(self, iterations: Integers) -> Integers:
        """Where each one's points start, and where they stop."""
        return self._sorted_steps.searchsorted(np.array([iterations, iterations + 1]))

    def _cells(self, iterations: Integers) -> _Cells:
        starts, stops = self._bounds(iterations)
        sizes = stops - starts
        places = self._places[np.repeat(stops - sizes.cumsum(), sizes) + np.arange(sizes.sum())]
        steps, codes = self._steps[places], self._codes[places]
        starts = np.flatnonzero(np.diff(steps, prepend=-1) | np.diff(codes, prepend=-1))
        return _Cells(places, starts, steps[starts], codes[starts])

    def _about(self, cells: _Cells) -> tuple[Integers, Any]:
        """Each iteration's first cell, and its time.

        That is its first point's: a tag that counts epochs reaches a step long after the others.
        """
        firsts = np.flatnonzero(np.diff(cells.steps, prepend=-1))
        return firsts, np.minimum.reduceat(self._times[cells.places], cells.starts[firsts])

    def _rows(self, cells: _Cells) -> Rows:
        keys, (firsts, times) = self._points.keys, self._about(cells)
        steps = cells.steps[firsts]
        about = {":iteration": steps, ":time": times.round(6), **_ABOUT_NUMBERS, **_ABOUT_TEXTS}
        pieces = [_column([name], np.zeros_like(steps), steps, v) for name, v in about.items()]

        numbers, is_scalar = self._numbers[cells.places], self._is_scalar[cells.codes]
        counts, nans, infs = (
            np.add.reduceat(test(numbers), cells.starts, dtype=np.int64)
            for test in (np.isfinite, np.isnan, np.isinf)
        )
        with np.errstate(all="ignore"):
            totals = np.add.reduceat(np.where(np.isfinite(numbers), numbers, 0.0), cells.starts)
            means = np.where(counts, totals / counts, math.nan)
        for suffix, values, is_there in (
            ("", means, True),
            (":pooled", means, counts > 0),
            (":count", counts, counts > 0),
            (":nan", nans, nans > 0),
            (":inf", infs, infs > 0),
            (":nonfinite_workers", render([WORKER]), nans + infs > 0),
        ):
            if len(own := np.flatnonzero(is_scalar & is_there)):
                fields = [key + suffix for key in keys]
                values = values if isinstance(values, str) else values[own]
                pieces.append(_column(fields, cells.codes[own], cells.steps[own], values))

        hashes: dict[int, dict[str, str]] = {}
        for place in cells.places[cells.starts[~is_scalar]].tolist():
            key, texts = keys[self._codes[place]], render_fields(self._points.others[place])
            named = {key + suffix: text for suffix, text in texts.items()}
            hashes.setdefault(int(self._steps[place]), {}).update(named)
        return Rows.joined([*pieces, Rows.of_hashes(hashes)])

    def _stacks(self, cells: _Cells) -> list[Stack]:
        firsts, times = self._about(cells)
        spans = pairwise([*firsts.tolist(), len(cells.codes)])
        stacks = []
        for step, time, (start, stop) in zip(
            cells.steps[firsts].tolist(), times.tolist(), spans, strict=True
        ):
            scripts, digest = self._describe(cells.codes[start:stop])
            layer = Layer(PROCESS, 0, time=time, snapshots=1, scripts=scripts, keys_digest=digest)
            stacks.append(Stack(step, [layer]))
        return stacks

    def _describe(self, codes: Integers) -> tuple[list[bytes], int]:
        """What a layer records of its keys."""
        name = codes.tobytes()
        if name not in self._layers:
            keys = [self._points.keys[code] for code in codes.tolist()]
            body = LayerBody({}, {key: {} for key in keys})
            self._layers[name] = [sample(keys)], keys_digest(body)
        return self._layers[name]

    def _latest(self) -> tuple[dict[str, str], dict[str, Source]]:
        keys, codes = self._points.keys, self._codes[self._places]
        present, firsts = np.unique(codes, return_index=True)
        lasts = self._sorted_steps[::-1][np.unique(codes[::-1], return_index=True)[1]]
        rows = self._rows(self._cells(np.unique(lasts))).by_iteration()
        results = dict(rows.hashes())
        metrics = {step: by_metric(result) for step, result in results.items()}
        newest: Mapping[str, str] = results[max(results)] if results else {}
        latest = {name: text for name, text in newest.items() if name.startswith(":")}
        sources = {}
        for code, first, last in zip(
            present.tolist(), self._sorted_steps[firsts].tolist(), lasts.tolist(), strict=True
        ):
            texts = metrics[last][keys[code]]
            latest |= {keys[code] + suffix: text for suffix, text in texts.items()}
            sources[keys[code]] = Source(last, first, list(texts))
        return latest, sources

    def _troubles(self) -> Troubles:
        troubles = Troubles(known_from=0)
        for place in self._places[~np.isfinite(self._numbers[self._places])].tolist():
            key = self._points.keys[self._codes[place]]
            troubles.note(int(self._steps[place]), {key: {"": "nan"}})
        return troubles

    def _process(self, iterations: Integers, now: float) -> Process:
        """The evidence that a later start of the job is judged against."""
        # The clock that wrote the files may be ahead, and any later start must come after this one.
        times = np.minimum(self._times[self._places], now) if len(iterations) else np.array([now])
        began, ended = float(times.min()), float(times.max())
        process = Process(WORKER, False, began, None, None, None, start=0, joined=began)
        process.name, process.lone = PROCESS, True
        process.seen = process.left = process.worked_until = process.last_time = ended
        if len(iterations):
            opening = [self._cells(iterations[n : n + 1]).codes for n in (0, 1)]
            first_keys, second_keys = (self._describe(codes)[0][0] for codes in opening)
            process.keys = self._describe(np.unique(self._codes[self._places]))[0][0]
            process.first_keys = first_keys
            process.usual_keys = intersection(first_keys, second_keys)
            process.first = process.lowest = int(iterations[0])
            process.second = int(iterations[1]) if len(iterations) > 1 else None
            process.iteration, process.advances = int(iterations[-1]), len(iterations)
            process.first_flushed, process.flushed = began, ended
        return process


def _column(fields: list[str], codes: Integers, steps: Integers, values: Any) -> Rows:
    """`values` is a number for each row, or one number or one JSON text for all."""
    size = len(steps)
    if isinstance(values, str):
        cells = {"value": pa.nulls(size, pa.float64()), "text": pa.repeat(values, size)}
    else:
        cells = {"value": np.full(size, values, np.float64), "text": pa.nulls(size, pa.string())}
    return Rows(fields, codes.astype(np.int32), steps, pa.table(cells))
