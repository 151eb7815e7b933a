"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

UrlOption = Annotated[
    str | None,
    typer.Option(
        "--url",
        metavar="URL",
        help="The Redis server. To read a history, file://, s3:// or gs://.",
        show_default=False,
    ),
]
ConfigOption = Annotated[
    Path | None,
    typer.Option("--config", metavar="FILE", help="Settings, instead of ./runfold.toml."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="The run's name.")]
GroupOption = Annotated[
    str | None, typer.Option("--group", metavar="NAME", help="Only the runs in this group.")
]
TagsOption = Annotated[
    list[str] | None,
    typer.Option("--tag", metavar="TAG", help="Only the runs with this tag. Repeat for more."),
]
KeysOption = Annotated[
    list[str] | None,
    typer.Option(
        "--key",
        "-k",
        metavar="PATTERN",
        help="Only this key, field or group; * and ? are wildcards. Repeat for more.",
    ),
]
