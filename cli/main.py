"""The `runfold` command: its subcommands, and errors turned into a line or two."""

import sys
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from typing import Annotated, NoReturn

import typer

from runfold.cli.common import CommandError
from runfold.cli.format import printable
from runfold.config.extras import MissingExtraError
from runfold.config.settings import SettingsError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for name in ("tail", "dashboard", "export", "alert"):
    if find_spec(f"runfold.cli.{name}"):
        app.command()(getattr(import_module(f"runfold.cli.{name}"), name))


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
    """One right number per iteration from many training workers, through Redis."""


def main() -> None:
    try:
        app(prog_name="runfold")
    except (CommandError, SettingsError, MissingExtraError) as error:
        _fail(str(error))


def _fail(message: str) -> NoReturn:
    print("runfold:", "\n".join(map(printable, message.splitlines())), file=sys.stderr)
    sys.exit(1)
