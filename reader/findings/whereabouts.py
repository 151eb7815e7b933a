"""Where members are and how they ended: what `failed`, `hung` and `silent` all ask."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from runfold.core.stacks import CodePlace, frames_of, place_of
from runfold.reader.findings.finding import StackGroup
from runfold.reader.findings.phrases import ranks
from runfold.reader.findings.situation import Member

# What gloo, NCCL and Python's own barriers say when another worker is gone, or never comes.
LOST_PEER = re.compile(
    r"by peer|connection (closed|reset)|broken ?(pipe|barrier)|timed? ?out|remote process|abort",
    re.IGNORECASE,
)
_BACKENDS = re.compile(r"gloo|nccl", re.IGNORECASE)
_MOST_GROUPS = 20
_HELD_UP_S = 2.0
_IN_FLIGHT_S, _MOST_IN_FLIGHT = 0.5, 50  # What a worker has flushed but not yet sent.


class _Position(NamedTuple):
    """What follows from a stack and its timers. Thousands of workers share a few of these."""

    stack: str
    timers: tuple[str, ...]
    place: CodePlace | None
    words: str
    waits: bool


@lru_cache(1024)
def _position_at(stack: str = "", *timers: str) -> _Position:
    found = place_of(frames_of(stack), timers)
    words = ", inside ".join([str(found), *timers[-1:]] if found else timers[-1:])
    return _Position(stack, timers, found, words, bool(found and found.waits_in))


def _position(member: Member) -> _Position:
    if (report := member.report) is None:
        return _position_at()
    if report.ending and report.ending.how == "failed":
        # It may have come between two looks, so the timers last seen say nothing about it.
        return _position_at(report.ending.traceback)
    return _position_at(report.stack, *report.timers)


def place(member: Member) -> CodePlace | None:
    return _position(member).place


def where(member: Member) -> str:
    """Such as "read_shard (data.py:41), inside time/data". Empty if nothing is known."""
    return _position(member).words


def is_waiting(member: Member) -> bool:
    return _position(member).waits or has_lost_a_peer(member)


def has_lost_a_peer(member: Member) -> bool:
    """Whether it failed only because a collective did."""
    if not (ending := member.ending) or ending.how != "failed":
        return False
    if ending.message.startswith("CUDA error"):  # Its own device's, also if a kernel timed out.
        return False
    in_collective = _position(member).waits or _BACKENDS.search(ending.message)
    return bool(in_collective and LOST_PEER.search(f"{ending.error} {ending.message}"))


def has_failed_itself(member: Member) -> bool:
    return bool(member.ending and member.ending.how == "failed") and not has_lost_a_peer(member)


def ended_at(member: Member) -> float:
    """When it closed or failed, or else was last heard from."""
    return (
        member.report.at - member.ending.ago_s
        if member.report and member.ending
        else member.heard_at
    )


def heartbeat_s(member: Member) -> float:
    return member.report.heartbeat_s if member.report else 1.0


def has_outrun(member: Member, other: Member) -> bool:
    """Whether it has gone further than it could while in step with the other."""
    rhythm_s = member.report.rhythm_s if member.report else None
    in_flight = min(_MOST_IN_FLIGHT, _IN_FLIGHT_S / rhythm_s) if rhythm_s else 0
    return member.next_iteration > other.next_iteration + 2 + in_flight


def is_held_up(member: Member, by: Member) -> bool:
    """Whether it lives, and has been waiting since the other stopped."""
    is_idle = member.report is not None and member.report.idle_s >= _HELD_UP_S
    return member.state == "live" and is_idle and is_waiting(member) and not has_outrun(member, by)


def by_place(members: Iterable[Member]) -> list[list[Member]]:
    """Those at the same line together, the most first."""
    alike = defaultdict(list)
    for member in members:
        alike[where(member)].append(member)
    return sorted(alike.values(), key=len, reverse=True)


def groups(
    members: Iterable[Member], role: Literal["culprit", "waiting", "other"]
) -> list[StackGroup]:
    """Those with equal stacks together, the most first."""
    alike = defaultdict(list)
    for member in members:
        alike[_position(member)].append(member)
    largest = sorted(alike.items(), key=lambda item: -len(item[1]))[:_MOST_GROUPS]
    return [
        StackGroup(ids(each), role, at.words, list(map(str, frames_of(at.stack))), list(at.timers))
        for at, each in largest
    ]


def ids(members: Iterable[Member]) -> list[str]:
    return [each.worker for each in members]


def bystander_lines(members: Sequence[Member], are_waiting: bool = True) -> Iterator[str]:
    """Such as "ranks 0 and 2-63 wait in backward (train.py:88)"."""
    for each in by_place(members)[:_MOST_GROUPS]:
        if all(member.state != "live" for member in each):
            verb = "waited" if are_waiting else "was" if len(each) == 1 else "were"
        elif are_waiting:
            verb = "waits" if len(each) == 1 else "wait"
        else:
            verb = "is" if len(each) == 1 else "are"
        at = f"in {text}" if (text := where(each[0])) else "in an unknown place"
        yield f"{ranks(ids(each))} {verb} {at}"
