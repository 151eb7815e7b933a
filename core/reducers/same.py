"""`same`: for a value that should be equal on all workers, such as a checksum of the weights."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from runfold.core.reducers.base import Fields, Floats, Reducer, Spec
from runfold.core.reducers.items import checked_item
from runfold.core.stored.text import parse, render
from runfold.core.stored.troubles import DIFFERS


class Same(Reducer[str]):
    """The commonest of the workers' last values.

    They are compared as text, so an int of any size is exact, and a NaN equals a NaN.
    """

    name = "same"
    takes_items = True
    worker_suffixes = (DIFFERS,)

    def push(self, state: str | None, values: Any, weights: Floats | None, spec: Spec) -> str:
        return render(_in_one_order(parse(values[-1])))  # Parsing makes -0.0 a plain 0.

    def compute(self, parts: Sequence[str], spec: Spec) -> Fields:
        return {"": parse(Counter(parts).most_common(1)[0][0])}  # On a tie, the first worker's.

    def name_workers(self, parts: Mapping[str, str]) -> Fields:
        (commonest, count), *others = Counter(parts.values()).most_common(2)
        if not others:
            return {}
        is_tie = others[0][1] == count
        return {DIFFERS: [worker for worker, text in parts.items() if is_tie or text != commonest]}

    def dump(self, state: str) -> str:
        return state

    def load(self, data: Any) -> str:
        return checked_item(data)


def _in_one_order(value: Any) -> Any:
    """Equal mappings may list their keys differently, as when they are built from a set."""
    if isinstance(value, dict):
        return {key: _in_one_order(value[key]) for key in sorted(value)}
    return [_in_one_order(each) for each in value] if isinstance(value, list) else value
