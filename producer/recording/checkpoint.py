"""A worker's own view of its tracks: `peek`, and the state that carries over a checkpoint."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from runfold.core.names import metric_key
from runfold.core.numbers import to_floats
from runfold.core.options import Options
from runfold.core.reducers import REDUCERS
from runfold.core.reducers.base import dump_floats, load_floats, require
from runfold.core.tally import Tally
from runfold.producer.delivery.delivery import Pipeline
from runfold.producer.recording.tracks import Track

STATE_VERSION = 1
NO_VALUE: Any = object()


@contextmanager
def _settled(pipeline: Pipeline, tracks: list[Track]) -> Iterator[None]:
    """Within it, the tracks' tallies hold all that has been logged, and no thread changes them."""
    pipeline.buffers.take(tracks)
    pipeline.packer.pack_all()
    with pipeline.packer.lock, np.errstate(all="ignore"):
        yield


def own_value(pipeline: Pipeline, track: Track) -> Any:
    """The track's value so far, or NO_VALUE."""
    with _settled(pipeline, [track]):
        tally = track.tally
        state = tally.state()
        value = NO_VALUE if state is None else tally.reducer.own_value(state, tally.spec)
        if tally.reducer.accumulates and track.flushed_at is not None:
            return track.lifetime + (0.0 if state is None else value)
        return math.nan if state is None and (tally.nan or tally.inf) else value


def save(pipeline: Pipeline | None) -> dict[str, Any]:
    """Only text, numbers, lists and dicts, so that JSON and `torch.load` take it as it is."""
    metrics = {}
    if pipeline:
        tracks = [track for track in pipeline.buffers.tracks if track.tally.reducer.carries_over]
        with _settled(pipeline, tracks):
            for track in tracks:
                reducer, spec = track.tally.reducer, track.tally.spec
                if (state := track.tally.state()) is not None:
                    metrics[track.key] = {
                        "reduce": spec.reduce,
                        "options": {name: getattr(spec, name) for name in reducer.options},
                        "state": load_floats(reducer.dump(state)).tolist(),
                    }
    return {"version": STATE_VERSION, "metrics": metrics}


def restore(pipeline: Pipeline, saved: Mapping[str, Any]) -> None:
    """Where the code and the checkpoint differ on a window or a coefficient, the code's stands."""
    complete = isinstance(saved, Mapping) and isinstance(saved.get("metrics"), Mapping)
    require(complete, "not the state_dict of a Producer")
    require(saved.get("version") == STATE_VERSION, "a newer Producer's state; upgrade runfold")
    # All is checked first, so that a refused checkpoint changes nothing.
    loaded = [_load(pipeline, key, metric) for key, metric in saved["metrics"].items()]
    for key, options, state in loaded:
        if (track := pipeline.buffers.by_key.get(key)) is None:
            track = pipeline.buffers.track(key, options)
            track.restored = True
        with _settled(pipeline, [track]):
            track.tally = Tally(track.tally.spec, state)
            pipeline.packer.active[track] = False


def _load(pipeline: Pipeline, key: Any, metric: Any) -> tuple[str, Options, Any]:
    try:
        options = Options(metric["reduce"], **metric["options"])
        reducer = REDUCERS[options.resolve().reduce]
        require(reducer.carries_over, f"{reducer.name!r} keeps no state")
        if track := pipeline.buffers.by_key.get(key):
            Options(reducer.name).resolve(track.tally.spec)
        return metric_key(key), options, reducer.load(dump_floats(to_floats(metric["state"])))
    except (KeyError, TypeError, ValueError) as error:
        problem = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"key {key!r}: can't load its state: {problem}") from None
