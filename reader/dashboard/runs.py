"""The runs on a server: a summary of each, and the views that are kept in memory."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from runfold.config.settings import Settings
from runfold.core.limits import MIB
from runfold.core.result import Result
from runfold.reader.comparing.summaries import settings_of
from runfold.reader.dashboard.columns import NONFINITE
from runfold.reader.dashboard.sweeps.cells import cell_of
from runfold.reader.dashboard.sweeps.listing import health_facts
from runfold.reader.dashboard.tiles import named
from runfold.reader.dashboard.view import RunView
from runfold.reader.findings.checkup import RECENT_S
from runfold.reader.findings.lookout import Lookout
from runfold.reader.sources.hashes import as_result
from runfold.reader.sources.interface import RunSource, StoredRun
from runfold.reader.sources.opening import open_source
from runfold.reader.sources.overview import Overview
from runfold.reader.wording import did_you_mean

_LISTED, _FEW = 100, 4
_CHIPS, _HINTS = 3, 8
_VIEWS, _CONNECTED_VIEWS = 5_000, 128
_VIEWS_BYTES = 1024 * MIB


@dataclass
class _KeptView:
    """A view that stays in memory between requests, which take turns at it."""

    view: RunView
    lock: threading.Lock = field(default_factory=threading.Lock)
    size_bytes: int = 0
    is_connected: bool = False


class RunDirectory:
    """All the runs, for the dashboard's threads.

    Reading one run's history does not hold up another's, nor the summaries.
    """

    def __init__(self, source: RunSource, settings: Settings) -> None:
        self._settings = settings
        self._source, self._source_lock = source, threading.Lock()
        # By the arguments of `view`, the least recently used first.
        self._views: dict[tuple[str, int | None, bool], _KeptView] = {}
        self._views_lock = threading.Lock()
        self._latest_nonfinite = lru_cache(2 * _LISTED)(self._read_latest_nonfinite)
        self._lookout = lru_cache(2 * _LISTED)(lambda run: Lookout(source.run(run)))

    def overview(self, chosen: Sequence[str]) -> dict[str, Any]:
        """All names, and summaries of the `chosen` runs, or else of the most recently active."""
        with self._reading() as source:
            names = source.run_names()
            unknown = set(chosen).difference(names)
            wanted = [run for run in chosen if run not in unknown] if chosen else names[:_LISTED]
            # A batch saves round trips, but brings all of `latest`, which may be very wide.
            batch = dict(source.overviews(wanted)) if len(wanted) > _FEW else {}
            summaries = [self._summary(source.run(r), not chosen, batch.get(r)) for r in wanted]
        hints = [(run, did_you_mean(run, names)) for run in sorted(unknown)[:_HINTS]]
        return {"server": source.place, "names": names, "runs": summaries, "hints": hints}

    def latest(self, chosen: Sequence[str]) -> dict[str, Result]:
        """Of the `chosen` runs, or else of all."""
        found = {}
        with self._reading() as source:
            names = [r for r in source.run_names() if not chosen or r in chosen]
            for name in names:
                with suppress(ValueError):  # One run in a later layout must not hide the others.
                    if (result := source.run(name).latest()) is not None:
                        found[name] = result
        return found

    @contextmanager
    def view(self, run: str, attempt: int | None = None, aside: bool = False) -> Iterator[RunView]:
        """The one `aside` is a second of that run, for work that its charts must not wait for."""
        with self._views_lock:
            # A source of its own, so that its fault or its long read touches no other view.
            kept = self._views.pop((run, attempt, aside), None) or _KeptView(
                RunView(open_source(self._settings).run(run, attempt))
            )
            self._views[run, attempt, aside] = kept
        with kept.lock:
            kept.is_connected = True
            try:
                yield kept.view
            except self._source.faults:
                kept.view.close()
                raise
            finally:
                kept.size_bytes = kept.view.size_bytes
                self._drop_oldest()

    def close(self) -> None:
        with self._views_lock:
            for kept in self._views.values():
                kept.view.close()
        self._source.close()

    def _drop_oldest(self) -> None:
        """A view that is dropped hangs up once the last request has let go of it."""
        with self._views_lock:
            size_bytes = sum(kept.size_bytes for kept in self._views.values())
            while len(self._views) > (1 if size_bytes > _VIEWS_BYTES else _VIEWS):
                size_bytes -= self._views.pop(next(iter(self._views))).size_bytes
            for kept in list(self._views.values())[:-_CONNECTED_VIEWS]:
                if kept.is_connected and kept.lock.acquire(blocking=False):
                    kept.view.close()
                    kept.is_connected = False
                    kept.lock.release()

    @contextmanager
    def _reading(self) -> Iterator[RunSource]:
        with self._source_lock:
            try:
                yield self._source
            except self._source.faults:
                self._source.close()
                raise

    def _read_latest_nonfinite(self, run: str, _version: str) -> Result | None:
        """`latest` with only the fields that name senders of NaNs. It is cached by version."""
        return self._source.run(run).latest(suffix=NONFINITE)

    def _summary(
        self, run: StoredRun, is_listed: bool, read: Overview | ValueError | None
    ) -> dict[str, Any]:
        try:
            if isinstance(read, ValueError):
                raise read
            health = read.health if read else run.health()
        except ValueError as error:  # One run in a later layout must not hide the others.
            return {"run": run.name, "error": str(error)}
        version = "" if read and is_listed else run.changes(since=None).version
        if read:
            latest = as_result(read.latest, lambda field: field.endswith(NONFINITE))
        else:
            latest = self._latest_nonfinite(run.name, version)
        # A chosen run's findings come with its workers, and a long list must not judge every run.
        is_judged = is_listed and (health.active_s is not None and health.active_s < RECENT_S)
        found = self._lookout(run.name).findings(health) if is_judged else []
        # A lone script's worker has a made-up name, which says nothing.
        is_lone = len(health.workers) == 1 and not health.workers[0].worker.isdecimal()
        chips = dict.fromkeys((each.kind, "" if is_lone else named(each)) for each in found)
        summary = {
            "run": run.name,
            **health_facts(health),
            "findings": [{"kind": kind, "who": who} for kind, who in list(chips)[:_CHIPS]],
            "version": version,
            "nonfinite": sorted(field.removesuffix(NONFINITE) for field in latest or ()),
            "partial": latest is not None and latest.status == "partial",
            "idle_s": None if latest is None else max(0, round(health.now - latest.time)),
        }
        if not is_listed:
            # As texts, since a browser would round a whole number past 2^53.
            settings = settings_of(read.config if read else run.config())
            summary["settings"] = [(name, cell_of(value).text) for name, value in settings]
            summary["record"] = (read.record if read else run.record()).as_dict()
        return summary
