"""One warning for each cause."""

import logging

log = logging.getLogger("runfold")


class Warner:
    """Call it with a cause and a message. It names the run and the worker."""

    def __init__(self, run: str, worker: str) -> None:
        self._subject = f"runfold: run {run!r}, worker {worker!r}"
        self._causes: dict[str, object] = {}

    def __call__(self, cause: str, message: str) -> None:
        first = object()
        if self._causes.setdefault(cause, first) is first:  # Atomic, so it needs no lock.
            log.warning("%s: %s", self._subject, message)
