"""The keys that all runs share: the list of runs, and the list of live aggregators."""

from collections.abc import Iterable
from contextlib import suppress

from runfold.config.redis.client import Script, Server
from runfold.core.names import run_name
from runfold.core.stored.keys import aggregators_key, runs_key
from runfold.core.stored.records import Presence

_PRESENCE = Script("runfold.aggregator.store", "presence")


class Registry:
    """What an aggregator needs to find its share of the runs under one prefix."""

    def __init__(self, server: Server, prefix: str) -> None:
        self._server = server
        self._runs = runs_key(prefix)
        self._aggregators = aggregators_key(prefix)

    def now(self) -> float:
        return self._server.time(self._aggregators)

    def aggregators(self) -> dict[str, Presence]:
        listed = self._server.client.hgetall(self._aggregators)
        return {name.decode(): Presence.unpack(data) for name, data in listed.items()}

    def enter(self, aggregator: str, presence: Presence, expired: Iterable[str]) -> None:
        self._server.call(_PRESENCE, [self._aggregators], [aggregator, presence.pack(), *expired])

    def leave(self, aggregator: str) -> None:
        self._server.client.hdel(self._aggregators, aggregator)

    def runs(self, since: float | str = "-inf") -> set[str]:
        """Those for which a worker has asked for an aggregator since then."""
        names = set()
        for member in self._server.client.zrangebyscore(self._runs, since, "+inf"):
            with suppress(ValueError):  # No Producer could have listed it.
                names.add(run_name(member.decode()))
        return names
