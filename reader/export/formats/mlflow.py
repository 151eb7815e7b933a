"""A new MLflow run, in a local store or on a tracking server."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from runfold.config.extras import import_extra
from runfold.reader.export.sink import Curves, ExportError, Names, as_text
from runfold.reader.fields import as_number

_BATCH = 1_000  # MLflow's limits.
_LONGEST_PARAM = 6_000
_LONGEST_STEM = 240  # Of 250, leaving room for a digest.


class MLflow(Curves):
    """Numbers as metrics, sent in batches, and the config as params."""

    splits_matrices = True

    def __init__(self, out: str, run: str) -> None:
        super().__init__()
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
        # It would print the run's URL, with any password in it.
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        mlflow = import_extra("mlflow", extra="mlflow")
        self.faults = (mlflow.MlflowException,)
        self._entities = mlflow.entities
        self._names = Names(_clean, self.renamed)
        self._metrics: list[Any] = []
        uri = _tracking_uri(out)
        try:
            self._client = client = mlflow.MlflowClient(uri)
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "runfold"
            found = client.get_experiment_by_name(name)
            experiment = found.experiment_id if found else client.create_experiment(name)
            self._run_id = client.create_run(experiment, run_name=run).info.run_id
        except Exception as error:  # Each kind of store lets its own driver's errors through.
            raise ExportError(f"MLflow can't start a run: {error}") from None

    def describe(self, config: Mapping[str, Any], time: float) -> None:
        names, params = Names(_clean, self.renamed), {}
        for key, value in _leaves(config):
            text = as_text(value)
            if key in params:
                self.remarks["skipped a config path that occurs twice"][key] += 1
                continue
            if len(text) > _LONGEST_PARAM:
                self.remarks[f"config cut to {_LONGEST_PARAM:,} characters"][key] += 1
            params[key] = self._entities.Param(names[key], text[:_LONGEST_PARAM])
        self._client.log_batch(self._run_id, params=list(params.values()), synchronous=True)

    def add(self, iteration: int, time: float, points: Mapping[str, Any]) -> None:
        for key, value in points.items():
            if (number := as_number(value)) is None:
                self.remarks["skipped, since MLflow takes only numbers"][key] += 1
                continue
            if math.isinf(number):
                self.remarks["±inf, which MLflow's SQL stores keep as ±1.8e308"][key] += 1
            time_ms = max(0, round(1000 * time))
            self._metrics.append(
                self._entities.Metric(self._names[key], number, time_ms, iteration)
            )
        if len(self._metrics) >= _BATCH:
            self.flush()

    def flush(self) -> None:
        metrics, self._metrics = self._metrics, []
        if metrics:
            self._client.log_batch(self._run_id, metrics=metrics, synchronous=True)

    def close(self) -> None:
        self.flush()
        self._client.set_terminated(self._run_id)


def _tracking_uri(out: str) -> str:
    if "://" in out or out.startswith("file:") or out == "databricks":
        return out
    path = Path(out).expanduser().absolute()
    database = path if path.suffix in (".db", ".sqlite") else path / "mlflow.db"
    database.parent.mkdir(parents=True, exist_ok=True)
    return f"sqlite:///{database}"


def _clean(key: str) -> str:
    """MLflow takes few characters, and only names that are safe as a relative path."""
    parts = re.sub(r"[^/\w.\- :]", "_", key).split("/")
    name = "/".join(f"_{p}" if p in ("", ".") or p.startswith("..") else p for p in parts)
    return name if len(name) <= _LONGEST_STEM else name[: _LONGEST_STEM - 1] + "_"


def _leaves(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping) and value:
            yield from _leaves(value, f"{prefix}{key}/")
        else:
            yield prefix + key, value
