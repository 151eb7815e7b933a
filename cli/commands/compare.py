"""`runfold compare`."""

import math
from contextlib import closing
from dataclasses import asdict
from typing import Annotated

import typer

from runfold.cli.connection import reading
from runfold.cli.display.comparison import print_comparison
from runfold.cli.display.format import WARNING, print_json, tell
from runfold.cli.errors import CommandError, needless_flag
from runfold.cli.options import ConfigOption, GroupOption, JsonOption, TagsOption, UrlOption
from runfold.reader.comparing.choosing import EVERY_RUN, choose_runs
from runfold.reader.comparing.ranking import compare_runs
from runfold.reader.comparing.scores import Measure
from runfold.reader.sources.opening import open_source


def compare(
    key: Annotated[
        str, typer.Option("--key", "-k", metavar="KEY", help="The key or field to rank by.")
    ],
    patterns: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[PATTERN]...", help="The runs' names; * and ? are wildcards. Default: all."
        ),
    ] = None,
    is_max: Annotated[bool, typer.Option("--max", help="Higher is better.")] = False,
    is_min: Annotated[bool, typer.Option("--min", help="Lower is better.")] = False,
    group_by: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SETTING",
            help="Runs that agree in this setting are seeds of one group. Repeat for more.",
        ),
    ] = None,
    best: Annotated[
        bool, typer.Option("--best", help="Each run's best value, instead of its last.")
    ] = False,
    at: Annotated[
        float | None,
        typer.Option(metavar="X", help="Look no further than this iteration, or value of --x."),
    ] = None,
    x: Annotated[
        str | None,
        typer.Option("--x", metavar="KEY", help="What --at counts in, such as env_steps."),
    ] = None,
    only_finished: Annotated[
        bool,
        typer.Option("--only-finished", help="Leave unfinished and shorter runs out."),
    ] = False,
    group: GroupOption = None,
    tags: TagsOption = None,
    url: UrlOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Rank runs, or groups of seeds, by a key."""
    if is_max == is_min:
        raise CommandError("say which way is better\ngive either --max or --min", status=2)
    if x is not None and at is None:
        raise needless_flag("--x", without="--at")
    if at is not None and not (math.isfinite(at) and (at >= 0 or x is not None)):
        raise CommandError(f"--at is {at:g}, which no run can reach", status=2)
    measure, chosen = Measure(key, is_max, best, at, x), patterns or EVERY_RUN
    with reading(url, config) as settings, closing(open_source(settings)) as source:
        runs, unreadable = choose_runs(source, chosen, group, tags or (), best and at is None)
        for name, why in unreadable.items():
            tell(f"run {name!r} is left out: {why}", WARNING)
        comparison = compare_runs(source, runs, measure, group_by or (), only_finished)
    if as_json:
        print_json({**asdict(comparison), "unreadable": list(unreadable)})
    else:
        print_comparison(comparison, measure, bool(group_by), only_finished)
