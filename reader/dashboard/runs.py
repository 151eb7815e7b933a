"""The runs on a server: a summary of each, and the views that are kept in memory."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from runfold.config.redis.client import Server
from runfold.config.redis.faults import FAULTS
from runfold.config.settings import Settings
from runfold.core.limits import MIB
from runfold.core.result import Result
from runfold.core.stored.keys import RunKeys
from runfold.core.stored.text import parse
from runfold.reader.dashboard.columns import NONFINITE
from runfold.reader.dashboard.view import RunView
from runfold.reader.reader import _result
from runfold.reader.sources.redis.health import run_health, run_names

_LISTED = 100
_VIEWS = 16
_VIEWS_BYTES = 1024 * MIB


@dataclass
class _Kept:
    view: RunView
    lock: threading.Lock = field(default_factory=threading.Lock)
    size_bytes: int = 0


class Runs:
    """Thread-safe. Reading one run's history does not hold up another's, nor the summaries."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._server, self._server_lock = Server(settings), threading.Lock()
        self._views: dict[str, _Kept] = {}  # The least recently used first.
        self._views_lock = threading.Lock()
        self._nonfinite_keys = lru_cache(2 * _LISTED)(self._scan_nonfinite)

    def overview(self, chosen: Sequence[str]) -> dict[str, Any]:
        """All names, and summaries of the `chosen` runs, or else of the most recently active."""
        with self._connected() as server:
            names = run_names(server, self._settings)
            wanted = [run for run in chosen if run in names] if chosen else names[:_LISTED]
            summaries = [self._summary(server, run) for run in wanted]
        return {"server": str(self._settings.address), "names": names, "runs": summaries}

    def latest(self, chosen: Sequence[str]) -> dict[str, Result]:
        """Of the `chosen` runs, or else of all."""
        with self._connected() as server:
            names = [r for r in run_names(server, self._settings) if not chosen or r in chosen]
            keys = {run: RunKeys(self._settings.prefix, run).current.latest for run in names}
            found = {run: _result(server.client.hgetall(key)) for run, key in keys.items()}
        return {run: result for run, result in found.items() if result is not None}

    @contextmanager
    def view(self, run: str) -> Iterator[RunView]:
        with self._views_lock:
            kept = self._views.pop(run, None) or _Kept(RunView(self._settings, run))
            self._views[run] = kept
        with kept.lock:
            try:
                yield kept.view
            except FAULTS:
                kept.view.close()
                raise
            finally:
                kept.size_bytes = kept.view.size_bytes
                self._drop_oldest()

    def close(self) -> None:
        with self._views_lock:
            for kept in self._views.values():
                kept.view.close()
        self._server.close()

    def _drop_oldest(self) -> None:
        """A view that is dropped hangs up once the last request has let go of it."""
        with self._views_lock:
            for oldest in list(self._views)[:-1]:
                size_bytes = sum(kept.size_bytes for kept in self._views.values())
                if len(self._views) > _VIEWS or size_bytes > _VIEWS_BYTES:
                    del self._views[oldest]

    @contextmanager
    def _connected(self) -> Iterator[Server]:
        with self._server_lock:
            try:
                yield self._server
            except FAULTS:
                self._server.close()
                raise

    def _scan_nonfinite(self, latest: str, _version: str | None) -> list[str]:
        found = self._server.client.hscan_iter(latest, match=f"*{NONFINITE}", count=10_000)
        return sorted({name.decode().removesuffix(NONFINITE) for name, _ in found})

    def _summary(self, server: Server, run: str) -> dict[str, Any]:
        try:
            health = run_health(server, self._settings, run)
        except ValueError as error:  # One run in a later layout must not hide the others.
            return {"run": run, "error": str(error)}
        keys = RunKeys(self._settings.prefix, run)
        pipe = server.client.pipeline(transaction=False)
        pipe.hmget(keys.meta, [f"config:{n}" for n in range(health.attempt, -1, -1)])
        pipe.hmget(keys.current.latest, ":status", ":time").xrevrange(keys.notices, count=1)
        configs, (status, time), notices = pipe.execute()
        version = notices[0][0].decode() if notices else None  # It changes with the results.
        return {
            "run": run,
            "version": version,
            "nonfinite": self._nonfinite_keys(keys.current.latest, version),
            "config": parse(next(filter(None, configs), b"{}").decode()),
            "iteration": health.iteration,
            "attempt": health.attempt,
            "partial": status == b"partial",
            "idle_s": max(0, round(health.now - float(time))) if time else None,
            "workers": Counter(each.state for each in health.workers if not each.guest),
            "guests": sum(each.guest and each.state == "live" for each in health.workers),
            "world_size": health.world_size,
            "unserved": health.backlog if health.aggregator is None else 0,
            "refused": health.refused,
            "lost": health.lost,
        }
