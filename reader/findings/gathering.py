"""Reads a run's situation from its source. All else in this folder is pure."""

import math
import time
from dataclasses import replace

from runfold.core.names import worker_order
from runfold.core.stored.reports import GUESTS, REPORT_EVERY_S, WorkerReport
from runfold.reader.findings.finding import Finding
from runfold.reader.findings.situation import Member, Situation
from runfold.reader.findings.spells import spells_in
from runfold.reader.findings.timings import add_trends, read_timings
from runfold.reader.findings.verdicts import judge
from runfold.reader.sources.health import RunHealth
from runfold.reader.sources.interface import StoredRun
from runfold.reader.sources.values import WHOLE_RUN, Span

_OVERDUE_S = 4 * REPORT_EVERY_S
_RECONNECTING_S = 4.0  # A worker's longest back-off, and time to spare.
_EXCUSED_S = 15.0


def findings_of(
    run: StoredRun, span: Span = WHOLE_RUN, health: RunHealth | None = None
) -> list[Finding]:
    """What is wrong now, or was within `span`. Pass the run's `health` if it was just read."""
    return judge(gather(run, span, health))


def gather(run: StoredRun, span: Span = WHOLE_RUN, health: RunHealth | None = None) -> Situation:
    health = _once_all_could_be_heard(run, health or run.health())
    reports = run.reports()
    guests = reports.pop(GUESTS, None)
    is_past = span.stop is not None and span.stop <= (health.iteration or 0)
    situation = Situation(
        run=run.name,
        now=health.now,
        members=_members(health, reports),
        world_size=health.world_size,
        failed_with=health.failed_with,
        spells=spells_in(run, span, is_past),
        start=span.start,
        until=span.stop - 1 if span.stop is not None and is_past else None,
        guests_worked_at=guests.at - guests.idle_s if guests else None,
    )
    situation.timings = read_timings(run, situation)
    add_trends(run, situation)
    return situation


def _once_all_could_be_heard(run: StoredRun, health: RunHealth) -> RunHealth:
    """Right after an outage of Redis, silence proves nothing."""
    if not any(each.state == "silent" and not each.guest for each in health.workers):
        return health
    service = run.source.service_health()
    # A server that has just started may be back from an outage, or be opened for a dead job.
    if (left_s := _RECONNECTING_S - service.back_s) > 0:
        time.sleep(min(left_s, _RECONNECTING_S))
        health, service = run.health(), run.source.service_health()
    # An aggregator that saw the outage knows. Those whom it cut off then get longer.
    outages = (p for p in service.aggregators.values() if health.now < p.returned + _EXCUSED_S)
    began = min((each.lost for each in outages if each.lost), default=math.inf)
    excused_s = health.now - began + _RECONNECTING_S
    workers = [
        replace(each, state="live")
        if each.state == "silent" and each.silent_s < excused_s
        else each
        for each in health.workers
    ]
    return replace(health, workers=workers)


def _members(health: RunHealth, reports: dict[str, WorkerReport]) -> list[Member]:
    """Those that the aggregator knows and, while it is behind, those that it has yet to meet."""
    members = {}
    for known in health.workers:
        if not known.guest:
            member = Member(known.worker, known.state, health.now - known.silent_s, known.iteration)
            if (report := reports.get(known.worker)) and report.process == known.process:
                _add_report(member, report)
            members[known.worker] = member
    is_all_unmet = not members
    for worker, report in reports.items() if health.backlog else ():
        if report.process in health.met:  # It is a member already, or was one of an earlier start.
            continue
        is_fresh, met = health.now - report.at < _OVERDUE_S, members.get(worker)
        if met is None:
            is_unmet = is_fresh or is_all_unmet
        else:
            is_unmet = met.report is None and met.state != "live" and report.at > met.heard_at
        if is_unmet:
            members[worker] = Member(worker, "live" if is_fresh else "silent", report.at)
            _add_report(members[worker], report)
    return sorted(members.values(), key=lambda each: worker_order(each.worker))


def _add_report(member: Member, report: WorkerReport) -> None:
    """A report goes past the stream, so it is ahead of an aggregator that has a backlog."""
    member.report = report
    if report.ending:  # Its close has flushed the iteration that it never finished.
        member.state, member.iteration = "closed", report.iteration
    elif report.iteration is not None:
        member.iteration = max(report.iteration, member.iteration or 0)
