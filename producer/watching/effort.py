"""Whether a thread computes or is blocked, which a stack that stands still does not tell."""

import math
import threading
import time

_BUSY_SHARE = 0.2  # Of a core. It may have to share one.


class Effort:
    """Of the thread that makes it, since asking for the clock of one that is gone can crash."""

    def __init__(self) -> None:
        clock_of = getattr(time, "pthread_getcpuclockid", None)  # macOS has only the process's.
        self._clock = clock_of(threading.get_ident()) if clock_of else time.CLOCK_PROCESS_CPUTIME_ID
        self._used_s, self._read_at = 0.0, -math.inf

    def has_been_busy(self) -> bool:
        """Since the last call. Any thread may ask."""
        used_s, read_at = self._used_s, self._read_at
        try:
            self._used_s, self._read_at = time.clock_gettime(self._clock), time.monotonic()
        except OSError:  # The thread has ended.
            return False
        return self._used_s - used_s > _BUSY_SHARE * (self._read_at - read_at)
