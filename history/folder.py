"""A history: the folder that has a folder for each run."""

from contextlib import suppress

from runfold.config.history import HistoryAddress
from runfold.core.stored.folders import prefix_folder, run_folder, run_in
from runfold.history.errors import Cause, HistoryError
from runfold.history.manifest import parse_run_file
from runfold.history.names import LOG, RUN_FILE
from runfold.history.reading import RunHistory
from runfold.history.store import HistoryStore
from runfold.history.writing import RunWriter


class History:
    """The runs of one prefix. It reaches nothing until it is used, and raises `HistoryError`."""

    def __init__(self, address: HistoryAddress, prefix: str) -> None:
        self.address = address
        self._store = HistoryStore(address)
        self._folder = prefix_folder(prefix)

    def check(self) -> None:
        """Raises unless the history's folder is there."""
        if not self._store.exists(""):
            raise HistoryError(str(self.address), Cause.MISSING)
        if self.address.path.rpartition("/")[2].startswith("run=") and self._store.exists(RUN_FILE):
            remedy = "name the folder that it is in"
            raise HistoryError(str(self.address), Cause.ONE_RUN, remedy)

    def run_names(self) -> list[str]:
        """The most recently saved first. A damaged run is listed, and says so when it is read."""
        found = []
        for folder in self._store.names(self._folder):
            if not folder.startswith("run="):
                continue
            name, saved_at, path = run_in(folder), 0.0, f"{self._path(folder)}/{RUN_FILE}"
            try:
                described = parse_run_file(self._store.read(path), self._store.show(path))
            except HistoryError as error:
                if error.cause is Cause.UNREACHABLE:
                    raise
                if error.cause is Cause.MISSING and not (name and self.has_run(name)):
                    continue
            else:
                with suppress(KeyError, TypeError, ValueError):
                    name, saved_at = name or str(described["name"]), float(described["saved_at"])
            if name and run_folder(name) == folder:
                found.append((-saved_at, name))
        return [name for _, name in sorted(found)]

    def has_run(self, name: str) -> bool:
        folder = self._folder_of(name)
        return self._store.exists(f"{folder}/{RUN_FILE}") or any(
            file.endswith(".manifest") for file in self._store.names(f"{folder}/{LOG}")
        )

    def run(self, name: str) -> RunHistory:
        return RunHistory(self._store, self._folder_of(name), name)

    def writer(self, name: str) -> RunWriter:
        """Takes a run's folder over from any earlier writer, and makes it if there is none."""
        return RunWriter(self._store, self._folder_of(name), name)

    def remove(self, name: str) -> None:
        # The log goes first, which stops any writer.
        self._store.delete_folder(f"{self._folder_of(name)}/{LOG}")
        self._store.delete_folder(self._folder_of(name))

    def rename(self, old: str, new: str) -> None:
        if self.has_run(new):
            raise HistoryError(self.run(new).where, Cause.TAKEN)
        if not self.has_run(old):
            raise HistoryError(self.run(old).where, Cause.MISSING)
        self.writer(old)  # Stops any other.
        self.remove(new)  # Whatever a writer left that never saved.
        self._store.move_folder(self._folder_of(old), self._folder_of(new), last=RUN_FILE)
        self.writer(new).save({})

    def _folder_of(self, name: str) -> str:
        return self._path(run_folder(name))

    def _path(self, folder: str) -> str:
        return f"{self._folder}/{folder}" if self._folder else folder
