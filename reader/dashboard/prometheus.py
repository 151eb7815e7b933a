"""The latest results in Prometheus's text format."""

from collections.abc import Mapping
from types import SimpleNamespace

from runfold.config.extras import import_extra
from runfold.core.fields import base_key
from runfold.core.result import Result
from runfold.reader.dashboard.catalog import is_number

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_ABOUT = {
    "iteration": ("runfold_latest_iteration", "The highest iteration that has a result."),
    "time": ("runfold_latest_timestamp_seconds", "When that iteration was flushed."),
    "workers": ("runfold_latest_workers", "How many workers that iteration has."),
    "expected": ("runfold_latest_expected_workers", "How many workers it should have."),
}


def exposition(latest: Mapping[str, Result]) -> bytes:
    """Keys are labels, not metric names, so any spelling of a key survives."""
    client = import_extra("prometheus_client", extra="prometheus")
    gauge = import_extra("prometheus_client.core", extra="prometheus").GaugeMetricFamily
    values = gauge("runfold_latest", "A metric's latest value.", labels=["run", "key", "field"])
    about = {name: gauge(*texts, labels=["run"]) for name, texts in _ABOUT.items()}
    for run, result in latest.items():
        for name, family in about.items():
            family.add_metric([run], getattr(result, name))
        for field, value in result.items():
            if is_number(value):
                key = base if (base := base_key(field)) in result else field
                values.add_metric([run, key, field[len(key) + 1 :]], value)
    return bytes(client.generate_latest(SimpleNamespace(collect=lambda: [values, *about.values()])))
