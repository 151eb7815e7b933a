"""A run's findings as they arise, on stderr, among the lines of whatever else is printing."""

import logging
import math
import time

from rich.text import Text

from runfold.cli.display.findings import finding_lines
from runfold.cli.display.format import QUIET, cell, print_aside
from runfold.core.names import is_launch_of
from runfold.reader.findings.finding import Finding
from runfold.reader.findings.gathering import findings_of
from runfold.reader.findings.lookout import Lookout, identity
from runfold.reader.findings.state import run_state
from runfold.reader.following.outages import Outages
from runfold.reader.sources.interface import StoredRun

_EVERY_S, _ENDED_EVERY_S = 1.0, 10.0  # A sweep leaves hundreds of ended runs behind.
_AGAIN_AFTER_S = 60.0  # So a finding that comes and goes is not announced each time.
_MOST_AT_ONCE = 3

log = logging.getLogger("runfold")


class Announcer:
    """Prints each finding once. Nothing that goes wrong here is raised.

    Args:
        launch: If given, the run is judged only once this launch has workers in it.
    """

    def __init__(self, run: StoredRun, launch: str | None = None, label: str = "") -> None:
        self._run = run
        self._awaited = launch
        self._prefix = Text.assemble(("runfold: ", QUIET), cell(label and f"{label}  ", "bold"))
        self._lookout = Lookout(run)
        self._outages = Outages(run.source, warns=False)  # Whoever follows the results does.
        self._seen_at: dict[object, float] = {}
        self._due = 0.0

    def update(self, is_last: bool = False) -> None:
        """The last one repeats what stands, which the output of a crash may have buried."""
        if time.monotonic() < self._due and not is_last:
            return
        self._due = time.monotonic() + _EVERY_S
        try:
            with self._outages.tolerated():
                self._announce(self._findings(is_last), is_last)
        except Exception as error:  # It must not end the training that runs beside it.
            if not isinstance(error, self._run.source.faults):
                log.warning("findings are no longer shown here (%s)", error)
            self._due = math.inf

    def _findings(self, is_last: bool) -> list[Finding]:
        health = self._run.health()
        if job := self._awaited:
            # Until the aggregator has met them, the run's workers are those of an earlier start.
            if not any(is_launch_of(job, launch) for launch in health.launches):
                return []
            self._awaited = None
        if run_state(health) == "finished":
            self._due = time.monotonic() + _ENDED_EVERY_S
        return findings_of(self._run, health=health) if is_last else self._lookout.findings(health)

    def _announce(self, found: list[Finding], is_last: bool) -> None:
        now, seen_at = time.monotonic(), self._seen_at
        new = [each for each in found if is_last or identity(each) not in seen_at]
        self._seen_at = {key: at for key, at in seen_at.items() if now < at + _AGAIN_AFTER_S}
        self._seen_at |= dict.fromkeys(map(identity, found), now)
        for line in finding_lines(new[:_MOST_AT_ONCE]):
            print_aside(self._prefix + line)
        if len(new) > _MOST_AT_ONCE:
            more = f"and {len(new) - _MOST_AT_ONCE:,} more findings; see `runfold why`"
            print_aside(self._prefix + Text(more, QUIET))
