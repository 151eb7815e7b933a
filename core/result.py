"""One iteration's merged metrics."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from runfold.core.stored.text import parse

# What every result hash says about its iteration; `:conflicts` stands only where there are some.
ABOUT = (
    ":iteration",
    ":status",
    ":workers",
    ":expected",
    ":missing",
    ":revision",
    ":attempt",
    ":time",
    ":conflicts",
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Result(Mapping[str, Any]):
    """A mapping of metric fields, such as `result["loss"]` and `result["return:p99"]`."""

    iteration: int
    status: str  # "complete" or "partial".
    workers: int
    expected: int
    missing: list[str]
    revision: int
    attempt: int
    time: float  # Of the last worker's flush, in Unix seconds.
    conflicts: list[str] = field(default_factory=list)
    _fields: dict[str, Any]

    @classmethod
    def _from_hash(cls, stored: Mapping[str, str]) -> Self:
        about: dict[str, Any] = {
            name[1:]: stored[name] if name == ":status" else parse(stored[name])
            for name in ABOUT
            if name in stored
        }
        fields = {name: parse(stored[name]) for name in sorted(stored) if name[0] != ":"}
        return cls(**about, _fields=fields)

    def __getitem__(self, name: str) -> Any:
        return self._fields[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        about = f"iteration {self.iteration}, {self.status}, {self.workers} of {self.expected}"
        return f"<Result of {about}: {self._fields!r}>"

    def nested(self) -> dict[str, Any]:
        """The fields split at `/`. A key that is also a prefix goes under `""`."""
        paths = {name: tuple(name.split("/")) for name in self._fields}
        prefixes = {path[:end] for path in paths.values() for end in range(1, len(path))}
        taken = prefixes | set(paths.values())
        root: dict[str, Any] = {}
        for name, path in paths.items():
            if path in prefixes:
                # Beside "a/", which has taken that place, "a" goes under "/": no part can be that.
                path = (*path, "/" if (*path, "") in taken else "")
            node = root
            for part in path[:-1]:
                node = node.setdefault(part, {})
            node[path[-1]] = self._fields[name]
        return root
