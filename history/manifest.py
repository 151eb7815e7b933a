"""What a run's folder holds at one moment: a manifest for runfold, and run.json for all. Pure."""

import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise
from typing import Any, NamedTuple, Self

import msgpack

from runfold.core.stored.text import strict_json
from runfold.history.errors import Cause, HistoryError
from runfold.history.names import OWN_FILE

VERSION = 1

_EDITS_OF_A_SAVE, _EDITS_KEPT = 16, 256


class Part(NamedTuple):
    """One file of a table. It has all of the table's rows from `first` to `last`."""

    name: str
    first: int
    last: int
    iterations: int  # How many have a row.
    file_bytes: int
    memory_bytes: int
    checksums: bytes  # See parquet.py.


@dataclass(frozen=True)
class Manifest:
    """One save of a run. A run that has never been saved has the empty one."""

    name: str = ""  # When it was saved. A folder that has been renamed since goes by its own.
    origin: str = ""  # Drawn at the first save.
    serial: int = 0  # Counts the saves.
    saved_at: float = 0.0  # In Unix seconds, by the writer's clock.
    tables: Mapping[str, list[Part]] = field(default_factory=dict)  # In order, and apart.
    # Copies of the run's small hashes, by the last word of their keys in Redis: `meta` (with the
    # state and the configs), `latest`, `processes`, `beats` and so on. So a run's outline, health,
    # latest values and config come from files through the code that gets them from Redis, with no
    # lease, no backlog and no dead letters.
    hashes: Mapping[str, Mapping[bytes, bytes]] = field(default_factory=dict)
    described: Mapping[str, Any] = field(default_factory=dict)  # The rest of run.json.
    # For those who follow a run: [serial, first, last] of the results that the last saves edited.
    edited: Sequence[Sequence[int]] = ()
    edited_since: int = 0  # The serial after which `edited` lacks nothing.

    def pack(self) -> bytes:
        values = vars(self) | {"version": VERSION, "described": strict_json(self.described)}
        return zlib.compress(msgpack.packb(values), 1)

    @classmethod
    def unpack(cls, data: bytes, where: str) -> Self:
        try:
            values = msgpack.unpackb(zlib.decompress(data))
            _check_version(values, where)
            tables = {name: [Part(*p) for p in parts] for name, parts in values["tables"].items()}
            values |= {"tables": tables, "described": json.loads(values["described"])}
            manifest = cls(**{name: values[name] for name in cls.__dataclass_fields__})
        except (zlib.error, ValueError, TypeError, KeyError):
            raise HistoryError(where, Cause.DAMAGED) from None
        names = [part.name for parts in tables.values() for part in parts]
        if any(".." in table for table in tables) or not all(map(OWN_FILE.fullmatch, names)):
            raise HistoryError(where, Cause.FOREIGN, "it names a file outside its folder")
        return manifest

    def with_edits(self, iterations: Sequence[int]) -> Self:
        """Notes that this save edited these results, which are in rising order."""
        breaks = [(a, b) for a, b in pairwise(iterations) if b > a + 1]
        widest = sorted(sorted(breaks, key=lambda gap: gap[0] - gap[1])[: _EDITS_OF_A_SAVE - 1])
        ends = [*iterations[:1], *chain.from_iterable(widest), *iterations[-1:]]
        edited = [*self.edited, *([self.serial, *ends[n : n + 2]] for n in range(0, len(ends), 2))]
        since = max([self.edited_since, *(each[0] for each in edited[:-_EDITS_KEPT])])
        return replace(self, edited=edited[-_EDITS_KEPT:], edited_since=since)

    def run_file(self) -> bytes:
        head = {"version": VERSION, "name": self.name, "saved_at": self.saved_at}
        plain = json.loads(strict_json(head | dict(self.described)))
        return json.dumps(plain, indent=2).encode() + b"\n"


def parse_run_file(data: bytes, where: str) -> dict[str, Any]:
    try:
        described = json.loads(data)
    except ValueError:
        raise HistoryError(where, Cause.DAMAGED, "it is not JSON") from None
    _check_version(described, where)
    return dict(described)


def _check_version(values: Any, where: str) -> None:
    version = values.get("version") if isinstance(values, dict) else None
    if not isinstance(version, int):
        raise HistoryError(where, Cause.FOREIGN, "it has no version")
    if version > VERSION:
        raise HistoryError(where, Cause.LATER_VERSION, f"it has version {version}")
