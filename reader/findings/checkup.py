"""What `runfold status` gathers, and which of it counts as unhealthy. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from runfold.core.limits import WORKERS_SHARE_OF_CLIENTS
from runfold.reader.findings.finding import Finding, headline, is_mild
from runfold.reader.sources.health import DeadLetter, RunHealth, ServiceHealth
from runfold.reader.wording import counted, duration, size, some_of

# What happened longer ago is still shown, but a server can't be unhealthy for ever because of it.
RECENT_S = 600.0
_LAGGING_S = 60.0
_HISTORY_LAGGING_S = 120.0
_NEARLY_FULL = 0.9
_NEAR_WORKERS_SHARE = 0.9 * WORKERS_SHARE_OF_CLIENTS
_FINDINGS = 5
_RESTART_WARNINGS = 5  # A notebook cell that is run all day has one for each time.


@dataclass(frozen=True)
class SpoolFile:
    """Snapshots on this machine's disk that their worker never delivered."""

    path: str
    run: str | None  # None if the file is unreadable.


@dataclass(frozen=True)
class RunReport:
    """What was gathered about one run."""

    health: RunHealth
    backlog_age_s: float
    dead_letters: list[DeadLetter]  # The newest first.
    findings: Sequence[Finding] = ()


@dataclass(frozen=True)
class Report:
    """What was gathered about a server, its runs and this machine."""

    service: ServiceHealth
    runs: list[RunReport]
    unreadable: dict[str, str]  # By run, why it can't be read.
    spools: list[SpoolFile]


class Remark(NamedTuple):
    """One thing that is wrong, with its remedy."""

    is_problem: bool  # Otherwise a warning, which leaves the exit status alone.
    text: str


def remarks(report: Report) -> list[Remark]:
    """Problems first."""
    found = _of_server(report.service)
    for run in report.runs:
        name = run.health.run
        found += [Remark(is_bad, f"run {name!r}: {text}") for is_bad, text in _of_run(run, report)]
    found += [Remark(True, f"run {name!r}: {why}") for name, why in report.unreadable.items()]
    found += _of_history(report)
    if report.spools:
        files = counted(len(report.spools), "spool file")
        found.append(Remark(False, f"workers on this machine left {files}; run `runfold sync`"))
    return sorted(found, key=lambda remark: not remark.is_problem)


def _of_server(service: ServiceHealth) -> list[Remark]:
    found = [Remark(each.needs_no_fault, each.text) for each in service.hazards]
    for node in service.memory:
        if node.limit_bytes and node.used_bytes >= _NEARLY_FULL * node.limit_bytes:
            use = f"Redis uses {size(node.used_bytes)} of its {size(node.limit_bytes)}"
            # A server that is also somebody's cache is always full, and makes room as needed.
            is_problem = not service.has_evictable_keys
            found.append(Remark(is_problem, f"{use}; raise maxmemory, or `runfold rm` old runs"))
    for clients in service.clients:
        is_full = clients.connected >= _NEARLY_FULL * clients.limit
        is_near = clients.connected >= _NEAR_WORKERS_SHARE * clients.limit
        if is_near or clients.rejected:
            use = f"Redis has {counted(clients.connected, 'client')} of {clients.limit:,} allowed"
            if clients.rejected:
                use += (
                    f", and has refused {counted(clients.rejected, 'connection')} since its start"
                )
            seats = int(WORKERS_SHARE_OF_CLIENTS * clients.limit)
            cost = f". Past {seats:,}, workers connect anew for each send" if is_near else ""
            found.append(Remark(is_full, f"{use}; raise maxclients{cost}"))
    return found


def _of_history(report: Report) -> list[Remark]:
    found, unkept = [], []
    if fault := report.service.history_fault:
        found.append(Remark(True, f"runs that only history has can't be listed: {fault}"))
    for run in (each.health for each in report.runs):
        if run.history is None:
            unkept += [repr(run.run)] if run.iterations else []
        elif run.history.fault or run.history.lag_s > _HISTORY_LAGGING_S:
            why = run.history.fault or "see its aggregator's log, or `runfold aggregate --drain`"
            behind = f"its history is {duration(run.history.lag_s)} behind"
            found.append(Remark(True, f"run {run.run!r}: {behind}: {why}"))
    if unkept:
        where = f"only Redis has the results of run {some_of(unkept, 3)}"
        found.append(Remark(False, f"there is no history: {where}; set `history` for aggregators"))
    return found


def _of_run(run: RunReport, report: Report) -> list[Remark]:
    health, found = run.health, []
    is_active = health.active_s is not None and health.active_s < RECENT_S
    is_served = (
        health.aggregator
        or not report.service.is_live
        or any(each.serves(health.run, health.now) for each in report.service.aggregators.values())
    )
    has_live_workers = any(worker.state == "live" for worker in health.workers)
    if not is_served and (health.backlog or health.unpublished or has_live_workers):
        found.append(Remark(True, "no aggregator is serving it; start `runfold aggregate`"))
    elif run.backlog_age_s > _LAGGING_S:
        behind = f"its aggregator is {duration(run.backlog_age_s)} behind"
        found.append(Remark(True, f"{behind}; see that aggregator's log"))

    shown = run.findings[:_FINDINGS]
    found += [Remark(is_active and not is_mild(each), headline(each)) for each in shown]
    if more := len(run.findings) - len(shown):
        found.append(Remark(False, f"{counted(more, 'more finding')}; see `runfold why`"))
    if health.refused:
        text, is_recent = f"{counted(health.refused, 'snapshot')} refused", False
        if run.dead_letters:
            last = run.dead_letters[0]
            text += f", the last {duration(health.now - last.time)} ago: {last.reason}"
            is_recent = health.now - last.time < RECENT_S
        found.append(Remark(is_recent, text))
    if health.lost:
        found.append(Remark(is_active, f"{counted(health.lost, 'snapshot')} lost on the way"))
    newest = list(dict.fromkeys(health.restart_warnings))[-_RESTART_WARNINGS:]
    found += [Remark(False, f"attempt {attempt}: {text}") for attempt, text in newest]
    return found
