"""A Redis server as a source of runs."""

from collections.abc import Iterator, Sequence

from runfold.config.history import HistoryAddress
from runfold.config.redis.announced import announced_history
from runfold.config.redis.client import Server
from runfold.config.redis.faults import FAULTS, Fault, fault_of
from runfold.config.settings import Settings
from runfold.core.stored.keys import RunKeys, runs_key
from runfold.reader.sources.health import ServiceHealth
from runfold.reader.sources.overview import Overview
from runfold.reader.sources.redis.health import service_health
from runfold.reader.sources.redis.overviews import read_overviews
from runfold.reader.sources.redis.run import LONGEST_WAIT_S, RedisRun


class RedisSource:
    """Redis's half of a `RunSource`. Its runs share its connections, so an idle one costs none."""

    faults = FAULTS

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._server = Server(settings)
        # For commands that block, whose replies come later than `timeout_s` allows for others.
        self._patient_server = Server(settings, extra_timeout_s=LONGEST_WAIT_S)

    def explain(self, fault: BaseException) -> str:
        return f"Redis at {self._server.address} {fault_of(fault)}"

    def may_pass(self, fault: BaseException) -> bool:
        return fault_of(fault) not in (Fault.BAD_LOGIN, Fault.DENIED)

    def check(self) -> None:
        self._server.client.exists(runs_key(self._settings.prefix))

    def run_names(self, within_s: float | None = None) -> list[str]:
        key = runs_key(self._settings.prefix)
        # Scores are whole seconds.
        since = "-inf" if within_s is None else int(self._server.time(key) - within_s)
        names = self._server.client.zrevrangebyscore(key, "+inf", since)
        return [name.decode(errors="replace") for name in names]

    def has_run(self, name: str) -> bool:
        return self._server.client.zscore(runs_key(self._settings.prefix), name) is not None

    def run(self, name: str) -> RedisRun:
        keys = RunKeys(self._settings.prefix, name)
        return RedisRun(self._server, self._patient_server, keys, self._settings.silence_s)

    def overviews(self, names: Sequence[str]) -> Iterator[tuple[str, Overview | ValueError]]:
        return read_overviews(self._server, self._settings, names)

    def announced_history(self) -> HistoryAddress | None:
        return announced_history(self._server, self._settings.prefix)

    def service_health(self) -> ServiceHealth:
        return service_health(self._server, self._settings)

    def close(self) -> None:
        self._server.close()
        self._patient_server.close()
