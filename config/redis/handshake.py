"""The first words on a new connection, where redis-py's own would hide a cause or fail.

A server that takes no more clients, or none from this host, says why and hangs up. A client hears
that only if it reads after its first write, since a second one fails with "Broken pipe". So here
each command of the greeting is sent alone, and there is always one.
"""

import re
from typing import Any

from redis.cluster import RedisCluster
from redis.exceptions import ResponseError

from runfold.config.redis.faults import Fault, fault_of


def greet(connection: Any, name: str = "") -> None:
    _skip_setinfo(connection)
    connection.on_connect()  # AUTH and SELECT, where they are needed.
    introduce(connection, name)


class Cluster(RedisCluster):
    """redis-py's client, which gives a `redis_connect_func` its turn only after its own words."""

    def on_connect(self, connection: Any) -> None:
        _skip_setinfo(connection)
        super().on_connect(connection)  # type: ignore[no-untyped-call]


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


def _skip_setinfo(connection: Any) -> None:
    """redis-py would report its name and version in two writes. The attributes vary by release."""
    connection.driver_info = connection.lib_name = connection.lib_version = None
