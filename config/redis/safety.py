"""Asks a server which of its settings are hazards."""

from contextlib import suppress

from redis.exceptions import ResponseError

from runfold.config.redis.client import Server
from runfold.config.redis.hazards import Hazard, hazards


def unsafe_settings(server: Server) -> list[Hazard]:
    """Each once. It asks INFO, which managed servers allow more often than CONFIG."""
    found: list[Hazard] = []
    for node in server.primaries():
        with suppress(ResponseError):
            found += hazards(node.info())
    return list(dict.fromkeys(found))
