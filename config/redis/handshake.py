"""The first words on a new connection, where redis-py's own would hide a cause or fail.

A server that takes no more clients, or none from this host, says why and hangs up. A client hears
that only if it reads after its first write, since a second one fails with "Broken pipe". So here
each command of the greeting is sent alone, and there is always one.

Workers past their share of a server connect for each send, so one that has no room now may have
some in a moment. Nothing has run on a connection that was turned away, so it is safe to try again.
"""

import re
import time
from collections.abc import Callable
from typing import Any

from redis.cluster import RedisCluster
from redis.exceptions import RedisError, ResponseError

from runfold.config.redis.backoff import Backoff
from runfold.config.redis.faults import Fault, fault_of

_WAIT_FOR_ROOM = 0.2  # Of the connection's timeout.


def greet(connection: Any, name: str = "") -> None:
    def greeting(connection: Any) -> None:
        connection.on_connect()  # AUTH and SELECT, where they are needed.
        introduce(connection, name)

    _get_in(connection, greeting)


class Cluster(RedisCluster):
    """redis-py's client, which gives a `redis_connect_func` its turn only after its own words."""

    def on_connect(self, connection: Any) -> None:
        _get_in(connection, super().on_connect)


def introduce(connection: Any, name: str) -> None:
    """A user who may not send these goes without: a name is only a label in CLIENT LIST."""
    if name:
        connection.send_command("CLIENT", "SETNAME", re.sub("[^!-~]", "_", name))
    elif connection.username or connection.password or connection.db:
        return
    else:
        connection.send_command("PING")
    try:
        connection.read_response()
    except ResponseError as error:
        if fault_of(error) is Fault.PROTECTED:
            raise


def _get_in(connection: Any, greeting: Callable[[Any], None]) -> None:
    _skip_setinfo(connection)
    give_up_at = time.monotonic() + _WAIT_FOR_ROOM * connection.socket_timeout
    backoff = None
    while True:
        try:
            return greeting(connection)
        except RedisError as error:
            if fault_of(error) is not Fault.TOO_MANY_CLIENTS or time.monotonic() > give_up_at:
                raise
        connection.disconnect()
        backoff = backoff or Backoff(longest_s=0.2)
        time.sleep(backoff.next_s())
        connection._sock = connection._connect()  # `connect` would call this function again.


def _skip_setinfo(connection: Any) -> None:
    """redis-py would report its name and version in two writes. The attributes vary by release."""
    connection.driver_info = connection.lib_name = connection.lib_version = None
