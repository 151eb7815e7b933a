"""Finds idle runs of which history has more than Redis, as after a restart from an old dump.

No worker asks for an aggregator for them, and readers trust Redis, so they would stay shorter.
"""

from collections.abc import Iterable

from runfold.aggregator.store.run_store import Store
from runfold.aggregator.store.tiers import TierStore
from runfold.aggregator.tiers.standing import Standing, standing
from runfold.config.redis.client import Server
from runfold.config.settings import Settings
from runfold.core.stored.keys import RunKeys
from runfold.history.errors import Cause, HistoryError


def outdated_runs(settings: Settings, runs: Iterable[str]) -> list[str]:
    """It reads a file of each run, so it belongs in a `job`."""
    from runfold.history.folder import History

    assert settings.history_address is not None
    history, found = History(settings.history_address, settings.prefix), []
    with Server(settings) as server:
        for run in runs:
            tiers = TierStore(Store(server, RunKeys(settings.prefix, run), settings.lease_s))
            if not (tiers.has_known_layout() and (mark := tiers.mark())):
                continue
            try:
                if standing(mark, history.run(run).manifest, "") is Standing.AHEAD:
                    found.append(run)
            except HistoryError as error:  # Whoever reads or saves the run reports it.
                if error.cause is Cause.UNREACHABLE:
                    break
    return found
