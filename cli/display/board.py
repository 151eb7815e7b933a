"""The live table of `runfold tail`. Pure: results and a screen size in, a picture out."""

import math
from collections.abc import Sequence

from rich.console import Group
from rich.table import Table
from rich.text import Text

from runfold.cli.display.format import ALARM, QUIET, WARNING, cell, table, value_cell
from runfold.cli.display.keys import shown_fields
from runfold.cli.display.results import heading, troubles
from runfold.core.result import Result
from runfold.reader.fields import as_number, is_undefined, nonfinite
from runfold.reader.findings.finding import Finding, headline, is_mild
from runfold.reader.following.feed import NewestResults
from runfold.reader.patterns import Patterns
from runfold.reader.sources.health import RunHealth
from runfold.reader.wording import duration

_BARS = "▁▂▃▄▅▆▇█"
_NOTABLE_SKEW = 1.5
_FRAME_LINES = 5  # A blank line, the table's head and rule, a footnote, and the cursor's line.
_FINDINGS = 3
_GAP = 3  # Between two columns.


def board(
    recent: NewestResults,
    health: RunHealth,
    fault: str | None,
    keys: Patterns,
    size: tuple[int, int],
    findings: Sequence[Finding] = (),
) -> Group:
    latest, (width, height) = recent.latest, size
    head = [_heading(latest, health), *_warnings(recent, health, fault), *_in_brief(findings)]
    for each in head:
        each.truncate(width, overflow="ellipsis")
    if latest is None:
        return Group(*head)
    if not (fields := shown_fields(latest, keys)):
        return Group(*head, Text(), Text("no key to show so far", QUIET))
    room = max(1, height - len(head) - _FRAME_LINES)
    # Where not all fit, those with a NaN come first.
    kept = set(sorted(fields, key=lambda field: not nonfinite(field, latest))[:room])
    rows = _table([field for field in fields if field in kept], latest, recent.results, width)
    if len(kept) == len(fields):
        return Group(*head, Text(), rows)
    more = f"… and {len(fields) - len(kept):,} more; choose with --key"
    return Group(*head, Text(), rows, Text(more, QUIET))


def _heading(latest: Result | None, health: RunHealth) -> Text:
    if latest is None:
        waiting = Text("waiting for the first result", QUIET)
        return Text(", ").join([cell(health.run, "bold"), waiting])
    has_ended = bool(health.workers) and all(each.state == "closed" for each in health.workers)
    ending = health.ended_as or "finished"
    age = f"{duration(health.now - latest.time)} ago"
    when = Text(f"{ending} {age}" if has_ended else age, QUIET)
    return Text(", ").join([heading(health.run, latest), when])


def _warnings(recent: NewestResults, health: RunHealth, fault: str | None) -> list[Text]:
    found = [f"{fault}; trying again"] if fault else []
    if recent.latest is not None:
        found += troubles(recent.latest)
    if not health.aggregator and health.backlog + health.unpublished:
        found.append("no aggregator is serving this run")
    return [cell(text, ALARM) for text in found]


def _in_brief(findings: Sequence[Finding]) -> list[Text]:
    lines = [
        cell(headline(each), WARNING if is_mild(each) else ALARM) for each in findings[:_FINDINGS]
    ]
    if len(findings) > _FINDINGS:
        lines.append(Text(f"and {len(findings) - _FINDINGS:,} more; see `runfold why`", QUIET))
    return lines


def _table(fields: Sequence[str], latest: Result, results: Sequence[Result], width: int) -> Table:
    names = [cell(field, ALARM if nonfinite(field, latest) else "") for field in fields]
    values = [value_cell(latest[field], longest=max(10, width // 5)) for field in fields]
    notes = [_note(field, latest, results) for field in fields]
    name_width, trend_width, note_width = _shares(
        width - _widest(values, "value") - 3 * _GAP,
        [_widest(names, "metric"), max(len(results), len("trend")), _widest(notes, " ")],
    )
    rows = table("metric", "value", "trend", "", right=("value",))
    for column in rows.columns:
        column.no_wrap, column.overflow = True, "ellipsis"
    for field, name, value, note in zip(fields, names, values, notes, strict=True):
        if name.cell_len > name_width:  # Keys differ at their ends.
            name = Text(name.plain[-name_width:], name.style)
            while name.cell_len >= name_width:
                name = Text(name.plain[1:], name.style)
            name = Text("…" + name.plain, name.style)
        note.truncate(note_width, overflow="ellipsis")
        rows.add_row(name, value, sparkline(field, results[-trend_width:]), note)
    return rows


def _shares(room: int, wanted: Sequence[int]) -> list[int]:
    """The widest columns give way first, down to the width of a header."""
    cap = max(wanted)
    while cap > len("metric") and sum(min(each, cap) for each in wanted) > room:
        cap -= 1
    return [min(each, cap) for each in wanted]


def _widest(cells: Sequence[Text], header: str) -> int:
    return max(len(header), *(each.cell_len for each in cells))


def _note(field: str, latest: Result, results: Sequence[Result]) -> Text:
    if found := nonfinite(field, latest):
        return cell(found, ALARM)
    if is_undefined(field, latest):
        return Text("not in the last evaluation", QUIET)
    if results and field not in results[-1]:
        last = next((each for each in reversed(results) if field in each), None)
        when = f"before {results[0].iteration}" if last is None else f"at {last.iteration}"
        return Text(f"last logged {when}", QUIET)
    skew, rate = latest.get(f"{field}:skew"), latest.get(f"{field}:per_s")
    if isinstance(skew, int | float) and skew >= _NOTABLE_SKEW:
        return cell(f"worker {latest.get(f'{field}:slowest')} takes {skew:.1f}×", WARNING)
    return Text() if rate is None else Text.assemble(value_cell(rate, 4), "/s", style=QUIET)


def sparkline(field: str, results: Sequence[Result]) -> Text:
    """A bar for each iteration: `!` where it had a NaN or inf, yellow where it is partial."""
    numbers = [as_number(each.get(field)) for each in results]
    known = [number for number in numbers if number is not None and math.isfinite(number)]
    # Halved, since the range of two finite floats may not be finite.
    low, high = min(known, default=0.0) / 2, max(known, default=0.0) / 2
    line = Text()
    for result, number in zip(results, numbers, strict=True):
        if field in result and nonfinite(field, result):
            line.append("!", ALARM)
        elif number is None:
            line.append(" ")
        else:
            share = (number / 2 - low) / (high - low) if high > low else 0.5
            bar = _BARS[round(share * (len(_BARS) - 1))]
            line.append(bar, "cyan" if result.status == "complete" else WARNING)
    return line
