"""One thing that is wrong with a run."""

from dataclasses import dataclass, field
from typing import Any, Literal

Kind = Literal["failed", "hung", "silent", "slow", "nonfinite", "diverged"]


@dataclass(frozen=True)
class StackGroup:
    """Workers that are in the same place."""

    workers: list[str]
    role: Literal["culprit", "waiting", "other"]
    where: str  # Empty if they have sent no stack.
    stack: list[str] = field(default_factory=list)  # Of one of them, outermost first.
    timers: list[str] = field(default_factory=list)  # Those that are open, outermost first.


@dataclass(frozen=True)
class Finding:
    """What is wrong, who is behind it, since when, and where.

    Attributes:
        kind: `failed`, `hung`, `silent`, `slow`, `nonfinite` or `diverged`.
        workers: The culprits' ids, never those who wait for them. Empty if nobody stands out.
        hosts: The culprits' hosts, where they are known.
        since: The iteration at which it began, if that is known.
        where: A function with its file and line, or a key, if either is known.
        detail: All of it in words. The first line stands alone, and any others add to it.
        groups: The stacks behind it, equal ones together, the culprits' first.
    """

    kind: Kind
    workers: list[str]
    hosts: list[str]
    since: int | None
    where: str | None
    detail: str
    groups: list[StackGroup] = field(default_factory=list, repr=False)
    # When it began, by the server's clock. Only what halts a worker has one.
    _began: float | None = field(default=None, repr=False, compare=False)
    _is_over: bool = field(default=False, repr=False, compare=False)  # It has ended by itself.


def as_json(finding: Finding) -> dict[str, Any]:
    """As `runfold why --json` prints it."""
    names = ("kind", "workers", "hosts", "since", "where", "detail")
    return {name: getattr(finding, name) for name in names}


def headline(finding: Finding) -> str:
    """In one line, such as "hung: rank 1 on node7, for 66 s, since iteration 14"."""
    first, *_ = finding.detail.split("\n")
    return f"{finding.kind}: {first}"


def is_mild(finding: Finding) -> bool:
    """Whether the run goes on with sound numbers all the same."""
    return finding.kind == "slow" or finding._is_over
