"""For a launcher, which knows sooner than any heartbeat can tell that its workers have ended."""

from runfold.config.redis.client import Server
from runfold.config.settings import Settings
from runfold.core.stored.endings import COMMAND, end_bytes
from runfold.core.stored.keys import RunKeys
from runfold.producer.delivery.link import Link


def report_deaths(settings: Settings, run: str) -> None:
    """Tells the server which of a run's processes were killed on this machine."""
    with Server(settings) as server:
        Link(settings, RunKeys(settings.prefix, run), "", server).report_deaths()


def report_command(settings: Settings, run: str, launch: str, how: str, status: int) -> None:
    """Tells the server that the command behind a run has "failed", or was "stopped"."""
    with Server(settings) as server:
        link = Link(settings, RunKeys(settings.prefix, run), "", server)
        link.post("endings", COMMAND, end_bytes(how, launch, status))
