"""Which server or history a command talks to, and whether it has the run that was asked for."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from runfold.aggregator.local.server import (
    begin_local_history,
    has_local_server,
    is_all_in_history,
    local_server,
)
from runfold.cli.display.format import tell
from runfold.cli.errors import CommandError, explaining_faults
from runfold.config.settings import DEFAULT_URL, Settings, load_settings
from runfold.core.names import run_name
from runfold.reader.sources.opening import open_source
from runfold.reader.wording import did_you_mean, printable

# The URLs of the local servers in use. Their ports mean nothing to the user, but their folders do.
_local_folders: dict[str, Path] = {}


@contextmanager
def connected(url: str | None, config: Path | None, **flags: Any) -> Iterator[Settings]:
    """The settings for a command, with a URL at which its server answers.

    With no URL set, that is the local server if there has been one, else the default address.
    """
    with _reached(load_settings(config, url=url, **flags)) as settings:
        yield settings


@contextmanager
def _reached(settings: Settings, *, may_be_down: bool = False) -> Iterator[Settings]:
    with ExitStack() as stack:
        if settings.url is None and has_local_server(settings.data_dir):
            local = stack.enter_context(local_server(settings.data_dir, needs_data=True))
            settings = local.put_in(settings)
            _local_folders[local.url] = settings.data_dir
        with explaining_faults(settings), closing(open_source(settings)) as source:
            try:
                source.check()
            except source.faults as fault:
                if not (may_be_down and source.may_pass(fault)):
                    raise
                tell(f"{source.explain(fault)}; going on, and trying again")
        with explaining_faults(settings, but=OSError):  # From here on, it may be a file's.
            yield settings


@contextmanager
def reading(
    url: str | None, config: Path | None, run: str | None = None, *, may_be_down: bool = False
) -> Iterator[Settings]:
    """As `connected`, for a command that reads a run, or all of them.

    It starts no local server for what that has left whole in its history. With `may_be_down`, a
    fault that waiting may mend is only a warning.
    """
    settings = load_settings(config, url=url)
    is_at_rest = settings.url is None and is_all_in_history(settings, run)
    chosen = _local_history(settings) if is_at_rest else settings
    with _reached(chosen, may_be_down=may_be_down) as reached:
        yield reached


@contextmanager
def following(url: str | None, config: Path | None, run: str) -> Iterator[Settings]:
    """As `reading`, but a run that is yet to begin is awaited where it will be live."""
    with reading(url, config, run) as settings:
        if not is_local_history(settings) or _absence(settings, run) is None:
            yield settings
            return
    with changing(url, config) as settings:
        yield settings


@contextmanager
def changing(url: str | None, config: Path | None) -> Iterator[Settings]:
    """As `connected`, for what changes runs or waits for them. The stand-in leaves only files."""
    settings = load_settings(config, url=url)
    is_at_rest = settings.url is None and is_all_in_history(settings, None)
    if is_at_rest and not has_local_server(settings.data_dir):
        settings = _local_history(settings)
    with _reached(settings) as reached:
        yield reached


@contextmanager
def adding(url: str | None, config: Path | None) -> Iterator[Settings]:
    """As `changing`, for what brings runs of its own. With no URL, they go to the local history."""
    settings = load_settings(config, url=url)
    if settings.url is None:
        begin_local_history(settings)
    with changing(url, config) as settings:
        yield settings


def is_local_history(settings: Settings) -> bool:
    """Whether these read files only because no URL was set and the local server was stopped."""
    return settings.files_address is not None and settings.place in _local_folders


def _local_history(settings: Settings) -> Settings:
    settings = settings.reading_local_history()
    _local_folders[settings.place] = settings.data_dir
    return settings


def server_name(settings: Settings) -> str:
    if settings.files_address:
        return printable(f"the history in {settings.place}")
    folder = _local_folders.get(settings.place)
    return printable(f"the local server in {folder}" if folder else settings.place)


def require_run(settings: Settings, run: str) -> None:
    """Raises CommandError, naming the near ones, if the server has no such run."""
    if absence := _absence(settings, run):
        raise CommandError(f"{absence.problem}\n{absence.remedy}")


def expect_run(settings: Settings, run: str) -> None:
    """Says so if the run has not begun, which may also mean that its name is mistyped."""
    if absence := _absence(settings, run):
        tell(f"{absence.problem}; waiting for it ({absence.remedy})")


class _Absence(NamedTuple):
    """That a run is not there, in words."""

    problem: str
    remedy: str


def _absence(settings: Settings, run: str) -> _Absence | None:
    """None if the run is there. Raises CommandError for a name or a run that can't be read."""
    with closing(open_source(settings)) as source:
        try:
            if source.has_run(run_name(run)):
                source.run(run).outline()
                return None
        except ValueError as error:
            raise CommandError(str(error)) from None
        names = source.run_names()
    if hint := did_you_mean(run, names):
        remedy = hint
    elif settings.place in _local_folders:
        remedy = f"`runfold runs` lists its runs; for another server, add --url {DEFAULT_URL}"
    else:
        remedy = "`runfold runs` lists its runs" if names else "it has no runs yet"
    return _Absence(f"there is no run {run!r} on {server_name(settings)}", remedy)
