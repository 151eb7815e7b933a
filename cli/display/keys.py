"""Which fields `--key` shows."""

from runfold.cli.display.format import WARNING, tell
from runfold.core.fields import parent_key
from runfold.core.reducers.evaluation.report import EVALUATION
from runfold.core.result import Result
from runfold.reader.fields import is_derived
from runfold.reader.patterns import Patterns
from runfold.reader.wording import some_of


def shown_fields(result: Result, keys: Patterns) -> list[str]:
    """For people: the chosen keys, and those derived fields that a pattern with a `:` asks for."""
    return [
        field
        for field in result
        if keys.selects(field)
        and (keys.names_field(field) or not is_derived(field, result))
        and not _is_list_among_numbers(field, result, keys)
    ]


def _is_list_among_numbers(key: str, result: Result, keys: Patterns) -> bool:
    """Cut to fit a line, an evaluation's lists say nothing, and they crowd its numbers out."""
    if f"{key}:kind" not in result or (evaluation := parent_key(key)) is None:
        return False
    return result.get(f"{evaluation}:kind") == EVALUATION and keys.selects(f"{evaluation}/count")


def tell_unmatched(keys: Patterns) -> None:
    """For a command's end. Before that, the key may be yet to come."""
    if unmatched := keys.unmatched():
        is_list = any("," in pattern for pattern in unmatched)
        remedy = "; for several, repeat --key" if is_list else ""
        tell(f"no key matches {some_of(unmatched)}{remedy}", WARNING)
