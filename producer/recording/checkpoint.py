"""A Producer's `state_dict`: the state of the reducers that outlasts a flush, as plain data."""

from collections.abc import Iterable, Mapping
from typing import Any

from runfold.core.names import metric_key
from runfold.core.numbers import to_floats
from runfold.core.options import Options
from runfold.core.reducers import REDUCERS
from runfold.core.reducers.base import Spec, dump_floats, load_floats, require
from runfold.producer.recording.tracks import Track

STATE_VERSION = 1


def dump(states: Iterable[tuple[str, Spec, Any]]) -> dict[str, Any]:
    """Only text, numbers, lists and dicts, so that JSON and `torch.load` take it as it is."""
    metrics = {}
    for key, spec, state in states:
        reducer = REDUCERS[spec.reduce]
        metrics[key] = {
            "reduce": spec.reduce,
            "options": {name: getattr(spec, name) for name in reducer.options},
            "state": load_floats(reducer.dump(state)).tolist(),
        }
    return {"version": STATE_VERSION, "metrics": metrics}


def load(saved: Mapping[str, Any], tracks: Mapping[Any, Track]) -> list[tuple[str, Spec, Any]]:
    """Each key, spec and state. Raises unless all of them fit the keys that are in use."""
    complete = isinstance(saved, Mapping) and isinstance(saved.get("metrics"), Mapping)
    require(complete, "not the state_dict of a Producer")
    require(saved.get("version") == STATE_VERSION, "a newer Producer's state; upgrade runfold")
    return [_load(key, metric, tracks.get(key)) for key, metric in saved["metrics"].items()]


def _load(key: Any, metric: Any, track: Track | None) -> tuple[str, Spec, Any]:
    try:
        spec = Options(metric["reduce"], **metric["options"]).resolve()
        reducer = REDUCERS[spec.reduce]
        require(reducer.carries_over, f"{reducer.name!r} keeps no state")
        if track:
            Options(reducer.name).resolve(track.spec)
        return metric_key(key), spec, reducer.load(dump_floats(to_floats(metric["state"])))
    except (KeyError, TypeError, ValueError) as error:
        problem = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"key {key!r}: can't load its state: {problem}") from None
