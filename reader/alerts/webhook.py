"""Posts to a Slack-compatible webhook. Its URL is a secret, so no message here repeats it."""

import html
import json
import logging
import threading
import time
import urllib.request
from collections import deque
from http.client import HTTPException
from typing import NamedTuple
from urllib.error import HTTPError

from runfold.config.redis.backoff import Backoff
from runfold.config.secret import Secret

_TIMEOUT_S = 10.0
_LONGEST_PAUSE_S = 60.0
_PATIENCE_S = 3_600.0  # For each message.
_MOST_WAITING = 1_000
_LONGEST_TEXT = 1_500

log = logging.getLogger("runfold")


class Failure(NamedTuple):
    """Why a message was not taken, and whether to send it again."""

    why: str
    is_passing: bool = True
    wait_s: float = 0.0  # As the server asks.


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect would turn the POST into a GET, which succeeds and delivers nothing."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


def payload(text: str) -> bytes:
    cut = text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 1] + "…"
    # Slack's links and mentions need `<`. Mattermost and Discord also take a bare `@channel`.
    plain = html.escape(cut, quote=False).replace("@", "@\N{ZERO WIDTH SPACE}")
    return json.dumps({"text": plain, "mrkdwn": False, "unfurl_links": False}).encode()


def post(url: Secret, text: str) -> Failure | None:
    headers = {"Content-Type": "application/json", "User-Agent": "runfold"}
    request = urllib.request.Request(url.get_secret_value(), payload(text), headers)
    try:
        urllib.request.build_opener(_NoRedirects).open(request, timeout=_TIMEOUT_S).close()
    except HTTPError as error:
        error.close()
        asked = error.headers.get("Retry-After", "")
        wait_s = min(float(asked), _PATIENCE_S) if asked.isdecimal() else 0.0
        is_passing = error.code in (408, 429) or error.code >= 500
        return Failure(f"answers with status {error.code}", is_passing, wait_s)
    except (OSError, HTTPException, ValueError) as error:
        # Only the kind of error: its text may quote the URL.
        return Failure(f"can't be reached ({type(getattr(error, 'reason', error)).__name__})")
    return None


class Webhook:
    """Delivers in order from a thread of its own, so that no check waits for it."""

    def __init__(self, url: Secret) -> None:
        self._url = url
        self._waiting: deque[str] = deque()
        self._is_posting = False
        self._is_closed = threading.Event()
        self._changed = threading.Condition()
        threading.Thread(target=self._work, name="runfold-webhook", daemon=True).start()

    def send(self, text: str) -> None:
        with self._changed:
            if len(self._waiting) >= _MOST_WAITING:
                log.warning("runfold: the webhook is behind; dropped %r", self._waiting.popleft())
            self._waiting.append(text)
            self._changed.notify_all()

    def close(self, timeout_s: float) -> int:
        """Returns how many messages are still undelivered after `timeout_s`."""
        with self._changed:
            self._changed.wait_for(lambda: not (self._waiting or self._is_posting), timeout_s)
            self._is_closed.set()
            self._changed.notify_all()
            return len(self._waiting) + self._is_posting

    def _work(self) -> None:
        while True:
            with self._changed:
                self._is_posting = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._waiting or self._is_closed.is_set())
                if self._is_closed.is_set():
                    return
                text, self._is_posting = self._waiting.popleft(), True
            self._deliver(text)

    def _deliver(self, text: str) -> None:
        backoff, give_up_at = Backoff(_LONGEST_PAUSE_S), time.monotonic() + _PATIENCE_S
        reported = None
        while failure := post(self._url, text):
            if not failure.is_passing or time.monotonic() >= give_up_at:
                log.warning("runfold: the webhook %s; dropped %r", failure.why, text)
                return
            if failure.why != reported:
                log.warning("runfold: the webhook %s; trying again", reported := failure.why)
            if self._is_closed.wait(max(backoff.next_s(), failure.wait_s)):
                return
