"""The subcommands, and their errors turned into a line or two."""

import sys
from collections.abc import Sequence
from importlib import import_module, metadata
from typing import Annotated

import typer

from runfold.aggregator.local.server import LocalServerError
from runfold.cli.display.format import without_credentials
from runfold.cli.errors import CommandError
from runfold.config.extras import MissingExtraError
from runfold.config.redis.faults import FAULTS, fault_of
from runfold.config.settings import SettingsError
from runfold.reader.wording import NoMatchError, printable

# Each command's module in `commands/` and its function, in the order of the help.
_COMMANDS = {
    "run": "run.run",
    "up": "serve.up",
    "aggregate": "serve.aggregate",
    "runs": "runs.runs",
    "show": "show.show",
    "compare": "compare.compare",
    "tail": "tail.tail",
    "status": "status.status",
    "why": "why.why",
    "dashboard": "dashboard.dashboard",
    "export": "export.export",
    "alert": "alert.alert",
    "sync": "sync.sync",
    "import": "import_.import_",
    "edit": "edit.edit",
    "mv": "mv.mv",
    "rm": "rm.rm",
}


def app_for(arguments: Sequence[str]) -> typer.Typer:
    """With only the command that they name, if they name one, so that no other is imported."""
    app = typer.Typer(
        callback=_options,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in _COMMANDS.keys() & arguments[:1] or _COMMANDS:
        module, function = _COMMANDS[name].split(".")
        command = getattr(import_module(f"runfold.cli.commands.{module}"), function)
        # All that follows the training command's name is its own, with or without `--`.
        app.command(name, context_settings={"allow_interspersed_args": name != "run"})(command)
    return app


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"runfold {metadata.version('runfold')}")
        raise typer.Exit


def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """One right number per iteration from many training workers, through Redis.

    To start: runfold run -- python train.py
    """


def dispatch(app: typer.Typer, arguments: list[str]) -> int:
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
    if isinstance(error, SettingsError | MissingExtraError | LocalServerError | NoMatchError):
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
