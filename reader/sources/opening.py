"""The one place that chooses which kind of source the settings mean."""

from runfold.config.settings import Settings
from runfold.reader.sources.interface import RunSource
from runfold.reader.sources.redis.source import RedisSource


def open_source(settings: Settings) -> RunSource:
    """Reaches nothing until it is first read, so it never fails."""
    return RedisSource(settings)
