"""What a worker tells of itself apart from its metrics: where it is, and how it is getting on.

Each worker has one report in Redis, which the next replaces. As in `records.py`, fields are only
ever added at the end. Every text and collection has a limit, so a report has a fixed size.
"""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import msgpack

from runfold.core.stored.records import Packable

GUESTS = ":guests"  # They come and go, so they share one report, which only shows that they work.
REPORT_EVERY_S = 5.0
ANYWHERE = ""  # Among a report's pauses, the longest of all.

_STAMP_DIGITS = 13


@dataclass(slots=True)
class Profile(Packable):
    """Where a worker's stack samples fell over some steps. Each step weighs about the same."""

    first: int = -1  # Iterations.
    last: int = -1
    steps: int = 0
    samples: int = 0
    step_s: float = 0.0  # The median, for one iteration.
    waiting: float = 0.0  # The share of samples in which it waited for other workers or a device.
    places: dict[str, float] = field(default_factory=dict)  # The commonest, with their shares.


@dataclass(slots=True)
class Ending(Packable):
    """How a worker's Producer ended."""

    how: str  # "closed", "failed", or "stopped" by Ctrl-C.
    ago_s: float = 0.0  # Before the report.
    error: str = ""  # The exception's type.
    message: str = ""
    traceback: str = ""  # A stack; see `stacks.py`.


@dataclass(slots=True)
class WorkerReport(Packable):
    """One worker at one moment."""

    process: str
    host: str
    pid: int = 0
    heartbeat_s: float = 1.0
    memory_bytes: int = 0  # The most that it has had resident.
    iteration: int | None = None  # The last that it has flushed.
    idle_s: float = 0.0  # Since it last logged or flushed anything, or else since it began.
    rhythm_s: float | None = None  # Nine in ten of its gaps in progress are shorter. None at first.
    pauses: dict[str, float] = field(default_factory=dict)  # By line, its longest pause there.
    timers: list[str] = field(default_factory=list)  # Those that are open, outermost first.
    stack: str = ""  # The commonest of the last few seconds; see `stacks.py`.
    is_moving: bool = False  # Its stack keeps changing.
    profile: Profile | None = None  # Of its latest steps.
    past: bytes = b""  # Profiles that cover all its steps, from `pack_profiles`.
    ending: Ending | None = None
    at: float = 0.0  # When Redis got it, by the server's clock. Set on reading.
    is_computing: bool = False  # Its thread has kept a core busy since the report before.

    @classmethod
    def from_list(cls, values: list[Any]) -> Self:
        report: Any = cls(*values[: len(cls.__slots__)])
        report.profile = report.profile and Profile.from_list(report.profile)
        report.ending = report.ending and Ending.from_list(report.ending)
        return report  # type: ignore[no-any-return]


def merged(profiles: Sequence[Profile]) -> Profile:
    """One for several that follow each other."""
    samples, steps = sum(each.samples for each in profiles), sum(each.steps for each in profiles)
    whole = Profile(profiles[0].first, profiles[-1].last, steps, samples)
    for each in profiles:
        weight = each.samples / (samples or 1)
        whole.step_s += each.step_s * each.steps / (steps or 1)
        whole.waiting += weight * each.waiting
        for place, share in each.places.items():
            whole.places[place] = whole.places.get(place, 0.0) + weight * share
    return whole


def pack_profiles(profiles: Iterable[Profile]) -> bytes:
    """Apart from the rest, since only a look at earlier iterations has to decode them."""
    return zlib.compress(msgpack.packb([profile.pack() for profile in profiles]))


def unpack_profiles(data: bytes) -> list[Profile]:
    return [Profile.unpack(each) for each in msgpack.unpackb(zlib.decompress(data))] if data else []


def stamped(at: float, data: bytes) -> bytes:
    """A bulletin as `post.lua` stores it: the server's time in milliseconds, then its bytes."""
    return b"%0*d" % (_STAMP_DIGITS, 1000 * at) + data


def unstamped(stored: bytes) -> tuple[float, bytes]:
    return int(stored[:_STAMP_DIGITS]) / 1000, stored[_STAMP_DIGITS:]


def stored_reports(stored: Mapping[bytes, bytes]) -> dict[str, WorkerReport]:
    """By worker, from a run's hash of reports. One that can't be decoded is left out."""
    reports = {}
    for worker, value in stored.items():
        try:
            at, data = unstamped(value)
            report = WorkerReport.unpack(data)
        except (ValueError, TypeError, KeyError):
            continue
        report.at = at
        reports[worker.decode(errors="replace")] = report
    return reports
