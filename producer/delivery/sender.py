"""The one thread of a Producer that touches the network."""

import math
import time
from collections.abc import Callable
from contextlib import suppress

from redis.exceptions import ResponseError

from runfold.config.redis.backoff import Backoff
from runfold.config.redis.client import Server
from runfold.config.redis.faults import FAULTS, Fault, fault_of
from runfold.core.stored.keys import RunKeys
from runfold.producer.bulletins import Bulletins
from runfold.producer.delivery.link import Link, Origin, Reply
from runfold.producer.delivery.outbox import Outbox
from runfold.producer.delivery.seat import Seat
from runfold.producer.delivery.spool import Parcel
from runfold.producer.plan import Plan
from runfold.producer.system.duty import HostDuty
from runfold.producer.threads import Courier
from runfold.producer.warner import Warner

_UNSERVED_BEATS = 3  # Lets an aggregator that started with the job come up.
_VERDICT_WAIT_S = 1.0  # How long a close waits to hear whether anything was refused.


class Sender(Courier):
    """Sends the outbox's parcels and heartbeats, and tries again after any fault."""

    def __init__(self, plan: Plan, outbox: Outbox, bulletins: Bulletins, warn: Warner) -> None:
        super().__init__()
        settings, keys = plan.settings, RunKeys(plan.settings.prefix, plan.run)
        self.fault_since: float | None = None  # When the present outage began.
        self.fault_at = -math.inf  # When the last failed attempt began.
        self._settings = settings
        self._identity = plan.identity
        self._outbox = outbox
        self._bulletins = bulletins
        self._duty = HostDuty(plan, bulletins, warn)
        self._warn = warn
        self._server = Server(settings)
        self._link = Link(settings, keys, plan.identity.process, self._server)
        self._seat = Seat(self._server, keys.snapshots, settings.heartbeat_s)
        self._introduced = False
        self._beat_due = self._look_due = 0.0
        self._unserved_beats = 0

    def run(self, before_sending: Callable[[], None], on_progress: Callable[[], None]) -> None:
        """Sends until Redis has the close, or until `stop`."""
        backoff, outbox = Backoff(), self._outbox
        outbox.arrivals.wait_for(lambda: outbox.last_put or outbox.complete)
        with self._server:
            while outbox.last_put and not self._stopped:  # A copy may close without having joined.
                last, seen = outbox.complete, outbox.last_put
                needed, parcels = outbox.next_batch()
                began = time.monotonic()
                if not parcels and not last and began < self._beat_due:
                    self._wait_for_parcel_after(seen, self._beat_due - began)
                    continue
                try:
                    before_sending()
                    if parcels or not last:
                        self._exchange(needed, parcels, "closed" if last else "live")
                    elif self._finish():
                        return
                # redis-py lets more than its own errors out when a connection breaks.
                except Exception as error:
                    self._note_fault(error, began)
                    pause_s = backoff.next_s()
                else:
                    self.fault_since = None
                    backoff.reset()
                    has_more = outbox.acknowledged < seen or outbox.complete
                    pause_s = 0.0 if has_more else self._seat.between_visits_s
                self._seat.make_room()
                on_progress()
                if pause_s:
                    self._orders.wait_for(lambda: self._hurried, pause_s)
                    self._hurried = False

    def post_once_more(self) -> None:
        """Once `run` has returned."""
        with suppress(Exception), self._server:
            self._post_bulletins()

    def _wait_for_parcel_after(self, seq: int, timeout_s: float) -> None:
        outbox = self._outbox
        outbox.arrivals.wait_for(lambda: outbox.last_put > seq or outbox.complete, timeout_s)

    def _exchange(self, needed: int, parcels: list[Parcel], origin: Origin) -> Reply:
        if not self._introduced:
            self._link.announce()
            if self._identity.lone:
                with suppress(ResponseError):  # A full server; the append below says so.
                    self._link.report_deaths()
            self._introduced = True
        self._post_bulletins()  # First, so that whoever sees a close can see why it came.
        reply = self._link.append(needed, parcels, origin)
        self._outbox.rewind(reply.before)
        if reply.before >= needed:
            self._outbox.acknowledge(reply.mark)
        now = time.monotonic()
        self._beat_due = now + self._settings.heartbeat_s
        if now >= self._look_due:
            self._look_due = self._beat_due
            self._look_around(reply)
            if origin == "live":
                with suppress(ResponseError):  # Snapshots may get through where this does not.
                    self._duty.tend(self._link.claim_host)
        self._seat.look_if_due()
        return reply

    def _post_bulletins(self) -> None:
        for bulletin in self._bulletins.unsent():
            try:
                self._link.post(*bulletin)
            except ResponseError as error:  # Snapshots may get through where this does not.
                if fault_of(error) is Fault.DENIED:
                    self._warn("reports", "Redis denies its reports, so `runfold why` knows less")

    def _look_around(self, reply: Reply) -> None:
        """Once a heartbeat: passes on what the aggregator says, and asks for one if need be."""
        self._pass_on_warnings(reply)
        if not reply.served:
            self._link.announce()
        will_be_served = self._link.will_be_served(reply, self._identity.launch)
        self._unserved_beats = 0 if will_be_served else self._unserved_beats + 1
        if self._unserved_beats > _UNSERVED_BEATS:
            self._warn_unserved()

    def _finish(self) -> bool:
        """After the close is sent: makes sure that it stays. False if a replay is needed."""
        self._link.announce()
        give_up_at = time.monotonic() + _VERDICT_WAIT_S
        reply = self._check()
        if not self._link.will_be_served(reply, self._identity.launch):
            self._warn_unserved()
            give_up_at = 0.0
        pause_s = 0.001
        while time.monotonic() < give_up_at and not self._stopped:
            record = reply.record()
            if record and record.seq >= reply.mark:
                break
            self._seat.make_room()
            time.sleep(pause_s := min(2 * pause_s, 0.05))
            reply = self._check()
        self._pass_on_warnings(reply)
        self._link.wait_for_replica(_VERDICT_WAIT_S)
        if self._settings.address.topology != "single":
            # A primary that is being replaced goes on taking writes. Ask which is the primary now.
            self._server.close()
            self._check()
        return not self._outbox.next_batch()[1]

    def _check(self) -> Reply:
        return self._exchange(self._outbox.next_batch()[0], [], "closed")

    def _note_fault(self, error: Exception, began: float) -> None:
        if self._stopped:  # The close has given up on this attempt, and has said what is left.
            return
        self.fault_at = began
        self.fault_since = self.fault_since or began
        cause = fault_of(error)
        self._warn(
            cause.name,
            f"{self._server.explain(error)}. Training goes on; snapshots "
            f"wait in {self._settings.spool_dir} and are sent when it is back",
        )
        if cause is Fault.OUT_OF_MEMORY:
            # A heartbeat still gets through: nobody gives us up, and the aggregator makes room.
            with suppress(*FAULTS):
                self._exchange(self._outbox.next_batch()[0], [], "full")
        else:
            self._introduced = False
            self._seat.forget()
            self._server.close()

    def _pass_on_warnings(self, reply: Reply) -> None:
        record = reply.record()
        if record and record.refused:
            kind = record.reason.partition(":")[0]
            self._warn(kind, f"{record.refused} of its snapshots were refused: {record.reason}")
        for warning in record.warning.splitlines() if record else ():
            self._warn(warning, warning)

    def _warn_unserved(self) -> None:
        self._warn(
            "unserved",
            f"no aggregator is serving this run at {self._settings.address}. Snapshots wait in "
            "Redis; start `runfold aggregate` to get results",
        )
