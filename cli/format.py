"""Numbers and users' text, as they appear in a terminal.

Anything that a user wrote goes to rich as a `Text`, never as a `str`, which rich reads as markup.
"""

import math
from collections.abc import Sequence

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from runfold.core.text import render, strict_json

ALARM, WARNING, GOOD, QUIET = "bold red", "yellow", "green", "dim"

_PIPED_WIDTH = 10_000  # A pipe has no edge to wrap at.


def console(*, stderr: bool = False) -> Console:
    out = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not out.is_terminal:
        out.width = _PIPED_WIDTH
    return out


def print_block(block: RenderableType) -> None:
    """Prints without the spaces that pad each row, which would wrap wherever it is pasted."""
    out = console()
    for segments in out.render_lines(block, pad=False):
        line = Text.assemble(*((each.text, each.style or "") for each in segments))
        line.rstrip()
        out.print(line, soft_wrap=True)


def print_json(value: object) -> None:
    print(strict_json(value), flush=True)


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that none reaches the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def cell(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def number(value: float, digits: int = 6) -> str:
    """Whole numbers in full, others to `digits` significant digits."""
    if isinstance(value, int) or (abs(value) < 1e15 and value.is_integer()):
        return f"{int(value):,}"
    return f"{value:,.0f}" if 10**digits <= abs(value) < 1e15 else f"{value:,.{digits}g}"


def is_nonfinite(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def value_cell(value: object, digits: int = 6, longest: int = 60) -> Text:
    """A field's value. NaN and ±inf stand out, and a long item is cut short."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return Text(number(value, digits), ALARM if is_nonfinite(value) else "")
    text = value if isinstance(value, str) else render(value)
    return cell(text if len(text) <= longest else text[: longest - 1] + "…")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some_of(names: Sequence[str], most: int = 8) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return printable(", ".join(names[:most])) + more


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


def table(*headers: str, right: Sequence[str] = ()) -> Table:
    """The commands' plain table. The columns named in `right` hold numbers."""
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, header_style="bold")
    for header in headers:
        made.add_column(
            cell(header), justify="right" if header in right else "left", overflow="fold"
        )
    return made
