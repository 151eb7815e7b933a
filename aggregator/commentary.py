"""What an aggregator logs about a run, without repeating itself."""

import logging
from collections.abc import Mapping

from runfold.aggregator.run.roster import Revision
from runfold.core.stored.keys import RunKeys
from runfold.core.stored.text import parse

_NAMES_SHOWN = 10

log = logging.getLogger("runfold.aggregator")


class Commentary:
    """Remembers what it has said about one run."""

    def __init__(self, keys: RunKeys) -> None:
        self._keys = keys
        self._kinds_refused: set[str] = set()
        self._last_missing = "[]"

    def refused(self, reason: str) -> None:
        keys, kind = self._keys, reason.partition(":")[0]
        if kind not in self._kinds_refused:
            self._kinds_refused.add(kind)
            log.warning("run %r: a snapshot was refused (%s); see %s", keys.run, reason, keys.dead)

    def published(self, about: Mapping[str, str]) -> None:
        if about[":revision"] != "0":
            return
        if (missing := about[":missing"]) not in ("[]", self._last_missing):
            names = parse(missing)
            more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            message = "run %r: iteration %s is partial, without %s%s"
            shown = ", ".join(names[:_NAMES_SHOWN])
            log.warning(message, self._keys.run, about[":iteration"], shown, more)
        self._last_missing = missing

    def rewritten(self, revision: Revision, attempt: int) -> None:
        if revision.opens_attempt:
            message = "run %r: attempt %d begins; results after iteration %d are written anew"
        else:
            message = "run %r: attempt %d is revised; results after iteration %d are written anew"
        log.info(message, self._keys.run, attempt, revision.first - 1)
