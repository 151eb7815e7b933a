"""`runfold sync`."""

import logging
import resource
from dataclasses import asdict, replace
from typing import Annotated

import typer
from rich.text import Text

from runfold.aggregator.service.daemon import Aggregator
from runfold.cli.connection import connected, server_name
from runfold.cli.display.format import (
    ALARM,
    GOOD,
    QUIET,
    cell,
    console,
    log_to_stderr,
    print_block,
    print_json,
    table,
    tell,
)
from runfold.cli.errors import CommandError
from runfold.cli.options import ConfigOption, JsonOption, UrlOption
from runfold.cli.signals import stoppable
from runfold.cli.spools import spool_paths
from runfold.config.settings import Settings, load_settings
from runfold.producer.delivery.follow import SpoolFollower
from runfold.producer.delivery.sync import sync as send_spools
from runfold.producer.delivery.upload import Synced
from runfold.reader.wording import counted

_OTHER_FILES = 64


def sync(
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on sending them as they grow, until stopped.")
    ] = False,
    url: UrlOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Send the spooled snapshots that workers have left, or are writing offline.

    A file whose snapshots were not all taken is kept, and the exit status is then 1.
    """
    settings, outcomes = load_settings(config, url=url), []
    if follow:
        with connected(url, config) as settings:
            outcomes = _follow(settings)
    elif paths := spool_paths(settings):  # Otherwise no server is needed, as after most jobs.
        _allow_open_files(len(paths))
        with connected(url, config) as settings:

            def aggregate(prefix: str, run: str) -> None:
                Aggregator(replace(settings, prefix=prefix), only_run=run).drain()

            outcomes = send_spools(settings, aggregate)
    if as_json:
        print_json([{**asdict(each), "files": list(map(str, each.files))} for each in outcomes])
    elif outcomes:
        rows = table("run", "sent", "already there", "file", right=("sent", "already there"))
        for each in outcomes:
            rows.add_row(
                cell(each.run or "?"), f"{each.sent:,}", f"{each.already_there:,}", _fate(each)
            )
        print_block(rows)
    else:
        console().print(cell(f"There are no spool files in {settings.spool_dir}."))
    if kept := sum(len(each.files) for each in outcomes if each.kept_because):
        raise CommandError(
            f"kept {counted(kept, 'spool file')} in {settings.spool_dir}\n"
            "mend the cause and sync again, or delete what you can do without"
        )


def _follow(settings: Settings) -> list[Synced]:
    log_to_stderr(logging.INFO)
    with stoppable() as stop, SpoolFollower(settings) as follower:
        tell(f"sending the spools in {settings.spool_dir} to {server_name(settings)}")
        is_last = False
        while True:
            _allow_open_files(len(spool_paths(settings)))
            follower.send_new()
            if is_last:
                return follower.outcomes()
            is_last = stop.wait(settings.heartbeat_s)


def _allow_open_files(count: int) -> None:
    """All the files are sent side by side, and a job may have more workers than the usual limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, count + _OTHER_FILES), hard))
    except (ValueError, OSError):
        raise CommandError(
            f"{count:,} spool files are more than this process may have open\n"
            f"raise `ulimit -n` to {count + _OTHER_FILES}, or move some away and sync them later"
        ) from None


def _fate(outcome: Synced) -> Text:
    names = ", ".join(path.name for path in outcome.files)
    if outcome.kept_because:
        return cell(f"kept {names}: {outcome.kept_because}", ALARM)
    if outcome.in_use:
        return cell(f"{names} is in use; its process will send it", QUIET)
    notes = [f"{names} stays until the next sync" if outcome.is_ongoing else "removed"]
    if outcome.torn_bytes:
        notes.append(f"a torn last record of {outcome.torn_bytes:,} bytes was lost")
    if outcome.meant_for:
        notes.append(f"it was meant for {outcome.meant_for}")
    return cell("; ".join(notes), GOOD)
