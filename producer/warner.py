"""One warning for each cause."""

import logging

log = logging.getLogger("runfold")


class Warner:
    """Call it with a cause and a message. It names the run and the worker."""

    def __init__(self, run: str, worker: str) -> None:
        self._subject = f"runfold: run {run!r}, worker {worker!r}"
        self._causes: dict[str, object] = {}

    def __call__(self, cause: str, message: str, error: Exception | None = None) -> None:
        first = object()
        if self._causes.setdefault(cause, first) is first:  # Atomic, so it needs no lock.
            log.warning("%s: %s", self._subject, message, exc_info=error)

    def of_failure(self, thread: str, error: Exception) -> None:
        message = f"its {thread} thread failed with {error!r}, and carries on"
        self(f"{thread} {type(error)}", message, error)
