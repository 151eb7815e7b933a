"""What the commands say about a result."""

from rich.text import Text

from runfold.cli.display.format import GOOD, WARNING, cell
from runfold.core.result import Result
from runfold.reader.fields import is_derived, nonfinite
from runfold.reader.wording import counted, printable, some_of


def heading(run: str, result: Result) -> Text:
    parts = [
        cell(run, "bold"),
        Text(f"iteration {result.iteration}"),
        Text(result.status, GOOD if result.status == "complete" else WARNING),
        Text(f"{result.workers:,} of {counted(result.expected, 'worker')}"),
    ]
    if result.attempt:
        parts.append(Text(f"attempt {result.attempt}"))
    if result.revision:
        parts.append(Text(f"revision {result.revision}"))
    return Text(", ").join(parts)


def nonfinite_keys(result: Result) -> list[str]:
    """The metrics that were given a NaN or ±inf, or are one."""
    return [key for key in result if not is_derived(key, result) and nonfinite(key, result)]


def troubles(result: Result) -> list[str]:
    """A phrase for each thing that the user should know of."""
    found = []
    if keys := nonfinite_keys(result):
        senders = (result.get(f"{key}:nonfinite_workers") for key in keys)
        workers = list(dict.fromkeys(str(w) for ws in senders if isinstance(ws, list) for w in ws))
        source = f" from worker {some_of(workers)}" if workers else ""
        found.append(f"NaN or inf in {some_of(keys, 3)}{source}")
    if result.missing:
        found.append(f"missing worker {some_of(result.missing)}")
    elif result.status != "complete":
        found.append(f"missing {counted(result.expected - result.workers, 'worker')}")
    if result.conflicts:
        found.append(f"conflicting definitions of {some_of(result.conflicts, 3)}")
    errors = (field for field in result if field.endswith(":error") and is_derived(field, result))
    return found + [printable(str(result[field])) for field in errors]
