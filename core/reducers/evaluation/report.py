"""An evaluation's fields: those that are defined, and why each of the others is not."""

from collections.abc import Iterable
from typing import Any

from runfold.core.reducers.base import Fields, Spec
from runfold.core.reducers.samples import Evidence, Form, OfSamples
from runfold.core.stored.matrix import expanded

EVALUATION = "evaluation"  # The `:kind` of the key itself.
NO_SAMPLES = "there is no finite sample"


class Report:
    """Gathers them by name, such as "f1"."""

    def __init__(self, task: str, count: int) -> None:
        self.fields: Fields = {**heading(task), "/count": count}

    def add(self, name: str, value: Any, kind: str | None = None) -> None:
        self.fields[f"/{name}"] = value
        if kind:
            self.fields[f"/{name}:kind"] = kind

    def add_ratio(self, name: str, part: float, whole: float, unless: str) -> None:
        if whole > 0:
            self.add(name, float(part / whole))
        else:
            self.leave_out([name], unless)

    def leave_out(self, names: Iterable[str], reason: str) -> None:
        self.fields.setdefault(":left_out", {}).update(dict.fromkeys(names, reason))


class Evaluation(OfSamples[Form]):
    """Its key names the task, and each metric is a key below that."""

    suffixes = (":kind", ":left_out")

    def own_value(self, state: Evidence, spec: Spec) -> Any:
        """All its metrics by name, since the name of the task would tell a worker nothing."""
        fields = self.compute([state], spec).items()
        return {s[1:]: expanded(value) for s, value in fields if s[:1] == "/" and ":" not in s}


def heading(task: str) -> Fields:
    return {"": task, ":kind": EVALUATION}
