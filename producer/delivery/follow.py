"""Sends spool files as they grow, and passes on that their processes are alive.

It stores nothing. Redis knows how far each process's snapshots have come, so after any fault, as
after a restart, it reads that process's files from their start and skips what is there.
"""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Self

from runfold.config.redis.client import Server
from runfold.config.redis.faults import FAULTS, Fault, fault_of
from runfold.config.settings import Settings
from runfold.producer.delivery.link import Reply
from runfold.producer.delivery.spool import Spool
from runfold.producer.delivery.upload import (
    Synced,
    Upload,
    clock_offsets_s,
    folder_time,
    oldest_first,
    opened,
)

_WARN_EVERY_S = 600.0
_UNSERVED_ROUNDS = 5  # Lets an aggregator that started at the same time come up.

log = logging.getLogger("runfold")


class SpoolFollower:
    """Call `send_new` about once a heartbeat."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._server = Server(settings)
        self._uploads: dict[str, Upload] = {}  # By process, as are the next two.
        self._touched: dict[str, float] = {}
        self._sent: dict[str, int] = {}  # By the uploads that a fault has ended.
        self._done: list[Synced] = []
        self._unopened: list[Synced] = []
        self._unserved_rounds = 0
        self._quiet_until: dict[str, float] = {}  # By warning.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._server.close()

    def outcomes(self) -> list[Synced]:
        return [*self._done, *self._unopened, *(each.outcome for each in self._uploads.values())]

    def send_new(self) -> None:
        """Outlasts any fault of the server's that waiting may mend."""
        for name in [name for name, upload in self._uploads.items() if upload.has_failed]:
            self._sent[name] = self._uploads.pop(name).outcome.sent
        now = folder_time(self._settings.spool_dir)
        # Opened anew each time, which is what makes NFS show another host's writes.
        with opened(self._settings.spool_dir) as (by_process, self._unopened):
            try:
                self._send(by_process, now)
            except FAULTS as error:
                if fault_of(error) is Fault.BAD_LOGIN:
                    raise
                why = self._server.explain(error)
                self._warn(f"{why}; trying again")
                self._server.close()
                for upload in self._uploads.values():
                    upload.fail(why)
                return
        for each in self.outcomes():
            if each.kept_because:
                self._warn(f"keeping {each.files[0].name}: {each.kept_because}")

    def _send(self, by_process: Mapping[str, Sequence[Spool]], now: float) -> None:
        self._meet(by_process)
        beating, parcels = [], []
        for name, spools in by_process.items():
            (upload := self._uploads[name]).take(spools)
            if self._is_alive(upload, spools, now):
                beating.append(upload)
            parcels.append(upload.parcels(spools, now))
        # Heartbeats go first, or one rank's snapshot could be published without the others'.
        replies, beat_at = self._beat(beating), time.monotonic()
        for upload, batch in oldest_first(parcels):
            if time.monotonic() > beat_at + self._settings.heartbeat_s:
                replies, beat_at = self._beat(beating), time.monotonic()
            with upload.noting_failure():
                upload.send(batch)
        for upload in self._uploads.values():
            if upload.has_file_to_remove and not upload.has_failed:
                with upload.noting_failure():
                    replies[upload] = upload.ask()
                    upload.remove_accepted()
        self._ask_for_aggregators(replies)

    def _meet(self, by_process: Mapping[str, Sequence[Spool]]) -> None:
        """Begins an upload for each process that is new, and ends those that have no file left."""
        for name in self._uploads.keys() - by_process.keys():
            self._done.append(outcome := self._uploads.pop(name).outcome)
            self._touched.pop(name, None)
            log.info("run %r: sent %d snapshots of process %s", outcome.run, outcome.sent, name)
        if not (new := by_process.keys() - self._uploads.keys()):
            return
        offsets = clock_offsets_s(self._server, self._settings, list(chain(*by_process.values())))
        for name in sorted(new):
            label, offset_s = by_process[name][0].label, offsets.get(name)
            upload = Upload(self._settings, self._server, label, offset_s, is_following=True)
            self._uploads[name] = upload
            if name not in self._sent:
                log.info("run %r: following process %s", upload.label.run, name)
            upload.outcome.sent = self._sent.pop(name, 0)
            with upload.noting_failure():
                upload.skip_what_is_there()

    def _is_alive(self, upload: Upload, spools: Sequence[Spool], now: float) -> bool:
        """Whether it has touched its spool since the last look, or at the first one, lately."""
        touched, name = spools[-1].touched, upload.label.process
        before, self._touched[name] = self._touched.get(name), touched
        if before is None:
            return now < touched + self._settings.silence_s or upload.has_news(spools)
        return touched != before or upload.has_news(spools)

    def _beat(self, uploads: Sequence[Upload]) -> dict[Upload, Reply]:
        replies = {}
        for upload in uploads:
            if not (upload.has_failed or upload.has_closed):
                with upload.noting_failure():
                    replies[upload] = upload.ask(is_alive=True)
        return replies

    def _ask_for_aggregators(self, replies: Mapping[Upload, Reply]) -> None:
        waiting = (each for each in replies.items() if not each[1].served)
        unserved = {(each.label.prefix, each.label.run): (each, reply) for each, reply in waiting}
        hopeless = []
        for (_, run), (upload, reply) in unserved.items():
            upload.link.announce()
            hopeless += [] if upload.link.will_be_served(reply) else [run]
        self._unserved_rounds = self._unserved_rounds + 1 if hopeless else 0
        for run in hopeless if self._unserved_rounds > _UNSERVED_ROUNDS else ():
            self._warn(f"no aggregator is serving run {run!r}; start `runfold aggregate`")

    def _warn(self, text: str) -> None:
        if time.monotonic() >= self._quiet_until.get(text, -math.inf):
            self._quiet_until[text] = time.monotonic() + _WARN_EVERY_S
            log.warning("%s", text)
