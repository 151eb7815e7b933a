"""`hung`: workers that live, and have made no progress for far longer than is usual. Pure.

It goes by the last reports, however old they are. So a hang is still named once the job has been
killed, and an outage of Redis makes none.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from statistics import median_low
from typing import NamedTuple

from runfold.core.stacks import names_a_chore, names_a_wait
from runfold.core.stored.reports import ANYWHERE, REPORT_EVERY_S, WorkerReport
from runfold.reader.findings.finding import Finding
from runfold.reader.findings.phrases import ranks, who
from runfold.reader.findings.situation import Member, Situation, hosts_of
from runfold.reader.findings.whereabouts import (
    by_place,
    bystander_lines,
    groups,
    has_failed_itself,
    has_lost_a_peer,
    has_outrun,
    ids,
    is_waiting,
    place,
    where,
)
from runfold.reader.wording import counted, duration

# How long a stall must last. docs/findings.md gives the reasons.
SHORTEST_HANG_S = 14.0
_RHYTHMS = 10
_TIMES_AN_EARLIER_PAUSE = 4
_IN_A_CHORE_S = 120.0
_WARMING_UP_S = 300.0
_ON_THE_MOVE_S = 600.0

_MAJORITY = 2 / 3
_MOST_FINDINGS = 20


class _Stall(NamedTuple):
    """Workers that have made no progress, and those among them who hold up the rest."""

    members: list[Member]
    culprits: list[Member]
    idle_s: float


def find_hung(situation: Situation) -> list[Finding]:
    present = _present(situation.members)
    pauses = cache(partial(_longest_pause_s, situation.members))
    left_behind = _left_behind(situation, present, pauses)
    found = _findings(situation, left_behind, waiting=[])
    known = set(ids(left_behind))
    if not (rest := [each for each in present if each.worker not in known]):
        return found
    # Those who wait for a worker that is dead, or is already named, are no finding of their own.
    here = set(ids(present))
    is_explained = bool(left_behind) or any(
        has_failed_itself(each) or (each.worker not in here and _has_vanished(each))
        for each in situation.members
    )
    stall = _stall(situation, rest, is_explained)
    if stall.idle_s < _patience_s(stall, pauses) or (is_explained and not stall.culprits):
        return found
    if stall.culprits:
        blamed = set(ids(stall.culprits))
        waiting = [each for each in rest if each.worker not in blamed]
        return found + _findings(situation, stall.culprits, waiting, stall.idle_s)
    return found + _without_a_culprit(situation, stall)


def _report(member: Member) -> WorkerReport:
    assert member.report
    return member.report


def _progressed_at(member: Member) -> float:
    return _seen_until(member) - _report(member).idle_s


def _seen_until(member: Member) -> float:
    report = _report(member)
    return report.at - report.ending.ago_s if report.ending else report.at


def _has_vanished(member: Member) -> bool:
    return member.state == "silent" or (member.state == "live" and member.report is not None)


def _present(members: Sequence[Member]) -> list[Member]:
    """Those who were at work, or stuck, when the last of them reported."""
    open_ones = [
        each
        for each in members
        if each.report
        and (each.state != "closed" or (each.ending and each.ending.how != "closed"))
        and not has_failed_itself(each)
    ]
    latest = max(map(_seen_until, open_ones), default=0.0)
    return [
        each
        for each in open_ones
        if _report(each).idle_s >= SHORTEST_HANG_S
        or _seen_until(each) > latest - REPORT_EVERY_S - 3 * _report(each).heartbeat_s
        or has_lost_a_peer(each)
    ]


def _longest_pause_s(members: Sequence[Member], spot: str) -> float:
    """That any worker has come back from at a line."""
    return max((each.report.pauses.get(spot, 0.0) for each in members if each.report), default=0.0)


def _left_behind(
    situation: Situation, present: Sequence[Member], pauses: Callable[[str], float]
) -> list[Member]:
    """Those who are stuck while the run goes on without them."""
    if not present:
        return []
    leader = max(present, key=lambda each: each.next_iteration)
    found = []
    for member in present:
        report = _report(member)
        if report.idle_s < SHORTEST_HANG_S or report.rhythm_s is None or is_waiting(member):
            continue
        others_at = situation.guests_worked_at or 0.0
        if has_outrun(leader, member):
            others_at = max(others_at, _progressed_at(leader))
        has_gone_on = others_at - _progressed_at(member) > SHORTEST_HANG_S / 2
        if has_gone_on and report.idle_s >= _patience_s(_Stall([member], [member], 0), pauses):
            found.append(member)
    return found


def _stall(situation: Situation, members: list[Member], is_explained: bool) -> _Stall:
    progressed_at = max(situation.guests_worked_at or 0.0, *map(_progressed_at, members))
    idle_s = max(map(_seen_until, members)) - progressed_at
    culprits = _culprits(members, is_explained) if idle_s >= SHORTEST_HANG_S else []
    return _Stall(members, culprits, idle_s)


def _culprits(members: list[Member], is_explained: bool) -> list[Member]:
    """Empty where the evidence singles nobody out."""
    busy = [each for each in members if not is_waiting(each)]
    if len(busy) == len(members):  # They may wait by means that we don't know.
        busy = [each for each in members if not any(map(names_a_wait, _report(each).timers[-1:]))]
    if 0 < len(busy) < len(members):
        return busy
    if is_explained:
        return []
    if len(members) == 1:
        return busy
    alike = by_place(members)
    if len(alike) > 1 and len(alike[0]) >= _MAJORITY * len(members):
        majority = set(ids(alike[0]))
        return [each for each in members if each.worker not in majority and not each.ending]
    # Nobody waits for one who is ahead. But in a collective, that one may have skipped the last.
    iterations = {each.iteration for each in members}
    if busy and len(iterations) > 1 and None not in iterations:
        hindmost = min(each.next_iteration for each in members)
        return [each for each in members if each.next_iteration == hindmost]
    return []


def _patience_s(stall: _Stall, pauses: Callable[[str], float]) -> float:
    reports = [_report(each) for each in stall.members]
    rhythms = [each.rhythm_s for each in reports if each.rhythm_s is not None]
    limits = [SHORTEST_HANG_S, _RHYTHMS * median_low(rhythms) if rhythms else _WARMING_UP_S]
    if stall.idle_s and stall.idle_s < max(limits):
        return max(limits)
    for found in set(map(place, stall.culprits or stall.members)):
        limits.append(_TIMES_AN_EARLIER_PAUSE * pauses(found.spot if found else ANYWHERE))
    chores = set(map(_chore, stall.members))
    is_everyones_work = len(chores) == 1 and 0 < len(stall.culprits) < len(stall.members)
    if any(chores) and not is_everyones_work:
        limits.append(_IN_A_CHORE_S)
    if _may_be_at_work(stall.members):
        earlier_s = _TIMES_AN_EARLIER_PAUSE * pauses(ANYWHERE)
        limits.append(max(_ON_THE_MOVE_S, 3 * max(limits), earlier_s))
    return max(limits)


def _may_be_at_work(members: Sequence[Member]) -> bool:
    """A stack moves, or all compute and none is held up, or there is nothing to go by."""
    reports = [_report(each) for each in members]
    return (
        any(each.is_moving and not each.ending for each in reports)
        or all(_report(each).is_computing and not is_waiting(each) for each in members)
        or not any(each.stack or each.timers for each in reports)
    )


def _chore(member: Member) -> str:
    found = place(member)
    return found.chore if found else next(filter(names_a_chore, _report(member).timers), "")


def _when(situation: Situation, members: Sequence[Member], idle_s: float) -> tuple[int, str]:
    """The iteration, and words such as "for 66 s, since iteration 14"."""
    flushing = [each for each in members if each.iteration is not None]
    if flushing:
        since = min(each.next_iteration for each in flushing)
    else:
        since = max(each.next_iteration for each in situation.members)
    is_over = all(each.state != "live" for each in members)
    return since, f"for {duration(idle_s)}{' until it ended' * is_over}, since iteration {since}"


def _findings(
    situation: Situation, culprits: Sequence[Member], waiting: Sequence[Member], idle_s: float = 0.0
) -> list[Finding]:
    """One for each place."""
    found = []
    others, waiting_groups = list(bystander_lines(waiting)), groups(waiting, "waiting")
    for lot in by_place(culprits)[:_MOST_FINDINGS]:
        lot_idle_s = idle_s or min(_report(each).idle_s for each in lot)
        since, when = _when(situation, lot, lot_idle_s)
        at = where(lot[0])
        headline = f"{who(lot)}, {when}" + (f": in {at}" if at else "")
        found.append(
            Finding(
                "hung",
                ids(lot),
                hosts_of(lot),
                since,
                at or None,
                "\n".join([headline, *others]),
                groups(lot, "culprit") + waiting_groups,
                max(map(_seen_until, lot)) - lot_idle_s,
            )
        )
    return found


def _without_a_culprit(situation: Situation, stall: _Stall) -> list[Finding]:
    members, alike = stall.members, by_place(stall.members)
    since, when = _when(situation, members, stall.idle_s)
    began = max(map(_seen_until, members)) - stall.idle_s
    do_all_wait = all(map(is_waiting, members))
    lines, shown = list(bystander_lines(members, do_all_wait)), groups(members, "other")
    here = set(ids(members))
    gone = [
        each for each in situation.members if each.state == "closed" and each.worker not in here
    ]
    if gone and do_all_wait:
        # At a last barrier they may wait for one that has only closed its Producer, and now saves.
        calls = {found.waits_in.lower() for found in map(place, members) if found}
        if "barrier" in calls and stall.idle_s < _IN_A_CHORE_S:
            return []
        detail = "\n".join([f"{who(gone)} closed, and others have waited {when}", *lines])
        shown = groups(members, "waiting")
        return [Finding("hung", ids(gone), hosts_of(gone), since, None, detail, shown, began)]
    at = where(members[0]) if len(alike) == 1 else ""
    unseen = max(situation.world_size or 0, len(situation.members)) - len(members) - len(gone)
    if len(members) == 1 and not unseen:  # On its device, then.
        return _findings(situation, members, [], stall.idle_s)
    lines.insert(0, f"no progress {when}, and nobody stands out among {ranks(ids(members))}")
    if unseen:
        lines.append(f"they may wait for {counted(unseen, 'worker')} that sent no report")
    return [Finding("hung", [], [], since, at or None, "\n".join(lines), shown, began)]
