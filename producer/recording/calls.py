"""A logging call, checked against its key's options. A mistake raises, and names the key."""

from collections.abc import Mapping
from operator import countOf
from typing import Any

from runfold.core.names import Key, metric_key
from runfold.core.numbers import to_floats, without_torch
from runfold.core.reducers import CHOICES, DEFAULT_REDUCER, REDUCERS
from runfold.core.reducers.histogram import Histogram, already_binned
from runfold.producer.batches import Reduced
from runfold.producer.recording.entries import (
    PLAIN,
    item_entry,
    many_entries,
    number_entry,
    quick,
    refuse_items,
)
from runfold.producer.recording.recorder import Recorder
from runfold.producer.recording.tracks import Track

MISUSE = (TypeError, ValueError, OverflowError)


def track_for(
    recorder: Recorder,
    key: Any,
    options: tuple[Any, ...],
    timed: bool = False,
    first: Any = 0.0,
    draft: bool = False,
) -> Track:
    """The key's track, once the call's options, in the order of `Options`, are checked.

    If the `first` value needs reduce="item", a new key stays free for a call that says so.
    For a `draft` it stays free in any case, and its track is a throwaway.
    """
    try:
        track = recorder.by_spelling[key]
        if options == track.accepted and (not timed or track.spec.timed):
            return track
    except (KeyError, TypeError, ValueError, RuntimeError):  # New; unhashable; an array or tensor.
        pass
    text = metric_key(key)
    try:
        if known := recorder.by_spelling.get(text):
            _refuse_other_calls(known)
        elif (named := CHOICES.get(options[0] or DEFAULT_REDUCER)) and not named.takes_items:
            refuse_items(first)
        if draft and not known:
            return Track.draft(text, options)
        return recorder.track(text, key, options, timed)
    except MISUSE as error:
        raise naming(text, error) from None


def entries_for(track: Track, value: Any, weight: Any, several: bool = False) -> list[Any]:
    try:
        if track.takes_samples:
            _refuse_other_calls(track)
            raise ValueError("it was first logged with ids=")
        if several:
            return many_entries(value, weight, track.takes_items)
        if not track.takes_items:
            return [number_entry(value, weight)]
        _refuse_other_calls(track)
        return [item_entry(value)]
    except MISUSE as error:
        raise naming(track.key, error) from None


def log_leaves(
    recorder: Recorder,
    mapping: Mapping[Any, Any],
    prefix: Key | None,
    options: tuple[Any, ...],
    weight: Any,
) -> list[str]:
    """Logs all leaves or none. Returns the keys whose lists were taken for samples by default."""
    names, values, are_floats = _flattened(mapping)
    call = prefix, options, names
    if (layout := recorder.layouts.of(call)) and weight is None:
        row = values if are_floats else tuple(map(quick, values))
        if (are_floats or set(map(type, row)) == {float}) and recorder.add_row(layout, row):
            return []
    checked, as_samples = [], []
    for name, value in zip(names, values, strict=True):
        path = (prefix, *_as_path(name)) if prefix else _as_path(name)
        if value is None and not _keeps_items(recorder, path, options[0]):
            continue
        track = track_for(recorder, path, options, first=value, draft=True)
        if type(value) is track.fast and weight is None:
            checked.append((path, track, [value]))
            continue
        several = isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1
        several = several and not track.takes_items
        checked.append((path, track, entries_for(track, value, weight, several)))
        if several and not track.is_chosen and len(value) > 1:
            as_samples.append(track.key)
    # Only now are new keys made, which can still fail at the limit on their number.
    tracks = [
        track if track.fast else track_for(recorder, path, options) for path, track, _ in checked
    ]
    for track, (_, _, entries) in zip(tracks, checked, strict=True):
        for entry in entries:
            recorder.add(track, entry)
    if layout is None:
        recorder.layouts.remember(call, tracks)
    return as_samples


def log_binned(
    recorder: Recorder, key: Key, counts: Any, edges: Any, known: tuple[float | None, ...]
) -> None:
    """`known` has the values' total, lowest and highest."""
    track = track_for(recorder, key, (Histogram.name,))
    try:
        total, low, high = (None if each is None else float(each) for each in known)
        counts, edges = to_floats(without_torch(counts)), to_floats(without_torch(edges))
        state = already_binned(counts, edges, total, low, high, track.spec)
    except MISUSE as error:
        raise naming(track.key, error) from None
    if state is not None:
        recorder.add(track, Reduced(state))


def naming(key: str, error: Exception) -> Exception:
    kind = TypeError if isinstance(error, TypeError) else ValueError
    return kind(f"key {key!r}: {error}")


def _flattened(mapping: Mapping[Any, Any]) -> tuple[tuple[Any, ...], tuple[Any, ...], bool]:
    """The leaves' names or paths, their values, and whether the mapping holds floats alone."""
    if type(mapping) is not dict and not isinstance(mapping, Mapping):
        raise TypeError(f"log_dict takes a mapping, not {type(mapping).__name__}")
    own_names, values = tuple(mapping), tuple(mapping.values())
    if countOf(map(type, values), float) == len(own_names) == len(values):
        return own_names, values, True
    names, leaves = [], []
    for name, value in zip(own_names, values, strict=True):
        if type(value) in PLAIN or not isinstance(value, Mapping):
            names.append(name)
            leaves.append(value)
        else:
            inner_names, inner_values, _ = _flattened(value)
            names += [(name, *_as_path(each)) for each in inner_names]
            leaves += inner_values
    return tuple(names), tuple(leaves), False


def _as_path(name: Any) -> tuple[Any, ...]:
    return name if type(name) is tuple else (name,)


def _keeps_items(recorder: Recorder, key: Key, reduce: str | None) -> bool:
    if reduce is not None:
        return reduce in CHOICES and CHOICES[reduce].takes_items
    track = recorder.by_spelling.get(metric_key(key))
    return track is not None and track.takes_items


def _refuse_other_calls(track: Track) -> None:
    if call := REDUCERS[track.reduce].logged_by:
        raise ValueError(f"it is in use by {call}")
