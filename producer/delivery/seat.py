"""Whether a worker keeps its connection between sends, or leaves the room to others."""

import math
import time
from contextlib import suppress

from redis.exceptions import ResponseError

from runfold.config.redis.client import Server
from runfold.core.limits import WORKERS_SHARE_OF_CLIENTS

LOOK_EVERY_BEATS = 10
_BETWEEN_VISITS_S = 0.25  # Each connection that ends keeps a port of this host for a minute.


class Seat:
    """A worker stays connected only if it last found the server within the workers' share.

    All that stay were connected when the last of them looked, so they can't be more than that.
    """

    def __init__(self, server: Server, key: str, heartbeat_s: float) -> None:
        """`key` is any of the run's."""
        self._server = server
        self._key = key
        self._heartbeat_s = heartbeat_s
        self._is_kept = True
        self._look_at = -math.inf

    @property
    def between_visits_s(self) -> float:
        return 0.0 if self._is_kept else min(_BETWEEN_VISITS_S, self._heartbeat_s)

    def look_if_due(self) -> None:
        if (now := time.monotonic()) < self._look_at:
            return
        with suppress(ResponseError, KeyError):  # Some servers and users have no INFO.
            info = self._server.node(self._key).info("clients")
            share = WORKERS_SHARE_OF_CLIENTS * info["maxclients"]
            self._is_kept = info["connected_clients"] <= share
        self._look_at = now + LOOK_EVERY_BEATS * self._heartbeat_s

    def forget(self) -> None:
        """After a fault, the server may be another."""
        self._look_at = -math.inf

    def make_room(self) -> None:
        """Before a wait."""
        self._server.hang_up(but_for=self._key if self._is_kept else None)
