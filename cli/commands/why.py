"""`runfold why`."""

import gc
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Annotated

import typer

from runfold.cli.connection import reading, require_run
from runfold.cli.display.findings import finding_lines
from runfold.cli.display.format import GOOD, cell, console, print_json
from runfold.cli.options import ConfigOption, JsonOption, RunArgument, UrlOption
from runfold.reader.findings.finding import as_json as finding_json
from runfold.reader.findings.gathering import findings_of
from runfold.reader.sources.opening import open_source


def why(
    run: RunArgument,
    in_full: Annotated[
        bool, typer.Option("--all", help="Every finding in full, with the workers' stacks.")
    ] = False,
    url: UrlOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Say what is wrong with a run, root cause first.

    The exit status is 1 if there is a finding.
    """
    with reading(url, config, run) as settings, closing(open_source(settings)) as source:
        require_run(settings, run)
        with _collector_off():
            found = findings_of(source.run(run))
    if as_json:
        print_json({"run": run, "findings": [finding_json(each) for each in found]})
    else:
        out = console()
        for line in finding_lines(found, in_full):
            out.print(line, soft_wrap=True)
        if not found:
            out.print(cell(f"Nothing is found wrong with run {run!r}.", GOOD), soft_wrap=True)
    raise typer.Exit(1 if found else 0)


@contextmanager
def _collector_off() -> Iterator[None]:
    """It would take a third of the time, walking 10,000 workers' records again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
