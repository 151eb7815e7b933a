"""What can go wrong with a server, as values that code can tell apart.

This is the only module that reads an error's text. It has to: through Sentinel, a Cluster or a
script, redis-py hands over the cause only as words inside another error.
"""

import os
import re
from enum import Enum

from redis import exceptions

from runfold.config.redis.address import Address

FAULTS = (exceptions.RedisError, exceptions.RedisClusterException, OSError)

# Errors from Sentinel quote each client's repr, which lists its arguments, passwords included.
_CLIENT_REPR = re.compile(r"<redis\..*>\)> - ", re.DOTALL)
_FILE_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")


class Fault(Enum):
    """A kind of fault. As text, it is the words that follow "Redis at URL"."""

    BAD_LOGIN = "refuses the user name or password"
    DENIED = "denies this user a command or key"
    OUT_OF_MEMORY = "is out of memory"
    TOO_MANY_CLIENTS = "has as many clients as its maxclients allows"
    PROTECTED = "is in protected mode, which keeps other machines out"
    LOADING = "is still loading its data"
    NO_REPLICA = "takes no writes without the replicas that min-replicas-to-write asks for"
    READ_ONLY = "is read-only"
    DISK_FAILING = "can't write to its disk"
    NO_SUCH_DATABASE = "has no such database"
    TLS_HANDSHAKE = "fails the TLS handshake"
    TIMEOUT = "does not answer"
    COMMAND_REFUSED = "refuses a command"
    UNREACHABLE = "can't be reached"

    def __str__(self) -> str:
        return self.value


# Each fault's error types, and the words that betray it inside another error. The first stands.
_SIGNS: tuple[tuple[Fault, tuple[type[BaseException], ...], str | None], ...] = (
    (
        Fault.BAD_LOGIN,
        (exceptions.AuthenticationError,),
        "invalid username-password|Authentication required",
    ),
    (Fault.TOO_MANY_CLIENTS, (), "max number of clients"),
    (Fault.PROTECTED, (), "running in protected mode"),
    (Fault.LOADING, (exceptions.BusyLoadingError,), "loading the dataset"),
    (Fault.NO_REPLICA, (), "Not enough good replicas"),
    (Fault.DENIED, (exceptions.NoPermissionError,), "ACL|can't run this"),
    (Fault.OUT_OF_MEMORY, (exceptions.OutOfMemoryError,), "maxmemory"),
    (Fault.READ_ONLY, (exceptions.ReadOnlyError,), "read only replica"),
    (Fault.DISK_FAILING, (), "MISCONF"),
    (Fault.NO_SUCH_DATABASE, (), "DB index is out of range"),
    (Fault.TLS_HANDSHAKE, (), r"\[SSL"),
    (Fault.TIMEOUT, (exceptions.TimeoutError, TimeoutError), None),
    (Fault.COMMAND_REFUSED, (exceptions.ResponseError,), None),
)


def fault_of(error: BaseException) -> Fault:
    for fault, types, words in _SIGNS:
        if isinstance(error, types) or (words and re.search(words, str(error))):
            return fault
    return Fault.UNREACHABLE


def explain(address: Address, error: BaseException) -> str:
    """One line with the server, the cause and the error's own words, and with no password."""
    words = _CLIENT_REPR.sub("", str(error)).partition("\n")[0]
    for name, value in address.options.items():
        if name.endswith("password") and value:  # A server may quote the command it refuses.
            words = words.replace(value, "***")
        elif name in _FILE_OPTIONS and not os.path.exists(value):
            words = f"{name} is {value}, which does not exist"
    words = words[:200].rstrip(".") or type(error).__name__
    return f"Redis at {address} {fault_of(error)} ({words})"
