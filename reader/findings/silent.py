"""`silent`: workers that are no longer heard from, and never closed. Pure."""

from collections.abc import Sequence, Set

from runfold.reader.findings.failed import went_down_after
from runfold.reader.findings.finding import Finding
from runfold.reader.findings.phrases import ranks, who
from runfold.reader.findings.situation import Member, Situation, hosts_of
from runfold.reader.findings.whereabouts import (
    by_place,
    bystander_lines,
    ended_at,
    groups,
    has_failed_itself,
    has_lost_a_peer,
    has_outrun,
    heartbeat_s,
    ids,
    is_held_up,
    where,
)
from runfold.reader.wording import duration, size

_MOST_FINDINGS = 20
_TOGETHER_BEATS = 2.5  # Workers that die at one moment were last heard up to a heartbeat apart.
_MISSED_BEATS = 4  # Enough, where the others have said that a peer is gone.


def find_silent(situation: Situation, explained: Set[str] = frozenset()) -> list[Finding]:
    """One for each lot that went together, earliest first. The `explained` workers are left out."""
    members = situation.members
    victims = [each for each in members if has_lost_a_peer(each)]
    lost = [
        each
        for each in members
        if each.state == "silent"
        or (victims and each.state == "live" and _is_overdue(each, situation.now))
    ]
    if failure := min(filter(has_failed_itself, members), key=ended_at, default=None):
        lost = [each for each in lost if not went_down_after(each, failure)]
    lost = [each for each in lost if each.worker not in explained]
    found: list[Finding] = []
    while lost and len(found) < _MOST_FINDINGS:
        lot = _earliest(lost) if len(found) + 1 < _MOST_FINDINGS else lost
        names, furthest = set(ids(lot)), max(lot, key=lambda each: each.next_iteration)
        later = [each for each in lost if each.worker not in names]
        lost = [each for each in later if has_outrun(each, furthest)]
        downed = [
            each for each in members if each.worker not in names and _went_down(each, furthest)
        ]
        found.append(_finding(situation, lot, downed, furthest))
    return found


def _is_overdue(member: Member, now: float) -> bool:
    return now - member.heard_at > _MISSED_BEATS * heartbeat_s(member)


def _earliest(lost: Sequence[Member]) -> list[Member]:
    first = min(lost, key=ended_at)
    until = first.heard_at + _TOGETHER_BEATS * heartbeat_s(first)
    together = [each for each in lost if each.heard_at <= until]
    # Ranks that never flush can't be told apart by how far they got.
    counted = [each for each in together if each.iteration is not None] or together
    hindmost = min(counted, key=lambda each: each.next_iteration)
    return [each for each in together if not has_outrun(each, hindmost)]


def _went_down(member: Member, first: Member) -> bool:
    return (member.state == "silent" or has_lost_a_peer(member)) and went_down_after(member, first)


def _finding(
    situation: Situation, lot: Sequence[Member], downed: Sequence[Member], furthest: Member
) -> Finding:
    heard_at, names = max(each.heard_at for each in lot), set(ids(lot))
    counted = [each for each in lot if each.iteration is not None] or lot
    since = min(each.next_iteration for each in counted)
    last = where(by_place(lot)[0][0])
    lines = [f"{who(lot)}, for {duration(situation.now - heard_at)}, since iteration {since}"]
    if last:
        lines[0] += f": {'last' if len(by_place(lot)) == 1 else 'most were last'} seen in {last}"
    if memory := max((each.report.memory_bytes for each in lot if each.report), default=0):
        lines[0] += f"{',' if last else ':'} with up to {size(memory)} of memory"
    waiting = [
        each
        for each in situation.members
        if each.worker not in names and is_held_up(each, furthest)
    ]
    lines += bystander_lines(waiting)
    if downed:
        lines.append(f"{ranks(ids(downed))} went down after {'it' if len(lot) == 1 else 'them'}")
    if len(lot) == len(situation.members) > 1:
        lines.append("all went together, as when a job is killed, so none stands out")
    else:
        lines.append("killed, cut off from Redis, or in a native call that holds the GIL")
    return Finding(
        "silent",
        ids(lot),
        hosts_of(lot),
        since,
        last or None,
        "\n".join(lines),
        groups(lot, "culprit") + groups([*waiting, *downed], "waiting"),
        min(each.heard_at for each in lot),
    )
