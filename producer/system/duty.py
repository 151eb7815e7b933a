"""Which process on a host takes its readings, and the thread in which that one does."""

import math
import os
import socket
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from runfold.core.stacks import one_field
from runfold.core.stored.system import (
    READ_EVERY_S,
    Reading,
    pack_series,
    series_length,
    stored_series,
    thinned,
)
from runfold.producer.bulletins import Bulletins
from runfold.producer.plan import Plan
from runfold.producer.warner import Warner

if TYPE_CHECKING:
    from runfold.producer.system.sensors import Sensors

# Asks Redis for a host's duty, for some seconds, and whether to fetch its series. The answer is
# how much longer another process has the duty, which is 0 if none has, and the series.
Claim = Callable[[str, float, bool], tuple[float, bytes]]

_FIRST_AFTER_S = 1.0  # A script that is over at once imports nothing for this.
_FIRST_INTERVAL_S = 1.0  # For the rates of the first reading.
_GRACE_S = 5.0
_FORK_WAITS_S = 2.0

# A fork in the middle of an import would leave the child waiting on that module's lock for ever.
_importing = threading.Lock()


def _wait_for_import() -> None:
    if _importing.acquire(timeout=_FORK_WAITS_S):
        _importing.release()


def _forget_import() -> None:
    global _importing
    _importing = threading.Lock()


os.register_at_fork(before=_wait_for_import, after_in_child=_forget_import)


class HostDuty:
    """Every process of a host asks for the duty, and one gets it until it stops asking.

    Each reading has a thread of its own, since a driver or a file system may never answer.
    """

    def __init__(self, plan: Plan, bulletins: Bulletins, warn: Warner) -> None:
        self._host = one_field(socket.gethostname())
        self._length = series_length(plan.identity.world_size)
        self._heartbeat_s = plan.settings.heartbeat_s
        self._bulletins = bulletins
        self._warn = warn
        takes_part = plan.settings.watch and not plan.is_copy
        self._due = time.monotonic() + _FIRST_AFTER_S if takes_part else math.inf
        self._sensors: Sensors | None = None
        self._series: list[Reading] | None = None  # None while it is off duty.
        self._is_busy = False  # A reading is under way, or has failed. Another process takes over.

    def tend(self, claim: Claim) -> None:
        """For the sender's thread, once a heartbeat."""
        if self._is_busy or (now := time.monotonic()) < self._due:
            return
        # If it is this late, another process may have stood in meanwhile.
        needs_series = self._series is None or now > self._due + self._heartbeat_s + _GRACE_S / 2
        self._due = (now if needs_series else self._due) + READ_EVERY_S
        for_s = READ_EVERY_S + self._heartbeat_s + _GRACE_S
        taken_s, stored = claim(self._host, for_s, needs_series)
        if taken_s:
            self._due, self._series, self._sensors = now + taken_s, None, None
            return
        if needs_series:
            self._series = stored_series(stored) or self._series or []
        self._is_busy = True
        try:
            threading.Thread(target=self._read, name="runfold-system", daemon=True).start()
        except RuntimeError:  # Python is exiting, or is out of threads.
            self._is_busy = False

    def _read(self) -> None:
        try:
            if self._sensors is None:
                with _importing:
                    from runfold.producer.system.sensors import Sensors
                self._sensors = Sensors()
                time.sleep(_FIRST_INTERVAL_S)
            self._series = thinned([*(self._series or ()), self._sensors.read()], self._length)
            self._bulletins.post("hosts", self._host, pack_series(self._series))
        except Exception as error:
            self._warn("system", f"it takes no more system readings, after {error!r}")
        else:
            self._is_busy = False
