"""Sends the spool files that processes have left behind."""

import time
from collections.abc import Callable
from itertools import chain

from runfold.config.redis.client import Server
from runfold.config.settings import Settings
from runfold.producer.delivery.upload import (
    Synced,
    Upload,
    clock_offsets_s,
    folder_time,
    oldest_first,
    opened,
)

_VERDICT_WAIT_S = 10.0


def sync(settings: Settings, aggregate: Callable[[str, str], None]) -> list[Synced]:
    """Sends every file in `spool_dir`, and removes those whose snapshots were all taken.

    Only an aggregator can tell whether they were. For a run that has none, or whose aggregator is
    slow to say, `aggregate(prefix, run)` must process what is waiting. A run that fails keeps its
    files and stops no other; a server that can't be reached raises.
    """
    now = folder_time(settings.spool_dir)
    with Server(settings) as server, opened(settings.spool_dir) as (by_process, unopened):
        offsets = clock_offsets_s(server, settings, list(chain(*by_process.values())))
        uploads, parcels = [], []
        for name, spools in by_process.items():
            uploads.append(upload := Upload(settings, server, spools[0].label, offsets.get(name)))
            upload.take(spools)
            parcels.append(upload.parcels(spools, now))
        for upload, batch in oldest_first(parcels):
            with upload.noting_failure():
                upload.send(batch)
        for upload in uploads:
            if not upload.has_failed:
                with upload.noting_failure():
                    _settle(upload, aggregate)
    return unopened + [upload.outcome for upload in uploads]


def _settle(upload: Upload, aggregate: Callable[[str, str], None]) -> None:
    upload.link.announce()
    give_up_at = time.monotonic() + _VERDICT_WAIT_S
    reply = upload.ask()
    while upload.is_undecided(reply) and upload.link.will_be_served(reply):
        if time.monotonic() > give_up_at:
            break
        time.sleep(0.05)
        reply = upload.ask()
    if upload.is_undecided(reply):
        aggregate(upload.label.prefix, upload.label.run)
        if upload.is_undecided(upload.ask()):
            upload.outcome.kept_because = "no aggregator has accepted its snapshots"
            return
    upload.remove_accepted()
