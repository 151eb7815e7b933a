"""A run's state and workers, as cells of a table."""

from collections import Counter

from rich.text import Text

from runfold.cli.display.format import ALARM, GOOD, WARNING
from runfold.reader.findings.state import run_state
from runfold.reader.sources.health import RunHealth

WORKER_STYLES = {"live": GOOD, "silent": ALARM, "closed": ""}

_STYLES = {"running": GOOD, "waiting": WARNING, "stopped": WARNING, "failed": ALARM, "finished": ""}


def state_cell(run: RunHealth) -> Text:
    state = run_state(run)
    return Text(state, _STYLES[state])


def workers_cell(run: RunHealth) -> Text:
    states = Counter[str](worker.state for worker in run.workers)
    return Text(", ").join(
        Text(f"{states[state]:,} {state}", style)
        for state, style in WORKER_STYLES.items()
        if states[state]
    )
