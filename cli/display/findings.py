"""Findings, as they appear in a terminal."""

from collections.abc import Iterator, Sequence

from rich.text import Text

from runfold.cli.display.format import ALARM, QUIET, WARNING, cell
from runfold.reader.findings.finding import Finding
from runfold.reader.findings.phrases import ranks
from runfold.reader.wording import counted

_SCREEN_LINES = 22
_LINES_OF_THE_FIRST, _LINES_OF_OTHERS = 12, 3
_LINE_CHARS = 300


def finding_lines(findings: Sequence[Finding], in_full: bool = False) -> Iterator[Text]:
    """Within one screen, unless `in_full`, which also gives each group's stack."""
    width, left = max((len(each.kind) for each in findings), default=0) + 2, _SCREEN_LINES
    for number, finding in enumerate(findings):
        lines = finding.detail.split("\n")
        if in_full:
            lines += _stack_lines(finding)
        else:
            lines = _shortened(lines, _LINES_OF_OTHERS if number else _LINES_OF_THE_FIRST)
            if (left := left - len(lines)) < 0:
                more = counted(len(findings) - number, "more finding")
                yield Text(f"and {more}; see --all", QUIET)
                return
        style = WARNING if finding.kind == "slow" else ALARM
        yield Text.assemble((finding.kind.ljust(width), style), cell(lines[0]))
        yield from (Text.assemble(" " * width, cell(line)) for line in lines[1:])


def _shortened(lines: list[str], most: int) -> list[str]:
    if len(lines) > most:
        lines = [*lines[: most - 1], f"and {len(lines) - most + 1:,} more lines; see --all"]
    return [line if len(line) <= _LINE_CHARS else line[: _LINE_CHARS - 1] + "…" for line in lines]


def _stack_lines(finding: Finding) -> Iterator[str]:
    for group in finding.groups:
        if group.stack:
            yield f"the stack of {ranks(group.workers)}, innermost last:"
            yield from (f"  {frame}" for frame in group.stack)
