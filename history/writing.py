"""Writing one run's folder, with no lock and no append, while an earlier writer may still be at it.

- No file but run.json is ever written twice: each name starts with its writer's.
- A save is a manifest, and the one with the highest name stands. Writers' names rise.
- A writer leaves a claim and then reads the newest manifest. It writes a manifest and then looks
  for a later claim. So either a successor starts from that save, or the writer learns of the
  successor and stops, before it has deleted anything or reported anything as saved.
- New files wait in `private/staged` until their save stands, and a successor clears that folder.
  So a writer that wakes up late can't move into sight what its successor does not know.
"""

import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count, pairwise
from typing import Any, NamedTuple

import numpy as np

from runfold.history import compaction, parquet
from runfold.history.errors import Cause, HistoryError
from runfold.history.manifest import Manifest, Part
from runfold.history.names import LOG, OWN_FILE, RESULTS, RUN_FILE, STAGED, WRITER_CHARS
from runfold.history.reading import RunHistory
from runfold.history.rows import Integers, Rows
from runfold.history.store import HistoryStore


class Edit(NamedTuple):
    """A change to one table: `rows` take the place of all that it has of `iterations`."""

    iterations: Iterable[int]  # Every iteration of `rows`, and any that is to have none.
    rows: Rows


class _Staged(RunHistory):
    """A run's tables as its writer has them."""

    def __init__(
        self, store: HistoryStore, folder: str, name: str, tables: Mapping[str, list[Part]]
    ) -> None:
        super().__init__(store, folder, name)
        self._staged = Manifest(tables=tables)

    def refresh(self) -> Manifest:
        return self._staged

    def forget(self) -> None:
        self._last_read.clear()


class RunWriter:
    """The one writer of a run's folder, from when it is made until another is.

    Make it before reading what it is to save, so that a later writer always has later news.
    After a `HistoryError`, make a new one.
    """

    def __init__(self, store: HistoryStore, folder: str, name: str) -> None:
        self._store = store
        self._folder = folder
        self._numbers = count()
        self._saved = RunHistory(store, folder, name)
        self._saved.refresh()  # Leaves no claim in a folder that it can't read.
        # By the clock too, so as to outrank the writers of a removed run that had this name.
        turn = max([time.time_ns() // 10**6, *(int(w[:12], 16) + 1 for w in self._claimants())])
        self._name = f"{turn:012x}{os.urandom(4).hex()}"
        for inner in (LOG, STAGED):
            store.make_folder(self._path(inner))
        store.write(self._path(LOG, f"{self._name}.claim"), b"")
        self.manifest = self._saved.refresh()
        self.tables = dict(self.manifest.tables)  # As the next save will have them.
        self.staged = _Staged(store, folder, name, self.tables)
        self._edited_results: set[int] = set()
        self._unsaved: set[str] = set()  # The names of files that no manifest has.
        self._is_tidy = False

    def stage(self, edits: Mapping[str, Edit]) -> None:
        """Adds edits to the next save. Until then only `staged` reads them."""
        with self.undoing_on_failure():
            for table, edit in edits.items():
                changed = np.unique(np.fromiter(edit.iterations, np.int64))
                self.tables[table] = list(self._edited(table, changed, edit.rows))
                if table == RESULTS:
                    self._edited_results.update(changed.tolist())
            self._unstage(self._unsaved - {p.name for own in self.tables.values() for p in own})

    @contextmanager
    def undoing_on_failure(self) -> Iterator[None]:
        """Or each try on a full disk would leave less room for the next."""
        try:
            yield
        except Exception:
            with suppress(HistoryError):
                self._unstage(set(self._unsaved))
            raise

    def save(
        self,
        edits: Mapping[str, Edit],
        *,
        hashes: Mapping[str, Mapping[bytes, bytes]] | None = None,
        described: Mapping[str, Any] | None = None,
        saved_at: float | None = None,
    ) -> Manifest:
        """Makes these edits and the staged ones durable, all or none."""
        before = self.manifest
        with self.undoing_on_failure():
            self._check_claim()
            self.stage(edits)
            manifest = replace(
                before,
                name=self._saved.name,
                origin=before.origin or os.urandom(8).hex(),
                serial=before.serial + 1,
                saved_at=saved_at or time.time(),
                tables={table: parts for table, parts in sorted(self.tables.items()) if parts},
                hashes=before.hashes if hashes is None else hashes,
                described=before.described if described is None else described,
            ).with_edits(sorted(self._edited_results))
            stem = self._stem(manifest)
            self._unsaved.add(f"{stem}.json")
            self._store.write(self._path(STAGED, f"{stem}.json"), manifest.run_file())
        # From here on the save may stand, even if its write seems to fail.
        self._unsaved, self._edited_results = set(), set()
        self._store.write(self._path(LOG, f"{stem}.manifest"), manifest.pack())
        self._check_claim()
        self.manifest = manifest
        self._tidy(before)
        self.staged.forget()
        return manifest

    def _edited(self, table: str, changed: Integers, edit: Rows) -> Iterator[Part]:
        bytes_each = edit.memory_bytes / max(1, len(changed))
        for stretch in compaction.plan(self.tables.get(table, []), changed, bytes_each):
            if not stretch.is_changed:
                yield from stretch.parts
                continue
            pieces = [rows for part in stretch.parts for rows in self._kept(table, part, changed)]
            pieces.append(edit.within(stretch.first, stretch.last + 1))
            if sum(map(len, pieces)):
                rows = Rows.joined(pieces)
                pieces.clear()
                yield from self._stage(rows)

    def _kept(self, table: str, part: Part, changed: Integers) -> list[Rows]:
        groups = self._saved.read_part(table, part)
        gone = changed[(part.first <= changed) & (changed <= part.last)]
        return [g.where(~np.isin(g.iterations, gone)) for g in groups] if len(gone) else groups

    def _unstage(self, names: set[str]) -> None:
        self._unsaved -= names
        self._delete({f"{STAGED}/{name}" for name in names})

    def _stage(self, rows: Rows) -> Iterator[Part]:
        """Writes one file, or several if the rows are far too many for one."""
        iterations = _distinct(rows.iterations)
        files = min(len(iterations), max(1, round(rows.memory_bytes / compaction.FULL_BYTES)))
        for start, stop in pairwise(len(iterations) * n // files for n in range(files + 1)):
            first, last = int(iterations[start]), int(iterations[stop - 1])
            own = rows.within(first, last + 1).by_field()
            name, data = f"{self._name}-{next(self._numbers)}.parquet", parquet.encode(own)
            self._store.write(self._path(STAGED, name), data)
            self._unsaved.add(name)
            sizes = stop - start, data.size, own.memory_bytes
            yield Part(name, first, last, *sizes, parquet.checksums(data))

    def _tidy(self, before: Manifest) -> None:
        """Deletes what the last save replaced, and then moves its files to their places."""
        stem, parts = self._stem(self.manifest), _paths(self.manifest)
        wanted = {f"{LOG}/{self._name}.claim", f"{LOG}/{stem}.manifest", f"{STAGED}/{stem}.json"}
        wanted |= parts | {f"{STAGED}/{os.path.basename(path)}" for path in parts}
        if self._is_tidy:
            present = _paths(before) | {f"{LOG}/{self._stem(before)}.manifest"}
        else:
            # An earlier writer may have stopped anywhere, or be about to move what it has staged.
            staged = {f"{STAGED}/{name}" for name in self._store.names(self._path(STAGED))}
            self._delete(staged - wanted)
            present = set(self._store.walk(self._folder))
        self._delete(present - wanted)
        for path in sorted(parts - present):
            self._place(path)
        self._store.move(self._path(STAGED, f"{stem}.json"), self._path(RUN_FILE))
        self._is_tidy = True

    def _delete(self, paths: set[str]) -> None:
        """Never a later writer's file, nor one that runfold did not write."""
        for path in sorted(paths):
            name = os.path.basename(path)
            if OWN_FILE.fullmatch(name) and name[:WRITER_CHARS] <= self._name:
                self._store.delete(self._path(path))

    def _place(self, path: str) -> None:
        table, name = os.path.split(path)
        self._store.make_folder(self._path(table))
        try:
            self._store.move(self._path(STAGED, name), self._path(path))
        except HistoryError as error:
            if error.cause is not Cause.MISSING:
                raise
            if not self._store.exists(self._path(path)):  # Or another writer has just moved it.
                raise HistoryError(self._store.show(self._path(path)), Cause.MISSING) from None

    def _check_claim(self) -> None:
        if max(self._claimants(), default="") != self._name:
            raise HistoryError(self._saved.where, Cause.SUPERSEDED)

    def _claimants(self) -> list[str]:
        names = filter(OWN_FILE.fullmatch, self._store.names(self._path(LOG)))
        return [name[:WRITER_CHARS] for name in names if name.endswith(".claim")]

    def _stem(self, manifest: Manifest) -> str:
        return f"{self._name}-{manifest.serial:012}"

    def _path(self, *inner: str) -> str:
        return "/".join([self._folder, *inner])


def _paths(manifest: Manifest) -> set[str]:
    return {f"{table}/{part.name}" for table, parts in manifest.tables.items() for part in parts}


def _distinct(iterations: Integers) -> Integers:
    """As `np.unique`, without sorting every row where the iterations lie close together."""
    first, last = int(iterations.min()), int(iterations.max())
    if last - first > 8 * len(iterations):
        return np.unique(iterations)
    is_there = np.zeros(last - first + 1, bool)
    is_there[iterations - first] = True
    return np.flatnonzero(is_there) + first
