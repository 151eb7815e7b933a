"""Where an imported run is written: in a history or, on a server that has none, in Redis."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from runfold.aggregator import changes as change
from runfold.aggregator.importing.points import Integers
from runfold.aggregator.importing.results import PROCESS, ImportedRun
from runfold.aggregator.publish.results import notice
from runfold.aggregator.service.housekeeping import remove_run
from runfold.aggregator.store.commit import Commit
from runfold.aggregator.store.run_store import Store
from runfold.aggregator.store.tiers import TierStore
from runfold.aggregator.store.whole_run import fence
from runfold.aggregator.tiers.saver import described
from runfold.aggregator.tiers.standing import Hashes
from runfold.config.redis.announced import announced_history
from runfold.config.redis.client import Server
from runfold.config.settings import Settings
from runfold.core.stored.keys import GROUP, RunKeys, runs_key
from runfold.core.stored.records import RunState, Stack
from runfold.core.stored.tiers import LAYERS, MARK_FIELD
from runfold.history.errors import Cause, HistoryError
from runfold.history.folder import History
from runfold.history.manifest import Manifest
from runfold.history.names import RECORDS, RESULTS
from runfold.history.rows import Rows
from runfold.history.writing import Edit

ORIGIN_FIELD = b"imported"  # Of the run's `meta` hash: the files that it was read from.

_POINTS_IN_A_FILE, _POINTS_IN_A_COMMIT = 500_000, 5_000
_BESIDE_META = ("latest", "sources", "processes")
_OF_ONE_HOME = (b"commit", b"cursor", b"due", MARK_FIELD.encode())  # Fields of `meta`.


class Home(Protocol):
    """One run's place."""

    stored: Hashes | None  # Its small hashes, or None if there is no such run.
    is_logged_to: bool  # A worker has sent something to it.
    keeps_results: bool  # Otherwise `write` needs all the iterations.

    def write(self, run: ImportedRun, iterations: Integers, hashes: Hashes) -> None:
        """Replaces those iterations and the small hashes. If it is cut short, do it again."""


@contextmanager
def home_of(settings: Settings, name: str) -> Iterator[Home]:
    if settings.files_address:
        yield _InHistory(History(settings.files_address, settings.prefix), name)
        return
    with Server(settings) as server:
        live = _InRedis(server, RunKeys(settings.prefix, name))
        address = settings.history_address or announced_history(server, settings.prefix)
        saved = _InHistory(History(address, settings.prefix), name) if address else None
        # Readers find a history that is only announced no longer than its aggregator lives.
        if saved and not (settings.history_address or saved.stored):
            saved = None
        if live.stored is None:
            yield saved or live
        elif saved or MARK_FIELD.encode() in live.stored["meta"]:
            yield _InBoth(settings, name, live, saved)
        else:
            yield live


def _has_workers(hashes: Hashes) -> bool:
    return bool(hashes.get("beats") or hashes.get("processes", {}).keys() - {PROCESS.encode()})


class _InHistory:
    """A run that Redis does not have. An aggregator takes it up when a worker resumes it."""

    keeps_results = True

    def __init__(self, history: History, name: str) -> None:
        self._history, self._name = history, name
        self._found = history.run(name).manifest if history.has_run(name) else Manifest()
        hashes = {name: dict(fields) for name, fields in self._found.hashes.items()}
        self.stored = hashes if self._found.serial else None
        self.is_logged_to = _has_workers(hashes)

    def write(self, run: ImportedRun, iterations: Integers, hashes: Hashes) -> None:
        writer = self._history.writer(self._name)
        if writer.manifest != self._found:
            raise HistoryError(self._history.run(self._name).where, Cause.SUPERSEDED)
        with writer.undoing_on_failure():
            for page in run.pages(iterations, _POINTS_IN_A_FILE):
                records = Rows.of_records({s.iteration: {LAYERS: s.pack()} for s in page.stacks})
                edits = {RESULTS: page.rows, RECORDS: records}
                writer.stage({table: Edit(page.iterations, rows) for table, rows in edits.items()})
        writer.save({}, hashes=hashes, described=described(hashes))


class _InRedis:
    """A run that no history has."""

    keeps_results = True

    def __init__(self, server: Server, keys: RunKeys) -> None:
        self._server, self._keys = server, keys
        hashes = TierStore(Store(server, keys, lease_s=0)).small_hashes()
        is_listed = server.client.zscore(runs_key(keys.prefix), keys.run) is not None
        self.is_logged_to = _has_workers(hashes) or server.client.xlen(keys.snapshots) > 0
        self.stored = hashes if is_listed or hashes["meta"] or self.is_logged_to else None

    def write(self, run: ImportedRun, iterations: Integers, hashes: Hashes) -> None:
        keys = self._keys
        if not self._server.client.exists(keys.snapshots):  # Without one, a run has no lease.
            self._server.client.xgroup_create(keys.snapshots, GROUP, "0", mkstream=True)
        store = fence(self._server, keys)
        try:
            state = store.load_meta().state
            if self.stored is None:  # So that the next import knows a half-written run as its own.
                store.apply(Commit(keys), {ORIGIN_FIELD.decode(): b""})
            self._server.client.zadd(runs_key(keys.prefix), {keys.run: store.now()}, nx=True)
            for page in run.pages(iterations, _POINTS_IN_A_COMMIT):
                commit, results = Commit(keys), dict(page.rows.by_iteration().hashes())
                for stack in page.stacks:
                    commit.add(change.SaveResult(stack.iteration, results[stack.iteration], True))
                    commit.add(change.SaveStack(stack, False, {}))
                for iteration in set(page.iterations.tolist()) - results.keys():
                    commit.add(change.RemoveResult(iteration))
                    commit.add(change.SaveStack(Stack(iteration, []), False, {}))
                store.apply(commit, {})
            new = RunState.unpack(hashes["meta"][b"state"])
            new.notices = state.notices + 1
            by_key = {f"{keys.base}:{name}": hashes[name] for name in _BESIDE_META}
            by_key[keys.meta] = hashes["meta"] | {b"state": new.pack()}
            ending = (
                change.Restore(by_key, (), {keys.edits: hashes["edits"]}),
                notice(new.notices, "rewritten", 0, -1),
            )
            store.apply(Commit(keys, ending), {})
        finally:
            store.release()


class _InBoth:
    """A run that an aggregator has divided between the two. It is removed and written anew."""

    keeps_results = False

    def __init__(
        self, settings: Settings, name: str, live: _InRedis, saved: _InHistory | None
    ) -> None:
        self._settings, self._name = settings, name
        meta = (live.stored or {}).get("meta", {})
        self.stored: Hashes | None = (live.stored or {}) | {
            "meta": {field: data for field, data in meta.items() if field not in _OF_ONE_HOME}
        }
        self.is_logged_to = live.is_logged_to or bool(saved and saved.is_logged_to)

    def write(self, run: ImportedRun, iterations: Integers, hashes: Hashes) -> None:
        remove_run(self._settings, self._name)
        with home_of(self._settings, self._name) as home:
            if home.stored is not None:
                raise HistoryError(self._name, Cause.TAKEN)
            home.write(run, iterations, hashes)
