"""Deleting and renaming a run, in Redis and in its history."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, NamedTuple

from runfold.aggregator.store.run_store import Store
from runfold.aggregator.store.tiers import TierStore
from runfold.aggregator.store.whole_run import copy_keys, delete_keys, fence
from runfold.aggregator.tiers.standing import saved_mark, standing
from runfold.config.history import HistoryAddress
from runfold.config.redis.announced import announced_history
from runfold.config.redis.client import Server
from runfold.config.redis.faults import FAULTS
from runfold.config.settings import Settings
from runfold.core.stored.keys import RunKeys, runs_key
from runfold.core.stored.tiers import HistoryMark
from runfold.history.errors import Cause, HistoryError

if TYPE_CHECKING:
    from runfold.history.folder import History


class NameTakenError(ValueError):
    """There is a run of the new name already."""


class Removed(NamedTuple):
    """What `remove_run` has done."""

    keys: int
    kept: str | None = None  # A folder of that name, which holds another run than Redis did.


def remove_run(settings: Settings, run: str) -> Removed:
    if settings.files_address:
        opened(settings.files_address, settings).remove(run)
        return Removed(0)
    keys, kept = RunKeys(settings.prefix, run), None
    with Server(settings) as server, _fenced(server, keys) as store:
        history, mark = history_of(store, settings)
        if history and mark and is_anothers(history, run, mark):
            kept = history.run(run).where
        elif history:
            if mark and mark.serial:
                history.check()  # Or a disk that is not mounted would bring the run back later.
            history.remove(run)
        return Removed(delete_keys(server, keys), kept)


def rename_run(settings: Settings, old: str, new: str) -> None:
    if settings.files_address:
        opened(settings.files_address, settings).rename(old, new)
        return
    keys, new_keys = RunKeys(settings.prefix, old), RunKeys(settings.prefix, new)
    with Server(settings) as server, _fenced(server, keys) as store:
        listed = runs_key(settings.prefix)
        if server.client.zscore(listed, new) is not None:
            raise NameTakenError(new)
        history, mark = history_of(store, settings)
        moves_folder = history is not None and _has_folder_to_move(history, old, new, mark)
        try:
            delete_keys(server, new_keys)
            copy_keys(server, keys, new_keys)
            if history and moves_folder:
                history.rename(old, new)
        except BaseException:
            with suppress(*FAULTS):
                delete_keys(server, new_keys)
            raise
        if (asked_at := server.client.zscore(listed, old)) is not None:
            server.client.zadd(listed, {new: asked_at})
        delete_keys(server, keys)


def _has_folder_to_move(history: "History", old: str, new: str, mark: HistoryMark | None) -> bool:
    if history.has_run(new):
        is_own = mark and mark.line == saved_mark(history.run(new).manifest).line
        if is_own and not history.has_run(old):  # A try that was cut short has moved it.
            return False
        raise NameTakenError(new)
    if mark and mark.left_through >= 0:
        history.run(old).require(mark)
    return history.has_run(old) and not (mark and is_anothers(history, old, mark))


def is_anothers(history: "History", run: str, mark: HistoryMark) -> bool:
    try:
        standing(mark, history.run(run).manifest, "")
    except HistoryError as error:  # A damaged folder can still be deleted.
        return error.cause is Cause.TAKEN
    return False


def history_of(store: Store, settings: Settings) -> tuple["History | None", HistoryMark | None]:
    """With no mark if Redis has no state of the run."""
    tiers = TierStore(store)
    mark = tiers.mark()
    address = settings.history_address or (HistoryAddress.parse(mark.url) if mark else None)
    address = address or announced_history(store.server, settings.prefix)
    if mark is None and tiers.has_state():
        mark = HistoryMark("", is_apart=True)
    return opened(address, settings) if address else None, mark


def opened(address: HistoryAddress, settings: Settings) -> "History":
    from runfold.history.folder import History

    return History(address, settings.prefix)


@contextmanager
def _fenced(server: Server, keys: RunKeys) -> Iterator[Store]:
    try:
        yield fence(server, keys)
    except BaseException:
        with suppress(*FAULTS):
            fence(server, keys).release()
        raise
