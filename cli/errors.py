"""Errors that end a command with a line or two, and no traceback."""

from collections.abc import Iterator
from contextlib import contextmanager

from runfold.config.redis.faults import FAULTS, Fault, explain, fault_of
from runfold.config.settings import Settings
from runfold.history.errors import HistoryError

_REMEDIES = {
    Fault.UNREACHABLE: "check --url or RUNFOLD_URL, or start a local server with `runfold up`",
    Fault.TIMEOUT: "check --url or RUNFOLD_URL, or raise RUNFOLD_TIMEOUT_S",
    Fault.BAD_LOGIN: "put them in the URL: redis://USER:PASSWORD@HOST:PORT",
    Fault.DENIED: "give the user the rights listed in docs/servers.md",
    Fault.OUT_OF_MEMORY: "raise maxmemory, or delete a run with `runfold rm`",
    Fault.TOO_MANY_CLIENTS: "raise maxclients above the number of workers, runs and readers",
    Fault.PROTECTED: "give the server a password, and put it in the URL",
    Fault.LOADING: "try again when it has finished",
    Fault.NO_REPLICA: "bring a replica back, or lower min-replicas-to-write",
    Fault.TLS_HANDSHAKE: "name its CA at the end of the URL: ?ssl_ca_certs=FILE",
    Fault.NO_SUCH_DATABASE: "check the number at the end of the URL",
    Fault.READ_ONLY: "name the primary in --url or RUNFOLD_URL",
    Fault.DISK_FAILING: "free some space on the server's disk",
}


class CommandError(Exception):
    """Ends a command with one or two lines: what is wrong, and the remedy."""

    def __init__(self, message: str, *, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


def needless_flag(flag: str, *, without: str) -> CommandError:
    """For a flag that shows that the user expects something that would not happen."""
    return CommandError(
        f"{flag} does nothing without {without}\nadd that, or leave it out", status=2
    )


@contextmanager
def explaining_faults(settings: Settings, but: type[Exception] | tuple[()] = ()) -> Iterator[None]:
    """Turns a fault of Redis or of a history into a CommandError."""
    try:
        yield
    except but:
        raise
    except FAULTS as error:
        raise CommandError(fault_message(settings, error)) from None


def fault_message(settings: Settings, error: BaseException) -> str:
    if isinstance(error, HistoryError):
        return str(error)
    remedy = _REMEDIES.get(fault_of(error), "check that it is Redis 7 or later, or Valkey")
    return f"{explain(settings.address, error)}\n{remedy}"
