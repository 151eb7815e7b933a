"""`runfold run`: a training command, with all that it needs around it."""

import logging
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from runfold.aggregator.local.server import IN_MEMORY, local_server
from runfold.aggregator.service.daemon import Aggregator
from runfold.cli.display.announcer import Announcer
from runfold.cli.display.format import WARNING, tell
from runfold.cli.display.keys import tell_unmatched
from runfold.cli.display.progress import JsonView, LinesView, LiveResults
from runfold.cli.errors import CommandError, fault_message
from runfold.cli.options import ConfigOption, KeysOption, UrlOption
from runfold.cli.signals import Stop, forwarding_signals
from runfold.cli.spools import spool_paths, spools_left
from runfold.config.redis.faults import FAULTS
from runfold.config.settings import DEFAULT_FILE, Settings, load_settings
from runfold.producer.delivery.deaths import report_command, report_deaths
from runfold.producer.standins.imports import MADE_UP_RUN, reach_children
from runfold.reader.following.launch import LaunchRuns
from runfold.reader.following.outages import Outages
from runfold.reader.patterns import Patterns
from runfold.reader.sources.health import RunHealth
from runfold.reader.sources.interface import RunSource
from runfold.reader.sources.opening import open_source
from runfold.reader.wording import counted, some_of

_LOOK_EVERY_S = 0.1
_NOT_FOUND, _NOT_EXECUTABLE = 127, 126  # As a shell has them.


def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", show_default=False)],
    name: Annotated[
        str | None,
        typer.Option("--run", metavar="NAME", help="Default: RUNFOLD_RUN, else a fresh name."),
    ] = None,
    keys: KeysOption = None,
    stand_in: Annotated[
        bool,
        typer.Option("--stand-in", help="Take what it logs to wandb or to a SummaryWriter."),
    ] = False,
    url: UrlOption = None,
    config: ConfigOption = None,
    as_json: Annotated[
        bool,
        typer.Option(
            "--json", help="Print each result as JSON. The command's stdout goes to stderr."
        ),
    ] = False,
) -> None:
    """Run a training command and show its results live.

    An aggregator runs beside it and, with no URL, a local server. The exit status is the command's.
    """
    settings = load_settings(config, url=url, run=name)
    name = settings.run or _fresh_name(command)
    logging.basicConfig(handlers=[_Teller()], format="%(message)s")
    with ExitStack() as stack:
        local = None if settings.url else stack.enter_context(local_server(settings.data_dir))
        if local:
            settings = local.put_in(settings)
        tell(f"run {name} on {settings.address}")
        if local and local.in_memory:
            tell(IN_MEMORY, WARNING)

        launch = settings.launch or os.urandom(8).hex()
        environment = _environment(settings, name, launch, config)
        if not settings.run:
            environment[MADE_UP_RUN] = name
        if stand_in:
            reach_children(environment)
        source = stack.enter_context(closing(open_source(settings)))
        aggregator = Aggregator(settings, only_run=name, launch=launch)
        patterns, earlier_spools = Patterns(keys or ()), spool_paths(settings)
        runs = _CommandRuns(source, aggregator, launch, name, patterns, as_json)
        runs.show()  # Marks where this launch's results begin.
        with aggregator:
            outcome = _supervise(command, environment, as_json, runs)
        healths = _drain(aggregator, settings, runs, launch, outcome)
        runs.show(is_last=True)
        tell_unmatched(patterns)
        if healths is not None:
            _sum_up(healths, runs.found.others, _same_server_flags(url, config, settings))
        _tell_of_spools(settings, runs.found.names, earlier_spools)
    raise typer.Exit(outcome.status)


class _Outcome(NamedTuple):
    """How the command has ended."""

    how: str  # "finished", "failed", or "stopped" on somebody's order.
    status: int


class _CommandRuns:
    """The run that the command was told to use, and any others that its script names."""

    def __init__(
        self,
        source: RunSource,
        aggregator: Aggregator,
        launch: str,
        name: str,
        patterns: Patterns,
        as_json: bool,
    ) -> None:
        self.source = source
        self.found = LaunchRuns(source, launch, name)
        self._aggregator = aggregator
        self._patterns, self._as_json = patterns, as_json
        self._began = time.time()
        self._outages = Outages(source, warns=False)  # The aggregator does.
        self._displays = [LiveResults(source.run(name), self._view(name, label=""))]
        self._announcers = [Announcer(source.run(name), launch, label="")]
        self._launch = launch

    def adopt_new(self, is_last: bool = False) -> None:
        """Has any run that is new served and shown."""
        # Not even wrong rights may end the wait for the command. The drain reports them.
        with suppress(*self.source.faults), self._outages.tolerated():
            self.found.look(is_last)
        for name in self.found.names[len(self._displays) :]:
            tell(f"the command logs to run {name}")
            self._aggregator.also_serve(name)
            view = self._view(name, label=name)
            self._displays.append(LiveResults(self.source.run(name), view, since=self._began))
            self._announcers.append(Announcer(self.source.run(name), self._launch, label=name))

    def show(self, is_last: bool = False) -> None:
        for display in self._displays:
            display.update(is_last)
        for announcer in self._announcers:
            announcer.update(is_last)

    def last_begun(self) -> str | None:
        """The run that the command's end concerns. In a sweep, the earlier ones had finished."""
        return next(filter(self.source.has_run, reversed(self.found.names)), None)

    def _view(self, name: str, label: str) -> JsonView | LinesView:
        return JsonView(self._patterns, name) if self._as_json else LinesView(self._patterns, label)


class _Teller(logging.Handler):
    """The aggregator's warnings, as lines of their own among the command's output."""

    def emit(self, record: logging.LogRecord) -> None:
        for line in self.format(record).removeprefix("runfold: ").splitlines():
            tell(line, WARNING)


def _supervise(
    command: Sequence[str], environment: dict[str, str], as_json: bool, runs: _CommandRuns
) -> _Outcome:
    def start() -> subprocess.Popen[bytes]:
        try:
            # It keeps the terminal and the process group, so prompts, colours and Ctrl-Z work.
            return subprocess.Popen(
                command, env=environment, stdout=sys.stderr if as_json else None, close_fds=False
            )
        except OSError as error:
            raise _cannot_start(command[0], error) from None

    with forwarding_signals(start, stop := Stop()) as child:
        while (status := child.poll()) is None:
            runs.adopt_new()
            runs.show()
            time.sleep(_LOOK_EVERY_S)
    status = status if status >= 0 else 128 - status
    if stop.is_asked() or status == 128 + signal.SIGINT:
        return _Outcome("stopped", status)
    return _Outcome("failed" if status else "finished", status)


def _cannot_start(program: str, error: OSError) -> CommandError:
    if program.endswith(".py") and " " not in program:
        remedy = f"name its interpreter: runfold run -- python {program}"
    elif " " in program.strip() and shutil.which(program.split()[0]):
        remedy = f"leave out the quotes: runfold run -- {program}"
    else:
        remedy = "the command goes last: runfold run -- python train.py"
    status = _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
    return CommandError(f"can't run {program!r}: {error.strerror}\n{remedy}", status=status)


def _fresh_name(command: Sequence[str]) -> str:
    script = next((Path(word).stem for word in command if word.endswith(".py")), "")
    stem = script if script.isascii() and script.replace("-", "_").isidentifier() else "run"
    return f"{stem[:40]}-{time.strftime('%m%d-%H%M')}-{os.urandom(2).hex()}"


def _environment(settings: Settings, name: str, launch: str, config: Path | None) -> dict[str, str]:
    assert settings.url is not None
    environment = {
        **os.environ,
        "RUNFOLD_URL": settings.url.get_secret_value(),
        "RUNFOLD_RUN": name,
        "RUNFOLD_LAUNCH": launch,
        "RUNFOLD_PREFIX": settings.prefix,
        "RUNFOLD_SPOOL_DIR": str(settings.spool_dir),
    }
    # By its full path, because training scripts change directory.
    file = (config or Path(os.environ.get("RUNFOLD_CONFIG") or DEFAULT_FILE)).expanduser()
    if file.is_file():
        environment["RUNFOLD_CONFIG"] = str(file.absolute())
    return environment


def _drain(
    aggregator: Aggregator, settings: Settings, runs: _CommandRuns, launch: str, outcome: _Outcome
) -> list[RunHealth] | None:
    try:
        runs.adopt_new(is_last=True)
        # Workers that crashed would otherwise count as live until their silence was noticed.
        for name in runs.found.names:
            report_deaths(settings, name)
        if outcome.how != "finished" and (last := runs.last_begun()) is not None:
            report_command(settings, last, launch, *outcome)
        aggregator.drain()
        return [runs.source.run(name).health() for name in runs.found.names]
    except Exception as error:  # Whatever it is, the exit status stays the command's.
        why = fault_message(settings, error) if isinstance(error, FAULTS) else str(error)
        tell(why.partition("\n")[0], WARNING)
        tell("`runfold aggregate --drain` publishes what is left, once that is mended", WARNING)
        return None


def _sum_up(healths: Sequence[RunHealth], others: Sequence[str], flags: str) -> None:
    for health in healths:
        if health.refused or health.lost:
            counts = f"{counted(health.refused, 'snapshot')} refused and {health.lost:,} lost"
            tell(f"{counts} in run {health.run}; `runfold status` says why", WARNING)
        if health.iterations:
            tell(f"run {health.run} has {counted(health.iterations, 'iteration')}")
    names = [health.run for health in healths if health.iterations]
    if not names:
        tell("no results; the command should make a runfold.Producer(), log and flush", WARNING)
        tell("if it logs to wandb or to a SummaryWriter, run it with --stand-in", WARNING)
        if others:
            remedy = "if the script passes launch=, leave that out or name its run with --run"
            tell(f"another launch wrote to {some_of(others)} meanwhile; {remedy}", WARNING)
    else:
        separator = "-- " if names[0].startswith("-") else ""
        which = "it" if len(names) == 1 else "one"
        tell(f"see {which} with: runfold show {flags}{separator}{shlex.quote(names[0])}")
        tell(f"or chart it: runfold dashboard {flags}".rstrip())


def _same_server_flags(url: str | None, config: Path | None, settings: Settings) -> str:
    """The flags with which another command finds this server. No password is among them."""
    flags = ["--config", str(config)] if config else []
    if url:
        is_bare = url.strip() == str(settings.address)
        flags += ["--url", str(settings.address) if is_bare else "URL"]
    return "".join(f"{shlex.quote(flag)} " for flag in flags)


def _tell_of_spools(settings: Settings, names: Sequence[str], earlier: Sequence[Path]) -> None:
    """With the server down no run was found, so any file that is new counts too."""
    spools = spools_left(settings)
    if count := sum(each.run in names or Path(each.path) not in earlier for each in spools):
        files = counted(count, "spool file")
        tell(
            f"snapshots that Redis did not take are in {files}; `runfold sync` sends them", WARNING
        )
