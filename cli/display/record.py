"""A run's record and config, as lines of a name and a value."""

from collections.abc import Iterator, Mapping
from typing import Any

from rich.table import Table
from rich.text import Text

from runfold.cli.display.format import QUIET, cell, literal
from runfold.core.stored.run_record import RunRecord
from runfold.reader.comparing.summaries import settings_of
from runfold.reader.wording import some_of


def labels_table(record: RunRecord) -> Table | None:
    """Its group, tags and notes, if it has any."""
    return _table(dict(_labels(record)))


def record_table(record: RunRecord, config: Mapping[str, Any]) -> Table | None:
    dirty = " with uncommitted changes" if record.dirty else ""
    origin = {
        "command": record.command,
        "commit": record.commit and record.commit + dirty,
        "hosts": some_of(record.hosts),
        "versions": ", ".join(map(" ".join, record.versions.items())),
    }
    settings = {name: literal(value) for name, value in settings_of(config, "config/")}
    texts = {name: cell(text) for name, text in (origin | settings).items() if text}
    return _table(dict(_labels(record)) | texts)


def _labels(record: RunRecord) -> Iterator[tuple[str, Text]]:
    if record.group:
        yield "group", cell(record.group)
    if record.tags:
        yield "tags", cell(", ".join(record.tags))
    if record.notes:
        yield "notes", Text("\n").join(map(cell, record.notes.splitlines()))


def _table(texts: Mapping[str, Text]) -> Table | None:
    rows = Table.grid(padding=(0, 3))
    rows.add_column(overflow="fold")
    rows.add_column(overflow="fold")
    for name, text in texts.items():
        rows.add_row(cell(name, QUIET), text)
    return rows if texts else None
