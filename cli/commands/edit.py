"""`runfold edit`."""

import time
from contextlib import closing
from typing import Annotated

import typer

from runfold.aggregator.service.editing import edit_run
from runfold.cli.connection import changing, require_run
from runfold.cli.display.format import WARNING, cell, console, print_block, print_json, tell
from runfold.cli.display.record import labels_table
from runfold.cli.errors import CommandError
from runfold.cli.options import ConfigOption, JsonOption, RunArgument, UrlOption
from runfold.core.stored.run_record import checked_group, checked_notes, checked_tags, edits_of
from runfold.reader.comparing.choosing import is_pattern, no_match
from runfold.reader.sources.opening import open_source


def edit(
    run: RunArgument,
    group: Annotated[
        str | None, typer.Option(metavar="NAME", help="Its group; '' for none.")
    ] = None,
    tag: Annotated[
        list[str] | None, typer.Option("--tag", metavar="TAG", help="Add a tag. Repeat for more.")
    ] = None,
    untag: Annotated[
        list[str] | None, typer.Option(metavar="TAG", help="Remove a tag. Repeat for more.")
    ] = None,
    notes: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Its notes; '' for none.")
    ] = None,
    url: UrlOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Change a run's group, tags or notes."""
    try:
        added, removed = checked_tags(tag or ()), checked_tags(untag or ())
        group = group and group.strip() and checked_group(group)
        notes = notes and checked_notes(notes)
    except ValueError as error:
        raise CommandError(str(error), status=2) from None
    if group is None and notes is None and not (added or removed):
        raise CommandError("nothing to change\ngive --group, --tag, --untag or --notes", status=2)
    if both := sorted(set(added) & set(removed)):
        raise CommandError(f"the tag {both[0]!r} is given to both --tag and --untag", status=2)
    with changing(url, config) as settings, closing(open_source(settings)) as source:
        if is_pattern(run) and not source.has_run(run):
            problem = f"edit takes one run's name, and {run!r} is a pattern"
            raise CommandError(f"{problem}\n`runfold runs PATTERN` lists their names", status=2)
        require_run(settings, run)
        present = source.run(run).record().tags
        for each in removed:
            if each not in present:
                raise no_match(f"run {run!r} has no tag {each!r}", each, present, "tags")
        try:
            checked_tags([each for each in (*present, *added) if each not in removed])
        except ValueError as error:
            raise CommandError(str(error)) from None
        tags = dict.fromkeys(added, True) | dict.fromkeys(removed, False)
        if fault := edit_run(settings, run, edits_of(time.time(), group, notes, tags)):
            tell(f"{fault}; its history gets the change from an aggregator", WARNING)
        record = source.run(run).record()
    if as_json:
        print_json({"run": run, **record.as_dict()})
    else:
        console().print(cell(f"Edited run {run}."))
        print_block(labels_table(record) or "It has no group, tags or notes.")
