"""Which iterations may have changed, from the stream of notices."""

import json
import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

from redis.exceptions import AuthenticationError, NoPermissionError

from runfold.config.redis.backoff import Backoff
from runfold.config.redis.client import Server
from runfold.config.redis.faults import FAULTS, fault_of
from runfold.config.settings import Settings
from runfold.core.stored.keys import RunKeys

Span = tuple[int, int | None]  # Start, and a stop that is excluded.
EVERYTHING: list[Span] = [(0, None)]

_BLOCK_S = 1.0
_PAGE = 1_000

log = logging.getLogger("runfold")


class Changes:
    """Notices are numbered, which shows when the capped stream or a failover has lost some."""

    def __init__(self, settings: Settings, keys: RunKeys) -> None:
        self.fault: str | None = None
        self._server = Server(settings, extra_timeout_s=_BLOCK_S)
        self._key = keys.notices
        self._last: tuple[bytes, int] | None = None  # Id and number. None calls for a rescan.
        self._backoff = Backoff()
        self._give_up_at = math.inf

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._server.close()

    def until(self, give_up_at: float) -> Iterator[list[Span]]:
        """EVERYTHING first, and after any gap; else what has changed, or each second nothing."""
        self._give_up_at = give_up_at
        while True:
            spans = None
            with self.tolerating(self._server):
                spans = self._next(min(_BLOCK_S, give_up_at - time.monotonic()))
                self.fault = None
            if spans is not None:
                yield spans
                if not self.fault:
                    self._backoff.reset()
            if time.monotonic() >= give_up_at:
                return

    @contextmanager
    def tolerating(self, server: Server) -> Iterator[None]:
        """Turns a fault of `server` into a pause, and then a rescan."""
        try:
            yield
        except (AuthenticationError, NoPermissionError):
            raise  # Waiting won't mend these.
        except FAULTS as error:
            fault = f"Redis at {server.address} {fault_of(error)}"
            if fault != self.fault:
                log.warning("runfold: %s; trying again", fault)
            self.fault, self._last = fault, None
            with suppress(*FAULTS):
                server.close()
            time.sleep(max(0.0, min(self._backoff.next_s(), self._give_up_at - time.monotonic())))

    def _next(self, block_s: float) -> list[Span]:
        client = self._server.client
        if self._last is None:
            newest = client.xrevrange(self._key, count=1)
            self._last = (newest[0][0], _notice(newest[0][1])["n"]) if newest else (b"0-0", 0)
            return EVERYTHING
        position, number = self._last
        reply = client.xread({self._key: position}, _PAGE, max(1, int(1000 * block_s)))
        spans: list[Span] = []
        for entry_id, fields in reply[0][1] if reply else ():
            notice = _notice(fields)
            number += 1
            if notice["n"] != number or notice["kind"] not in ("result", "totals"):
                self._last = None
                return self._next(0)
            spans.append((notice["iteration"], notice.get("through", notice["iteration"]) + 1))
            self._last = entry_id, number
        return _joined(spans)


def _notice(fields: dict[bytes, bytes]) -> dict[str, Any]:
    return dict(json.loads(fields[b"data"]))


def _joined(spans: list[Span]) -> list[Span]:
    joined: list[Span] = []
    for start, stop in sorted(spans):
        if joined and start <= (end := joined[-1][1] or 0):
            joined[-1] = joined[-1][0], max(end, stop or 0)
        else:
            joined.append((start, stop))
    return joined
