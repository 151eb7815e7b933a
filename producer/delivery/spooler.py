"""What takes the sender's place in an offline Producer."""

import math
import time
from collections.abc import Callable

from runfold.producer.delivery.outbox import Outbox
from runfold.producer.plan import Plan
from runfold.producer.threads import Courier

_WRITE_EVERY_S = 0.5  # Each write waits for the disk, which a whole cluster may share.


class Spooler(Courier):
    """Has the calls of `Sender`, and writes to the spool what that would send."""

    fault_since: float | None = None
    fault_at = -math.inf

    def __init__(self, plan: Plan, outbox: Outbox) -> None:
        super().__init__()
        self._heartbeat_s = plan.settings.heartbeat_s
        self._outbox = outbox

    def run(self, before_sending: Callable[[], None], on_progress: Callable[[], None]) -> None:
        """Until the close has been packed, or until `stop`. Closing the outbox writes the rest."""
        outbox, beat_due = self._outbox, 0.0
        outbox.arrivals.wait_for(lambda: outbox.last_put or outbox.complete)
        while not (outbox.complete or self._stopped):
            before_sending()
            seen = outbox.last_put
            outbox.spool_overdue(math.inf)
            if (now := time.monotonic()) >= beat_due:
                beat_due = now + self._heartbeat_s
                outbox.touch_spool()
            on_progress()
            pause_s = min(_WRITE_EVERY_S, self._heartbeat_s)
            if self._orders.wait_for(lambda: self._hurried, pause_s):
                self._hurried = False
                self._wait_for_packer(seen, pause_s)

    def _wait_for_packer(self, seen: int, timeout_s: float) -> None:
        """Whoever is in a hurry has just queued something."""
        outbox = self._outbox
        outbox.arrivals.wait_for(lambda: outbox.last_put > seen or outbox.complete, timeout_s)
