"""Counts, sizes, times and lists of names, as messages word them. Pure."""

import difflib
from collections.abc import Sequence


class NoMatchError(LookupError):
    """Says what matched nothing, and what may have been meant."""


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that none reaches the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some_of(texts: Sequence[str], most: int = 8, joint: str = ", ") -> str:
    more = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return printable(joint.join(texts[:most]) + more)


def workers_named(names: Sequence[str]) -> str:
    return f"worker{'s' if len(names) > 1 else ''} {some_of(names)}"


def duration(seconds: float) -> str:
    for unit, length_s in (("d", 86_400), ("h", 3_600), ("min", 60)):
        if seconds >= 2 * length_s:
            return f"{seconds // length_s:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def size(count_bytes: int) -> str:
    for unit, length in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count_bytes >= length:
            return f"{count_bytes / length:.1f} {unit}"
    return f"{count_bytes} B"


def near_names(typed: str, names: list[str], most: int = 3) -> list[str]:
    """Those that contain what was typed, then those spelled like it."""
    typed = typed.strip().casefold()
    folded = [name.casefold() for name in names]
    near = [name for name in folded if typed in name]
    near += difflib.get_close_matches(typed, folded, most)
    ranked = sorted((near.index(f), n) for f, n in zip(folded, names, strict=True) if f in near)
    return [name for _, name in ranked[:most]]


def did_you_mean(typed: str, names: list[str]) -> str:
    """Empty if none is near."""
    near = near_names(typed, names)
    return f"did you mean {' or '.join(map(repr, near))}?" if near else ""
