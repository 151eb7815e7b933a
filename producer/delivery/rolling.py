"""An offline Producer's spool: a row of files, which `sync` reads and removes from another host.

File locks may not reach that host. So `sync` removes a file only once no more can come to it: a
later one exists, it ends in a close, or it has been untouched for `ABANDONED_S`.
"""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from runfold.core.limits import MIB
from runfold.producer.delivery.spool import ABANDONED_S, Label, Parcel, Spool

_FILES_AT_LIMIT = 16
_LARGEST_BYTES = 64 * MIB


class RollingSpool:
    """Appends to the newest file, and never reads."""

    def __init__(self, folder: Path, label: Label, limit_bytes: int) -> None:
        self._folder = folder
        self._label = replace(label, offline=True)
        self._full_bytes = min(limit_bytes // _FILES_AT_LIMIT, _LARGEST_BYTES)
        self._newest: Spool | None = None
        self._older: dict[Path, int] = {}  # With their sizes.
        self._touched_at = -math.inf  # By the wall clock, which also counts a machine's sleep.

    @property
    def size(self) -> int:
        return sum(self._older.values()) + (self._newest.size if self._newest else 0)

    def recount(self) -> None:
        """Forgets the files that `sync` has removed."""
        self._older = {path: size for path, size in self._older.items() if path.exists()}

    def append(self, parcels: Sequence[Parcel]) -> None:
        """Writes all the parcels or, raising OSError, none."""
        if (newest := self._trusted()) and newest.size < self._full_bytes:
            try:
                newest.append(parcels)
            except OSError:
                if newest.path.exists():
                    raise
            if newest.path.exists():  # Or it has been removed under us.
                self._touched_at = time.time()
                return
        self._roll(Spool.create(self._folder, self._label, parcels))

    def touch(self) -> None:
        """A heartbeat, which `sync --follow` passes on."""
        if newest := self._trusted():
            with suppress(OSError):
                newest.touch()
                self._touched_at = time.time()

    def close(self) -> None:
        if newest := self._newest:
            self._newest = None
            with suppress(OSError):
                newest.close()

    def _trusted(self) -> Spool | None:
        """None after a pause so long that `sync` may be about to remove the file."""
        return self._newest if time.time() < self._touched_at + ABANDONED_S / 2 else None

    def _roll(self, new: Spool) -> None:
        if self._newest:
            self._older[self._newest.path] = self._newest.size
        self.close()
        self.recount()
        # The label now has the process's beginning, which must outlast its first file.
        self._newest, self._label, self._touched_at = new, new.label, time.time()
