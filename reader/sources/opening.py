"""The one place that chooses which kind of source the settings mean."""

from contextlib import closing

from runfold.config.settings import Settings
from runfold.history.errors import HistoryError
from runfold.reader.sources.files.source import FileSource
from runfold.reader.sources.interface import RunSource
from runfold.reader.sources.joined.source import JoinedSource


def open_source(settings: Settings) -> RunSource:
    """Reaches nothing until it is first read, so it never fails."""
    if files := settings.files_address:
        return FileSource(files, settings)
    return JoinedSource(settings)


def or_local_history(settings: Settings, run: str | None) -> Settings:
    """With no URL and no server at the default address, the local history, if it has the run.

    For None, if it has any.
    """
    if settings.url is not None:
        return settings
    local = settings.reading_local_history()
    try:
        files = open_source(local)
        if not (files.run_names() if run is None else files.has_run(run)):
            return settings
    except HistoryError:  # It is only a fallback, and the server may well be there.
        return settings
    with closing(open_source(settings)) as source:
        try:
            source.check()
        except source.faults as fault:
            return local if source.may_pass(fault) else settings
    return settings
