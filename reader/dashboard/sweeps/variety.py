"""Which settings and keys tell runs apart, and the groups that the runs fall into. Pure."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from runfold.reader.dashboard.sweeps.cells import SETTING, Cell, Row, split_metric, title_of

SEEDS = ":seeds"  # Groups the runs whose settings differ only in their seeds.

_SEED = re.compile(r"(?<![a-z])seeds?(?![a-z])|random_state", re.IGNORECASE)
_LABEL = re.compile(r"(dir|path|folder|file|name|\bout|output|[\W_]id|time|stamp|date)$", re.I)
_OUTCOME = re.compile("loss|acc|return|reward|score|f1|perplexity|error", re.IGNORECASE)
_HELD_OUT = re.compile("val|test", re.IGNORECASE)
_MOST_ABLATED = 2  # A run that stands alone in more settings than this is another experiment.


class Group(NamedTuple):
    """Runs that have the same cells in some columns."""

    name: str
    rows: list[Row]


class _Spread(NamedTuple):
    """How one setting varies."""

    column: str
    odd_runs: list[str]  # Those without its commonest value. To lack it is a value too.
    is_label: bool  # Such as an output folder.


def differing(rows: Sequence[Row]) -> list[str]:
    """The settings that are not the same in all the runs, the most telling first."""
    return [each.column for each in _spreads(rows)]


def swept(rows: Sequence[Row]) -> list[str]:
    """Of those, the ones that neither name each run nor merely set unrelated runs apart."""
    spreads = _spreads(rows)
    alone = Counter(each.odd_runs[0] for each in spreads if len(each.odd_runs) == 1)
    strangers = {run for run, count in alone.items() if count > _MOST_ABLATED}
    related = [row for row in rows if row.name not in strangers]
    apart = _of_one_experiment(related)
    found = [s.column for s in _spreads(related) if not (s.is_label or s.column in apart)]
    return found or [each.column for each in spreads]


def telling_keys(rows: Sequence[Row]) -> list[str]:
    """Those that most runs have come first, and among them what sounds like an outcome."""
    counts: Counter[str] = Counter()
    for row in rows:
        counts.update(row.metrics.keys())
    keys = [column for column in counts if split_metric(column)[1] == "last"]

    def rank(key: str) -> tuple[bool, bool, bool, str]:
        is_rare = 2 * counts[key] < len(rows)
        return is_rare, not _OUTCOME.search(key), not _HELD_OUT.search(key), key

    return sorted(keys, key=rank)


def grouped(rows: Sequence[Row], by: Sequence[str]) -> list[Group]:
    """In the order of their cells. `by` has columns, or `SEEDS`."""
    columns = [column for column in by if column != SEEDS]
    named = list(columns)
    if SEEDS in by:
        # Every difference parts runs, or an unrelated one could pass for a seed.
        others = [s.column for s in _spreads(rows) if not (s.is_label or _is_seed(s.column))]
        named += [column for column in swept(rows) if column in others and column not in columns]
        columns = list(dict.fromkeys(named + others))
    members: dict[tuple[str | None, ...], list[Row]] = defaultdict(list)
    for row in rows:
        members[tuple(_text(row.cell(column)) for column in columns)].append(row)
    in_order = sorted(members.values(), key=lambda own: _order(own[0], columns))
    names = [_name(own[0], named) for own in in_order]
    repeats = Counter(names)
    return [
        Group(name if name and repeats[name] == 1 else _name_by_run(name, own), own)
        for name, own in zip(names, in_order, strict=True)
    ]


def _spreads(rows: Sequence[Row]) -> list[_Spread]:
    texts: dict[str, dict[str, str]] = defaultdict(dict)  # By column and run.
    for row in rows:
        for column, cell in row.cells.items():
            texts[column][row.name] = cell.text
    odd = {}
    for column, by_run in texts.items():
        counts: Counter[str | None] = Counter(by_run.values())
        counts[None] = len(rows) - len(by_run)
        ((commonest, count),) = counts.most_common(1)
        if column.startswith(SETTING) and count < len(rows):
            odd[column] = [row.name for row in rows if by_run.get(row.name) != commonest]
    labels = _labels({column: texts[column] for column in odd})
    spreads = [_Spread(column, runs, column in labels) for column, runs in odd.items()]
    return sorted(spreads, key=lambda s: (s.is_label, _is_seed(s.column), -len(s.odd_runs)))


def _of_one_experiment(rows: Sequence[Row]) -> set[str]:
    """Settings with one value, where the runs that lack them lack most of the others too."""
    texts: dict[str, set[str]] = defaultdict(set)
    layouts = set()
    for row in rows:
        own = frozenset(column for column in row.cells if column.startswith(SETTING))
        layouts.add(own)
        for column in own:
            texts[column].add(row.cells[column].text)
    found = set()
    for column in (column for column, values in texts.items() if len(values) == 1):
        beside = set().union(*(layout for layout in layouts if column in layout))
        elsewhere = set().union(*(layout for layout in layouts if column not in layout))
        if 2 * len(beside & elsewhere) < len(beside):
            found.add(column)
    return found


def _labels(texts: Mapping[str, Mapping[str, str]]) -> set[str]:
    """Settings that sound like names, and name runs that the other settings tell apart anyway."""

    def is_unique(runs: Collection[str], columns: Collection[str]) -> bool:
        return len({tuple(texts[c].get(run) for c in columns) for run in runs}) == len(runs) > 2

    named = {c for c, runs in texts.items() if _LABEL.search(c) and is_unique(runs, [c])}
    return {column for column in named if is_unique(texts[column], texts.keys() - named)}


def _is_seed(column: str) -> bool:
    return _SEED.search(column) is not None


def _text(cell: Cell | None) -> str | None:
    return None if cell is None else cell.text


def _order(row: Row, columns: Sequence[str]) -> list[tuple[object, ...]]:
    return [(2,) if (cell := row.cell(column)) is None else cell.order() for column in columns]


def _name(row: Row, columns: Sequence[str]) -> str:
    cells = ((column, row.cell(column)) for column in columns)
    return ", ".join(
        f"{title_of(column)}={cell.text}" if column.startswith(SETTING) else cell.text
        for column, cell in cells
        if cell is not None
    )


def _name_by_run(name: str, rows: Sequence[Row]) -> str:
    """For a group whose cells are lacking, or don't tell it from another."""
    runs = rows[0].name + (f" and {len(rows) - 1:,} more" if len(rows) > 1 else "")
    return f"{name} ({runs})" if name else runs
