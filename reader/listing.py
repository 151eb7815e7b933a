"""All of a source's runs at once."""

from runfold.reader.sources.health import RunHealth
from runfold.reader.sources.interface import RunSource


def read_runs(source: RunSource) -> tuple[list[RunHealth], dict[str, str]]:
    """The runs, the most recently active first; and for any that can't be read, why not."""
    runs, unreadable = [], {}
    for name in source.run_names():
        try:
            runs.append(source.run(name).health())
        except ValueError as error:
            unreadable[name] = str(error)
    return sorted(runs, key=lambda run: run.active_s or 0), unreadable
