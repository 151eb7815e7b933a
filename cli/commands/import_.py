"""`runfold import`."""

import stat
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from runfold.cli.connection import adding, server_name
from runfold.cli.display.format import ALARM, QUIET, cell, print_block, print_json, table, tell
from runfold.cli.errors import CommandError
from runfold.cli.options import ConfigOption, JsonOption, UrlOption
from runfold.config.extras import import_extra
from runfold.core.names import run_name
from runfold.reader.wording import counted, printable

if TYPE_CHECKING:
    from runfold.aggregator.importing.logdir import Imported


def import_(
    logdir: Annotated[
        str, typer.Argument(metavar="LOGDIR", help="A folder of TensorBoard logs, at any depth.")
    ],
    run: Annotated[
        str | None,
        typer.Option("--run", metavar="NAME", help="Name its run so, and those below NAME/FOLDER."),
    ] = None,
    url: UrlOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Make a run of each folder of TensorBoard event files.

    Importing again adds only what is new. If a run's name is taken, the exit status is 1.
    """
    from runfold.aggregator.importing.logdir import event_folders, import_folder, name_for

    try:
        base = None if run is None else run_name(run)
    except ValueError as error:
        raise CommandError(str(error), status=2) from None
    root = _folder(logdir)
    if not (folders := list(event_folders(root, _tell_of))):
        raise CommandError(f"there are no event files in {root}\ntheir names contain `tfevents`")
    for module in ("tensorboard", "google_crc32c"):  # Before anything is set up for the runs.
        import_extra(module, extra="tensorboard")
    outcomes = []
    with adding(url, config) as settings:
        for folder, files in folders:
            outcomes.append(import_folder(settings, name_for(folder, root, base), files))
            for warning in outcomes[-1].warnings:
                tell(printable(f"{folder}: {warning}"))
        place = server_name(settings)
    if as_json:
        print_json(list(map(asdict, outcomes)))
    else:
        _print(outcomes, place)
    if refused := sum(bool(each.refused) for each in outcomes):
        raise CommandError(
            f"{counted(refused, 'folder')} could not be imported\n"
            "choose other names with --run, or delete those runs with `runfold rm`"
        )


def _folder(logdir: str) -> Path:
    if "://" in logdir:
        raise CommandError("LOGDIR must be a folder on this machine\ncopy the logs here first")
    path = Path(logdir).expanduser()
    if not stat.S_ISDIR(path.stat().st_mode):
        raise CommandError(f"{path} is a file\nname the folder that it is in")
    return path


def _tell_of(error: OSError) -> None:
    tell(printable(f"{error.filename} can't be read: {error.strerror}"))


def _print(outcomes: "list[Imported]", place: str) -> None:
    rows = table("run", "points", "new", "from", right=("points", "new"))
    for each in outcomes:
        if each.refused:
            rows.add_row(cell(each.run), "", "", cell(f"{each.folder}: {each.refused}", ALARM))
        else:
            counts = f"{each.points:,}", f"{each.added:,}"
            rows.add_row(cell(each.run), *counts, cell(each.folder, QUIET))
    print_block(rows)
    if any(each.added for each in outcomes):
        tell(f"imported to {place}; see them with `runfold runs` or `runfold dashboard`")
