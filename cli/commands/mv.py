"""`runfold mv`."""

from contextlib import closing
from typing import Annotated

import typer

from runfold.aggregator.service.housekeeping import NameTakenError, rename_run
from runfold.cli.connection import changing, require_run, server_name
from runfold.cli.display.format import cell, console, print_json
from runfold.cli.errors import CommandError
from runfold.cli.options import ConfigOption, JsonOption, UrlOption
from runfold.core.names import run_name
from runfold.reader.sources.opening import open_source
from runfold.reader.wording import duration


def mv(
    old: Annotated[str, typer.Argument(metavar="OLD", help="The run's name.")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="Its new name.")],
    url: UrlOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Rename a run that is not live, with its history."""
    try:
        run_name(new)
    except ValueError as error:
        raise CommandError(str(error)) from None
    with changing(url, config) as settings, closing(open_source(settings)) as source:
        require_run(settings, old)
        heard_s = source.run(old).health().heard_s
        if heard_s is not None and heard_s < settings.silence_s:
            raise CommandError(
                f"run {old!r} has a worker that was live {duration(heard_s)} ago, "
                "and would go on under the old name\nstop its workers first"
            )
        try:
            rename_run(settings, old, new)
        except NameTakenError:
            raise CommandError(
                f"there is a run {new!r} on {server_name(settings)} already\n"
                "choose another name, or delete that run with `runfold rm`"
            ) from None
    if as_json:
        print_json({"run": new, "was": old})
    else:
        console().print(cell(f"Renamed run {old} to {new}."))
