"""A user's edits of a run's record, written to Redis and to history.

Both get them at once, since a reader may have only one of the two, and no aggregator may be there
to carry them over. If one is missed, an aggregator brings it up to date: the later edit stands.
"""

from typing import TYPE_CHECKING

from runfold.aggregator.service.housekeeping import history_of, is_anothers, opened
from runfold.aggregator.store.run_store import Store
from runfold.aggregator.store.tiers import TierStore
from runfold.config.redis.client import Server
from runfold.config.settings import Settings
from runfold.core.stored.keys import RunKeys, runs_key
from runfold.core.stored.run_record import RECORD_FIELD, Edits, RunRecord
from runfold.history.errors import Cause, HistoryError

if TYPE_CHECKING:
    from runfold.history.folder import History

_TRIES = 5


def edit_run(settings: Settings, run: str, edits: Edits) -> HistoryError | None:
    """Returns what kept the edits from a history, if Redis has them."""
    if settings.files_address:
        _edit_folder(opened(settings.files_address, settings), run, edits)
        return None
    with Server(settings) as server:
        store = Store(server, RunKeys(settings.prefix, run), settings.lease_s)
        history, mark = history_of(store, settings)
        is_listed = server.client.zscore(runs_key(settings.prefix), run) is not None
        if is_listed:
            TierStore(store).add_edits(edits)
    try:
        if history and history.has_run(run) and not (mark and is_anothers(history, run, mark)):
            _edit_folder(history, run, edits)
    except HistoryError as error:
        if not is_listed:
            raise
        return error
    return None


def _edit_folder(history: "History", run: str, edits: Edits) -> None:
    """It takes the folder from the run's aggregator, which takes it back at its next save."""
    for tries_left in reversed(range(_TRIES)):
        try:
            writer = history.writer(run)
            before = writer.manifest
            hashes = {**before.hashes, "edits": {**before.hashes.get("edits", {}), **edits}}
            stored = hashes.get("meta", {}).get(RECORD_FIELD.encode())
            record = RunRecord.load(stored, hashes["edits"]).as_dict()
            described = {**before.described, "record": record}
            # With a later time, the heartbeats in it would look overdue.
            writer.save({}, hashes=hashes, described=described, saved_at=before.saved_at)
            return
        except HistoryError as error:
            if error.cause is not Cause.SUPERSEDED or not tries_left:
                raise
