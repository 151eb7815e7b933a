"""The subcommands, and their errors turned into a line or two."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from runfold.aggregator.local.server import LocalServerError
from runfold.cli.commands.alert import alert
from runfold.cli.commands.dashboard import dashboard
from runfold.cli.commands.export import export
from runfold.cli.commands.mv import mv
from runfold.cli.commands.rm import rm
from runfold.cli.commands.run import run
from runfold.cli.commands.runs import runs
from runfold.cli.commands.serve import aggregate, up
from runfold.cli.commands.show import show
from runfold.cli.commands.status import status
from runfold.cli.commands.sync import sync
from runfold.cli.commands.tail import tail
from runfold.cli.display.format import without_credentials
from runfold.cli.errors import CommandError
from runfold.config.extras import MissingExtraError
from runfold.config.redis.faults import FAULTS, fault_of
from runfold.config.settings import SettingsError
from runfold.reader.wording import printable

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
# All that follows the training command's name is its own, with or without `--`.
app.command(context_settings={"allow_interspersed_args": False})(run)
for _command in (up, aggregate, runs, show, tail, status, dashboard, export, alert, sync, mv, rm):
    app.command()(_command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"runfold {version('runfold')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """One right number per iteration from many training workers, through Redis.

    To start: runfold run -- python train.py
    """


def dispatch(arguments: list[str]) -> int:
    """Runs one command line, and returns its exit status."""
    try:
        return app(arguments or ["--help"], prog_name="runfold", standalone_mode=False) or 0
    except typer.Abort:
        return 1
    except Exception as error:
        if (explained := _explained(error)) is None:
            raise
        lines = without_credentials(str(explained)).split("\n")
        print("runfold:", "\n".join(map(printable, lines)), file=sys.stderr)
        return explained.status


def _explained(error: Exception) -> CommandError | None:
    """None for a bug in runfold, which keeps its traceback."""
    if isinstance(error, CommandError):
        return error
    if isinstance(error, SettingsError | MissingExtraError | LocalServerError):
        return CommandError(str(error))
    if isinstance(error, OSError):
        where = f"{error.filename}: " if error.filename else ""
        return CommandError(where + (error.strerror or str(error)))
    if isinstance(error, FAULTS):
        return CommandError(f"Redis {fault_of(error)}\ncheck --url or RUNFOLD_URL")
    # A usage error. Its class is click's, or in later versions private to typer.
    if hasattr(error, "format_message"):
        command = getattr(getattr(error, "ctx", None), "command_path", "runfold")
        message = " ".join(error.format_message().split())  # It gives each choice a line.
        return CommandError(f"{message}\nsee `{command} --help`", status=2)
    return None
