"""The few file operations that a history needs, on a disk or an object store."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import unquote, urlencode

from runfold.config.history import HistoryAddress
from runfold.history.arrow import fs, pa
from runfold.history.errors import Cause, HistoryError

_BY_ERRNO = {
    errno.ENOENT: Cause.MISSING,
    errno.ESTALE: Cause.MISSING,  # NFS, for an open file that another host has deleted.
    errno.EACCES: Cause.DENIED,
    errno.EPERM: Cause.DENIED,
    errno.EROFS: Cause.DENIED,
    errno.ENOSPC: Cause.FULL,
    errno.EDQUOT: Cause.FULL,
}
# pyarrow gives an object store's errors no type of their own.
_REFUSALS = ("ACCESS_DENIED", "INVALID_ACCESS_KEY", "SIGNATURE_DOES_NOT", "UNAUTHENTICATED")
_GCS_RETRY_S = "15"  # Its own default is a quarter of an hour.


class HistoryStore:
    """A folder. Paths are relative to it, and every fault is a `HistoryError`.

    It reaches nothing until it is first used.
    """

    def __init__(self, address: HistoryAddress) -> None:
        self.address = address
        self._is_disk = address.scheme == "file"
        self._opened: Any = None

    def show(self, path: str) -> str:
        return self.address.show(self._full(path))

    def exists(self, path: str) -> bool:
        with self.explaining(path):
            return bool(self._files.get_file_info(self._full(path)).type != fs.FileType.NotFound)

    def names(self, folder: str) -> list[str]:
        """Of the files and folders in a folder, in order. One that does not exist has none."""
        return [info.base_name for info in self._list(folder, recursive=False)]

    def walk(self, folder: str) -> list[str]:
        """The paths of all the files under a folder, relative to it."""
        start = len(self._full(folder)) + 1
        return [info.path[start:] for info in self._list(folder, recursive=True) if info.is_file]

    def read(self, path: str) -> bytes:
        with self.explaining(path), self._files.open_input_stream(self._full(path), None) as file:
            return bytes(file.read())

    def open(self, path: str) -> Any:
        """For reading here and there. Read it inside `explaining`."""
        with self.explaining(path):
            return self._files.open_input_file(self._full(path))

    def write(self, path: str, data: Any) -> None:
        """Durably, and all or nothing. On a disk, its folder must exist."""
        full = self._full(path)
        with self.explaining(path):
            if not self._is_disk:
                with self._files.open_output_stream(full, compression=None) as stream:
                    stream.write(data)
                return
            draft = f"{full}_draft"
            try:
                with open(draft, "wb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                os.replace(draft, full)
            except OSError:
                with suppress(OSError):
                    os.remove(draft)
                raise
            _sync_folder(os.path.dirname(full))

    def make_folder(self, path: str) -> None:
        if self._is_disk:
            with self.explaining(path):
                os.makedirs(self._full(path), exist_ok=True)

    def move(self, source: str, target: str) -> None:
        with self.explaining(source):
            self._files.move(self._full(source), self._full(target))

    def move_folder(self, source: str, target: str, last: str) -> None:
        """An object store moves file by file, and the file `last` shows that all have come."""
        if self._is_disk:
            self.move(source, target)
            return
        for path in sorted(self.walk(source), key=lambda path: path == last):
            with self.explaining(f"{target}/{path}"):
                self._files.copy_file(
                    self._full(f"{source}/{path}"), self._full(f"{target}/{path}")
                )
        self.delete_folder(source)

    def delete(self, path: str) -> None:
        with self.explaining(path), suppress(FileNotFoundError):
            self._files.delete_file(self._full(path))

    def delete_folder(self, path: str) -> None:
        with self.explaining(path), suppress(FileNotFoundError):
            self._files.delete_dir(self._full(path))

    @contextmanager
    def explaining(self, path: str) -> Iterator[None]:
        try:
            yield
        except HistoryError:
            raise
        except (OSError, pa.ArrowException) as error:
            raise self._fault(path, error) from None

    def _fault(self, path: str, error: Exception) -> HistoryError:
        number = getattr(error, "errno", None)
        detail = os.strerror(number) if number else " ".join(str(error).split())
        for secret in filter(None, self.address.login.split(":")):
            detail = detail.replace(secret, "***").replace(unquote(secret), "***")
        if isinstance(error, FileNotFoundError):
            return HistoryError(self.show(path), Cause.MISSING)
        if any(word in detail for word in _REFUSALS):
            return HistoryError(self.show(path), Cause.DENIED, f"check the credentials ({detail})")
        return HistoryError(self.show(path), _BY_ERRNO.get(number or 0, Cause.UNREACHABLE), detail)

    def _list(self, folder: str, recursive: bool) -> list[Any]:
        wanted = fs.FileSelector(self._full(folder), allow_not_found=True, recursive=recursive)
        with self.explaining(folder):
            return sorted(self._files.get_file_info(wanted), key=lambda info: info.path)

    def _full(self, path: str) -> str:
        return f"{self.address.path.rstrip('/')}/{path}" if path else self.address.path

    @property
    def _files(self) -> Any:
        if self._opened is None:
            self._opened = fs.LocalFileSystem() if self._is_disk else _object_store(self.address)
        return self._opened


def _object_store(address: HistoryAddress) -> Any:
    defaults = {"retry_limit_seconds": _GCS_RETRY_S} if address.scheme == "gs" else {}
    login = f"{address.login}@" if address.login else ""
    bucket, query = address.path.partition("/")[0], urlencode(defaults | dict(address.options))
    return fs.FileSystem.from_uri(f"{address.scheme}://{login}{bucket}?{query}")[0]


def _sync_folder(folder: str) -> None:
    """Makes a new name in it last. Some network file systems can't, and don't need to."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
