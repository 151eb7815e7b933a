"""Reading one run's folder, while a writer may be changing it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import numpy as np

from runfold.core.layers import body_in
from runfold.core.own_values import OwnValues
from runfold.core.stored.records import Layer, LayerBody, Place
from runfold.core.stored.tiers import OWN, SHELF, HistoryMark, SavedRecords
from runfold.history import parquet
from runfold.history.arrow import pa
from runfold.history.errors import Cause, HistoryError
from runfold.history.manifest import Manifest, Part, parse_run_file
from runfold.history.names import LOG, OWN_FILE, RECORDS, RESULTS, RUN_FILE, STAGED, WORKERS
from runfold.history.rows import Curve, Integers, Rows
from runfold.history.store import HistoryStore


class RunHistory:
    """One run's files. A run that has none reads as empty, and any fault is a `HistoryError`.

    It reads the save that `refresh` last found. If a writer has replaced a file of that save, the
    read goes on in the newest one from the iteration that it had come to, with no gap or repeat.
    `start` and `stop` are iterations, and `stop` is left out. `table` is one of those in `names`.
    One of `fields` that ends in a colon stands for all that start with it.
    """

    def __init__(self, store: HistoryStore, folder: str, name: str) -> None:
        self.name = name
        self.where = store.show(folder)
        self._store = store
        self._folder = folder
        self._found: tuple[str, Manifest] | None = None  # With the name of its file.
        self._last_read: dict[str, tuple[Part, Rows]] = {}  # By table, in order of iteration.

    @property
    def manifest(self) -> Manifest:
        return self._found[1] if self._found else self.refresh()

    def refresh(self) -> Manifest:
        """Finds the newest save. If there is no new one, that costs one listing."""
        newest = self._newest_manifest()
        while self._found is None or newest != self._found[0]:
            try:
                self._found = newest, self._load(newest)
            except HistoryError:
                tried, newest = newest, self._newest_manifest()
                if newest == tried:
                    raise
        return self._found[1]

    def require(self, mark: HistoryMark) -> None:
        """Raises unless this folder has all that the run in Redis has saved."""
        if self.manifest.origin != mark.origin or self.manifest.serial < mark.serial:
            self.refresh()
        if not self.manifest.serial:
            raise HistoryError(self.where, Cause.MISSING)
        if self.manifest.origin != mark.origin:
            raise HistoryError(self.where, Cause.FOREIGN, "it holds another run of that name")
        if self.manifest.serial < mark.serial:
            raise HistoryError(self.where, Cause.OUTDATED)

    def check_for_strangers(self) -> None:
        """Raises for a file that runfold did not write, and that a query would take for results."""
        for name in self._store.names(f"{self._folder}/{RESULTS}"):
            if name.endswith(".parquet") and name[0] != "." and not OWN_FILE.fullmatch(name):
                where = self._store.show(f"{self._folder}/{RESULTS}/{name}")
                raise HistoryError(where, Cause.FOREIGN, "move it out of the folder")

    def blocks(
        self,
        start: int = 0,
        stop: int | None = None,
        fields: Collection[str] | None = None,
        table: str = RESULTS,
    ) -> Iterator[Rows]:
        """Whole columns in little memory: the `curves()` of each block carry on those before."""

        def read(part: Part) -> list[Rows]:
            return self.read_part(table, part, fields)

        for groups, first in self._each_part(table, start, stop, read):
            for rows in groups:
                yield rows.within(first, stop)

    def files(
        self, start: int = 0, stop: int | None = None, fields: Collection[str] | None = None
    ) -> Iterator[list[Rows]]:
        """The same, of the results, with all of a file's blocks together."""
        read = partial(self.read_part, RESULTS, fields=fields)
        for groups, first in self._each_part(RESULTS, start, stop, read):
            yield [rows.within(first, stop) for rows in groups]

    def curves(
        self,
        fields: Collection[str],
        start: int = 0,
        stop: int | None = None,
        table: str = RESULTS,
    ) -> dict[str, Curve]:
        """Those of `fields` that have a row. It reads little else, so it is the fast way."""
        pieces: dict[str, list[Curve]] = defaultdict(list)
        for rows in self.blocks(start, stop, frozenset(fields), table):
            for field, curve in rows.curves():
                pieces[field].append(curve)
        return {field: Curve.joined(pieces[field]) for field in sorted(pieces)}

    def iterations(self, start: int = 0, stop: int | None = None, table: str = RESULTS) -> Integers:
        """Those that have a result, in rising order."""

        def read(part: Part) -> Integers:
            if part.iterations == part.last - part.first + 1:
                return np.arange(part.first, part.last + 1)
            return Rows.joined(self.read_part(table, part, {":iteration"})).iterations

        found = [own[own >= first] for own, first in self._each_part(table, start, stop, read)]
        joined = np.concatenate([np.empty(0, np.int64), *found])
        return joined if stop is None else joined[joined < stop]

    def hashes(
        self,
        start: int = 0,
        stop: int | None = None,
        selects: Callable[[str], bool] | None = None,
        table: str = RESULTS,
    ) -> Iterator[tuple[int, dict[str, str]]]:
        """Each iteration's result hash, as Redis had it, or the fields that `selects` chooses."""
        for rows in self.rows(table, start, stop):
            yield from (rows if selects is None else rows.with_fields(selects)).hashes()

    def workers(self, iteration: int, table: str = WORKERS) -> dict[str, dict[str, str]]:
        """Each worker's own fields, with their values as in a hash."""
        found: dict[str, dict[str, str]] = defaultdict(dict)
        for rows in self.rows(table, iteration, iteration + 1):
            cells = zip(rows.column("worker"), rows.names(), rows.texts(), strict=True)
            for worker, field, text in cells:
                found[worker][field] = text
        return dict(found)

    def records(self, start: int = 0, stop: int | None = None) -> dict[int, dict[str, bytes]]:
        """What Redis held of each iteration beside its hash, such as its layers and totals."""
        each_file = self.rows(RECORDS, start, stop)
        return {n: dict(by_name) for rows in each_file for n, by_name in rows.records()}

    def body(self, records: SavedRecords, layer: Layer) -> LayerBody | None:
        iteration = records.iteration
        if layer.place == Place.RESULT:
            stored = dict(self.hashes(iteration, iteration + 1)).get(iteration, {})
            return body_in(stored, layer.deltas)
        packed = records.by_layer(SHELF).get(layer.number)
        return LayerBody.unpack(packed) if packed else None

    def own_values(self, records: SavedRecords, layer: Layer) -> OwnValues | None:
        """Those of a layer that is alone in its result are only in `workers/`."""
        if layer.place != Place.RESULT:
            packed = records.by_layer(OWN).get(layer.number)
            return OwnValues.unpack(packed) if packed else None
        texts: dict[str, dict[str, str]] = {}
        for worker, fields in self.workers(records.iteration).items():
            for key, text in fields.items():
                texts.setdefault(key, {})[worker] = text
        return OwnValues.of_texts(texts) if texts else None

    def rows(self, table: str, start: int = 0, stop: int | None = None) -> Iterator[Rows]:
        """In order of iteration. The last file stays in memory, so neighbours come quickly."""

        def read(part: Part) -> Rows:
            last = self._last_read.get(table)
            if last is None or last[0] != part:
                last = part, Rows.joined(self.read_part(table, part)).by_iteration()
                self._last_read[table] = last
            return last[1]

        for rows, first in self._each_part(table, start, stop, read):
            end = len(rows) if stop is None else int(np.searchsorted(rows.iterations, stop))
            yield rows.slice(min(int(np.searchsorted(rows.iterations, first)), end), end)

    def read_part(
        self, table: str, part: Part, fields: Collection[str] | None = None
    ) -> list[Rows]:
        path, staged = f"{self._folder}/{table}/{part.name}", f"{self._folder}/{STAGED}/{part.name}"
        for place in (path, staged):  # It may move from the second to the first at any moment.
            try:
                return self._decode(place, part, fields)
            except HistoryError as error:
                if error.cause is not Cause.MISSING:
                    raise
        return self._decode(path, part, fields)

    def _decode(self, path: str, part: Part, fields: Collection[str] | None) -> list[Rows]:
        with self._store.open(path) as file, self._store.explaining(path):
            if (size := file.size()) != part.file_bytes:
                cause = Cause.DAMAGED if size < part.file_bytes else Cause.FOREIGN
                detail = f"it has {size} bytes, and was saved with {part.file_bytes}"
                raise HistoryError(self._store.show(path), cause, detail)
            # One request for a whole file, where an object store would get one for each row group.
            source = pa.BufferReader(file.read_buffer()) if fields is None else file
            try:
                return list(parquet.decode(source, part.checksums, fields))
            except (OSError, pa.ArrowException, ValueError) as error:
                file.read_at(1, 0)  # Raises if the fault is the store's, and not the file's.
                detail = " ".join(str(error).split())
                raise HistoryError(self._store.show(path), Cause.DAMAGED, detail) from None

    def _each_part(
        self, table: str, start: int, stop: int | None, read: Callable[[Part], Any]
    ) -> Iterator[tuple[Any, int]]:
        """What `read` gives for each file, and the first iteration that is new in it."""
        manifest = self.manifest
        while part := next((p for p in manifest.tables.get(table, ()) if p.last >= start), None):
            if stop is not None and max(start, part.first) >= stop:
                return
            try:
                found = read(part)
            except HistoryError:
                newest = self.refresh()
                if newest.origin != manifest.origin or part in newest.tables.get(table, ()):
                    raise
                manifest = newest
                continue
            yield found, start
            start = part.last + 1

    def _newest_manifest(self) -> str:
        names = self._store.names(f"{self._folder}/{LOG}")
        own = [name for name in names if name.endswith(".manifest") and OWN_FILE.fullmatch(name)]
        return max(own, default="")

    def _load(self, name: str) -> Manifest:
        run_file, path = f"{self._folder}/{RUN_FILE}", f"{self._folder}/{LOG}/{name}"
        if self._store.exists(run_file):
            parse_run_file(self._store.read(run_file), self._store.show(run_file))
            if not name:
                where = self._store.show(f"{self._folder}/{LOG}")
                raise HistoryError(where, Cause.MISSING, "copy the run's whole folder")
        if not name:
            return Manifest()
        manifest = Manifest.unpack(self._store.read(path), self._store.show(path))
        if manifest.name != self.name and manifest.name.lower() == self.name.lower():
            parent, _, own = self._folder.rpartition("/")
            if own not in self._store.names(parent):  # This file system ignores case.
                raise HistoryError(self.where, Cause.TAKEN, repr(manifest.name))
        return manifest
