"""`failed`: an uncaught exception, and those who went down after it. Pure."""

from collections import defaultdict
from collections.abc import Sequence

from runfold.core.stacks import frames_of
from runfold.reader.findings.finding import Finding
from runfold.reader.findings.phrases import ranks, who
from runfold.reader.findings.situation import Member, Situation, hosts_of
from runfold.reader.findings.whereabouts import (
    LOST_PEER,
    bystander_lines,
    ended_at,
    groups,
    has_failed_itself,
    has_lost_a_peer,
    has_outrun,
    heartbeat_s,
    ids,
    is_held_up,
    place,
    where,
)

_MOST_FINDINGS = 20
_MESSAGE_LINES, _TRACEBACK_LINES = 3, 6
_SAME_MOMENT_S = 0.05  # An end is dated by its report, which takes a moment to arrive.


def find_failed(situation: Situation) -> list[Finding]:
    """One for each exception and line, with all who raised it."""
    failed = [each for each in situation.members if has_failed_itself(each)]
    if not failed:
        return []
    first = min(failed, key=ended_at)
    alike = defaultdict(list)
    for member in failed:
        assert member.ending and first.ending
        cause = member.ending.error, where(member)
        if cause == (first.ending.error, where(first)) or not _echoes(member, first):
            alike[cause].append(member)
    causes = sorted(alike.values(), key=lambda each: min(map(ended_at, each)))[:_MOST_FINDINGS]
    blamed = {member.worker for each in alike.values() for member in each}
    others = [each for each in situation.members if each.worker not in blamed]
    return [_finding(each, [] if at else others) for at, each in enumerate(causes)]


def went_down_after(member: Member, failed: Member) -> bool:
    """Whether it ended with no more work done, as when a launcher stops the other ranks."""
    is_later = ended_at(member) >= ended_at(failed) - 2 * heartbeat_s(member)
    return is_later and not has_outrun(member, failed)


def of_lost_peers(situation: Situation) -> list[Finding]:
    """For workers whose collective failed, while nothing shows who is to blame."""
    victims = [each for each in situation.members if has_lost_a_peer(each)]
    if not victims:
        return []
    first = min(victims, key=ended_at)
    gone = [each for each in situation.members if each.ending and not has_lost_a_peer(each)]
    gone = [each for each in gone if ended_at(each) <= ended_at(first) + _SAME_MOMENT_S]
    if any(each.ending and each.ending.how == "stopped" for each in gone):
        return []  # What breaks after a Ctrl-C is no failure.
    everyone = max(situation.world_size or 0, len(situation.members))
    if everyone == 1:  # It had no peer to lose.
        return [_finding(victims, [])]
    if gone and len(gone) + len(victims) == everyone:
        return [_of_early_close(gone, victims)]
    lines = [
        f"a collective failed on {ranks(ids(victims))}, at iteration {first.next_iteration}, "
        f"in {where(first)}",
        "another worker died or never came, and nothing shows which",
        *_exception_lines(first),
    ]
    detail, since = "\n".join(lines), first.next_iteration
    shown = groups(victims, "waiting")
    return [Finding("failed", [], [], since, where(first), detail, shown, ended_at(first))]


def _of_early_close(gone: Sequence[Member], victims: Sequence[Member]) -> Finding:
    """As by `sys.exit`, or when a rank has fewer batches than the others."""
    first, since = min(victims, key=ended_at), min(each.next_iteration for each in gone)
    lines = [
        f"{who(gone)} closed at iteration {since}, while others still had work to do",
        f"a collective then failed on {ranks(ids(victims))}, in {where(first)}",
        *_exception_lines(first),
    ]
    detail, shown = "\n".join(lines), groups(victims, "waiting")
    return Finding("failed", ids(gone), hosts_of(gone), since, None, detail, shown, ended_at(first))


def _echoes(member: Member, first: Member) -> bool:
    assert member.ending
    return bool(LOST_PEER.search(member.ending.message)) and went_down_after(member, first)


def _finding(culprits: Sequence[Member], others: Sequence[Member]) -> Finding:
    first = min(culprits, key=ended_at)
    exception, *more = _exception_lines(first)
    at = f", in {where(first)}" if place(first) else ""
    lines = [f"{who(culprits)}, at iteration {first.next_iteration}{at}: {exception}", *more]
    downed = [
        each
        for each in others
        if (each.state == "silent" or (each.ending and each.ending.how != "closed"))
        and went_down_after(each, first)
    ]
    waiting = [each for each in others if is_held_up(each, first)]
    if downed:
        lines.append(f"{ranks(ids(downed))} went down after it")
    lines += bystander_lines(waiting)
    assert first.ending
    frames = frames_of(first.ending.traceback)
    # A library's frames matter only where the user's end.
    shown = [each for each in frames[:-1] if not each.is_library] + list(frames[-1:])
    if len(shown) > 1:
        lines += [
            "traceback, innermost last:",
            *(f"  {each}" for each in shown[-_TRACEBACK_LINES:]),
        ]
    return Finding(
        "failed",
        ids(culprits),
        hosts_of(culprits),
        first.next_iteration,
        where(first) or None,
        "\n".join(lines),
        groups(culprits, "culprit") + groups([*downed, *waiting], "waiting"),
        ended_at(first),
    )


def _exception_lines(member: Member) -> list[str]:
    """Of a long message the first line and the last, where a re-raised exception has its own."""
    assert member.ending
    first, *more = [line for line in member.ending.message.split("\n") if line.strip()] or [""]
    if len(more) > _MESSAGE_LINES:
        more = ["…", *more[1 - _MESSAGE_LINES :]]
    return [f"{member.ending.error}: {first}" if first else member.ending.error, *more]
