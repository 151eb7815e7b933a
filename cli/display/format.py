"""Numbers and users' text, as they appear in a terminal.

Anything that a user wrote goes to rich as a `Text`, never as a `str`, which rich reads as markup.
"""

import json
import logging
import math
import re
from collections.abc import Sequence
from contextlib import suppress

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from runfold.core.stored.text import render, strict_json
from runfold.reader.wording import printable

ALARM, WARNING, GOOD, QUIET = "bold red", "yellow", "green", "dim"

_PIPED_WIDTH = 10_000  # A pipe has no edge to wrap at.

# A URL that was taken for a path has lost one of its slashes.
_CREDENTIALS = re.compile(
    r"(?:(?<=://)|(?<=:/)(?!/))(?!USER:PASSWORD@)\S*(?=@)|(?<=password=)[^\s&'\"]+"
)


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


def print_aside(line: Text) -> None:
    """Writes a line of its own to stderr, in one piece, whatever else is writing there."""
    out = console(stderr=True)
    styled = (
        style.render(text) if style and out.color_system and not out.no_color else text
        for text, style, _ in line.render(out, end="\n")
    )
    # A row of spaces wraps only if the cursor is past the first column, as after a progress bar.
    # So this starts a new line exactly when one is needed, and erases nothing.
    fresh_line = " " * out.width + "\r" if out.is_terminal and not out.is_dumb_terminal else ""
    with suppress(OSError):  # The work goes on, whoever has stopped listening.
        out.file.write(fresh_line + "".join(styled))
        out.file.flush()


def without_credentials(text: str) -> str:
    """For a message that quotes arguments, among which a misplaced URL may be."""
    return _CREDENTIALS.sub("***", text)


def tell(message: str, style: str = "") -> None:
    print_aside(Text.assemble(("runfold: ", QUIET), cell(without_credentials(message), style)))


def print_json(value: object) -> None:
    print(strict_json(value), flush=True)


def cell(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def number(value: float, digits: int = 6) -> str:
    """Whole numbers in full, others to `digits` significant digits."""
    if isinstance(value, int) or (abs(value) < 1e15 and value.is_integer()):
        return f"{int(value):,}"
    return f"{value:,.0f}" if 10**digits <= abs(value) < 1e15 else f"{value:,.{digits}g}"


def literal(value: object) -> str:
    """As it is stored, except that a NaN or ±inf in a list or mapping reads as in `--json`."""
    return render(json.loads(strict_json(value)) if isinstance(value, list | dict) else value)


def value_cell(value: object, digits: int = 6, longest: int = 60) -> Text:
    """A field's value. NaN and ±inf stand out, and a long item is cut short."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        is_finite = isinstance(value, int) or math.isfinite(value)
        return Text(number(value, digits), "" if is_finite else ALARM)
    text = value if isinstance(value, str) else literal(value)
    return cell(text if len(text) <= longest else text[: longest - 1] + "…")


def table(*headers: str, right: Sequence[str] = ()) -> Table:
    """The commands' plain table. The columns named in `right` hold numbers."""
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, header_style="bold")
    for header in headers:
        made.add_column(
            cell(header), justify="right" if header in right else "left", overflow="fold"
        )
    return made


def log_to_stderr(level: int, pattern: str = "%(asctime)s %(levelname)-7s %(message)s") -> None:
    logging.basicConfig(format=pattern, datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("runfold").setLevel(level)
