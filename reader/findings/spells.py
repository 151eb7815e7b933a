"""Reads where each key first and last had NaNs, or workers that differ, in a few small reads."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from runfold.core.result import Result
from runfold.core.stored.text import parse
from runfold.core.stored.troubles import DIFFERS, NONFINITE, Stretches, Troubles
from runfold.reader.fields import is_derived, nonfinite
from runfold.reader.findings.situation import Sighting, Spell, SpellKind
from runfold.reader.sources.interface import StoredRun
from runfold.reader.sources.values import Column, Span, joined

_SUFFIXES: dict[SpellKind, str] = {"nonfinite": NONFINITE, "diverged": DIFFERS}
_FIRST_WIDTH, _GROWTH = 16, 8  # Of the windows in which it looks, in iterations.
_CELLS_AT_ONCE, _CELLS_SCANNED_AT_ONCE = 50_000, 1_000_000

# What was found in the results that no record covers. Its `known_from` is how far they are read.
_scanned: WeakKeyDictionary[StoredRun, Troubles] = WeakKeyDictionary()


def spells_in(run: StoredRun, span: Span, is_past: bool) -> list[Spell]:
    """Those that reach into `span`, each from its beginning in the whole run."""
    recorded = run.troubles()
    records = [_scan(run, recorded.known_from if recorded else None), recorded or Troubles(0)]
    places = {
        "nonfinite": _by_stretches([each.nonfinite for each in records]),
        "diverged": _by_stretches([each.differing for each in records]),
    }
    found: list[tuple[SpellKind, str, Sighting, Sighting]] = []
    for kind in _SUFFIXES:
        for spans, keys in places[kind].items():
            lasts = _search(run, kind, keys, _within(spans, span), backwards=True)
            firsts = _search(run, kind, list(lasts), _within(spans, Span(0, span.stop)))
            found += [(kind, key, firsts.get(key, last), last) for key, last in lasts.items()]
    if not found:
        return []
    if is_past and span.stop is not None:
        # Any later result of that time ends it, which errs only for a key that is seldom logged.
        lasts_seen = {last.iteration for *_, last in found}
        ended = {n for n in lasts_seen if _has_result(run, Span(n + 1, span.stop))}
        return [Spell(*each, is_over=each[-1].iteration in ended) for each in found]
    latest = run.latest()
    return [Spell(*each, is_over=not _stands(latest, *each[:2])) for each in found]


def _has_result(run: StoredRun, span: Span) -> bool:
    return any(len(run.iterations([window])) for window in _windows(span, backwards=False))


def _stands(latest: Result | None, kind: SpellKind, key: str) -> bool:
    if latest is None or key not in latest:
        return False
    return bool(nonfinite(key, latest)) if kind == "nonfinite" else key + DIFFERS in latest


def _scan(run: StoredRun, stop: int | None) -> Troubles:
    """Reads what the first release published, once. It had no `same`."""
    found = _scanned.setdefault(run, Troubles(0))
    if stop is not None and found.known_from >= stop:
        return found
    left = run.iterations([Span(found.known_from, stop)])
    latest = run.latest() if len(left) else None
    keys = [key for key in latest if not is_derived(key, latest)] if latest else []
    while keys and len(left):
        page, left = np.split(left, [max(1, _CELLS_SCANNED_AT_ONCE // len(keys))])
        columns = run.columns(page, [*keys, *(key + NONFINITE for key in keys)])
        for key in keys:
            for row in {*_senders(columns[key + NONFINITE]), *_nonfinite_rows(columns[key])}:
                found.note(int(page[row]), {key: {NONFINITE: ""}})
        found.known_from = int(page[-1]) + 1
    return found


def _by_stretches(records: Sequence[Mapping[str, Stretches]]) -> dict[tuple[Span, ...], list[str]]:
    """One NaN tends to reach many keys at once, and those are then read together."""
    alike = defaultdict(list)
    for key in sorted({key for record in records for key in record}):
        spans = joined(Span(*each) for record in records for each in record.get(key, ()))
        alike[tuple(spans)].append(key)
    return alike


def _within(spans: Sequence[Span], limit: Span) -> list[Span]:
    cut = (
        Span(max(start, limit.start), stop if limit.stop is None else min(stop or 0, limit.stop))
        for start, stop in spans
    )
    return [span for span in cut if span.start < (span.stop or 0)]


def _search(
    run: StoredRun,
    kind: SpellKind,
    keys: Sequence[str],
    spans: Sequence[Span],
    backwards: bool = False,
) -> dict[str, Sighting]:
    """Each key's first sighting in `spans`, or its last."""
    found: dict[str, Sighting] = {}
    step, suffix = -1 if backwards else 1, _SUFFIXES[kind]
    for window in (each for span in spans[::step] for each in _windows(span, backwards)):
        if len(found) == len(keys):
            break
        left = run.iterations([window])
        while len(left) and (wanted := [key for key in keys if key not in found]):
            count = max(1, _CELLS_AT_ONCE // len(wanted))
            page, left = (left[-count:], left[:-count]) if backwards else np.split(left, [count])
            values = wanted if kind == "nonfinite" else []
            columns = run.columns(page, [":workers", *values, *(key + suffix for key in wanted)])
            for key in wanted:
                senders = _senders(columns[key + suffix])
                if rows := [*senders, *(_nonfinite_rows(columns[key]) if values else ())]:
                    row = max(rows) if backwards else min(rows)
                    workers = list(map(str, parse(senders[row]))) if row in senders else []
                    among = int(np.nan_to_num(columns[":workers"].numbers[row]))
                    found[key] = Sighting(int(page[row]), workers, among)
    return found


def _windows(span: Span, backwards: bool) -> Iterator[Span]:
    start, stop, width = span.start, span.stop or 0, _FIRST_WIDTH
    while start < stop:
        if backwards:
            yield Span(max(start, stop - width), stop)
            stop -= width
        else:
            yield Span(start, min(stop, start + width))
            start += width
        width *= _GROWTH


def _senders(column: Column) -> dict[int, str]:
    return {row: text for row, text in column.texts.items() if text.startswith("[")}


def _nonfinite_rows(column: Column) -> list[int]:
    """A whole number that is too large for a float is finite all the same."""
    rows = np.flatnonzero(column.is_number & ~np.isfinite(column.numbers)).tolist()
    return [row for row in rows if row not in column.texts]
