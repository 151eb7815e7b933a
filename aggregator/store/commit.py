"""The writes of one commit, gathered for `lua/commit.lua`. Nothing here touches Redis."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, AnyStr

from runfold.core.limits import KIB
from runfold.core.stored.keys import GROUP, RunKeys
from runfold.core.stored.records import Totals, WindowRecord

NOTICE_VERSION = 1
NOTICES_KEPT = 10_000
DEAD_LETTERS_KEPT = 1_000
DEAD_LETTER_BYTES = 256 * KIB

_WORDS_PER_COMMAND = 4_000  # Even, and well under the 7,999 values at which Lua's unpack stops.
_HASH, _STREAM, _SORTED_SET, _SET, _STRING = "hxzst"


class Commit:
    def __init__(self, keys: RunKeys) -> None:
        self._keys = keys
        self.types = {keys.lease: _HASH, keys.meta: _HASH, keys.snapshots: _STREAM}
        self.words: list[Any] = []
        self.size = 0  # How many words its commands have in all.
        self.acknowledged: list[bytes] = []
        self.counts: Counter[str] = Counter()  # For monitoring, once the commit has been applied.
        self._notices: list[str] = []

    def finish(self, number: int, meta: Mapping[str, Any]) -> None:
        """Adds what ends a commit. Notices go last, so a subscriber finds all that they tell of."""
        keys = self._keys
        self._lines(_STREAM, ("XACK", keys.snapshots, GROUP), self.acknowledged, b"\n")
        self.set_fields(keys.meta, {**meta, "commit": number})
        for notice in self._notices:
            self._one(
                _STREAM, "XADD", keys.notices, "MAXLEN", "~", NOTICES_KEPT, "*", "data", notice
            )
            self._one(_STREAM, "PUBLISH", keys.notices, notice)

    def set_fields(self, key: str, fields: Mapping[Any, Any]) -> None:
        self._many(_HASH, ("HSET", key), list(chain.from_iterable(fields.items())))

    def set_texts(self, key: str, fields: Mapping[str, str]) -> None:
        """For a result's fields, whose names are printable and whose values are JSON."""
        self._lines(_HASH, ("HSET", key), list(chain.from_iterable(fields.items())), "\n")

    def remove_fields(self, key: str, names: Iterable[Any]) -> None:
        self._many(_HASH, ("HDEL", key), list(names))

    def notify(self, number: int, kind: str, attempt: int, iteration: int, **more: Any) -> None:
        about = {"attempt": attempt, "iteration": iteration, "revision": None, "status": None}
        notice = {"v": NOTICE_VERSION, "kind": kind, **about, **more, "n": number}
        self._notices.append(json.dumps(notice, separators=(",", ":")))

    # Snapshots

    def discard(self, entry_ids: Sequence[bytes]) -> None:
        self._lines(_STREAM, ("XDEL", self._keys.snapshots), entry_ids, b"\n")

    def dead_letter(self, about: Mapping[str, Any], data: bytes) -> None:
        fields = {**about, "size": len(data), "data": data[:DEAD_LETTER_BYTES]}
        head = "XADD", self._keys.dead, "MAXLEN", DEAD_LETTERS_KEPT, "*"
        self._one(_STREAM, *head, *chain.from_iterable(fields.items()))

    # Windows

    def save_window(self, iteration: int, record: WindowRecord, ids: Sequence[bytes]) -> None:
        if ids:
            self._one(_STRING, "APPEND", self._keys.held(iteration), b" ".join(ids) + b" ")
        self._one(_HASH, "HSET", self._keys.windows, iteration, record.pack())

    def set_waiting(self, iteration: int, waiting: bool) -> None:
        self._one(_SET, "SADD" if waiting else "SREM", self._keys.waiting, iteration)

    def forget_window(self, iteration: int) -> None:
        self._one(_STRING, "DEL", self._keys.held(iteration))
        self._one(_HASH, "HDEL", self._keys.windows, iteration)
        self._one(_SORTED_SET, "ZREM", self._keys.unsealed, iteration)

    # Results

    def add_result(self, iteration: int, fields: Mapping[str, str], published: float) -> None:
        self.replace_result(iteration, fields)
        self._one(_SORTED_SET, "ZADD", self._keys.current.iterations, iteration, iteration)
        self._one(_SORTED_SET, "ZADD", self._keys.unsealed, published, iteration)

    def replace_result(self, iteration: int, fields: Mapping[str, str]) -> None:
        self._one(_HASH, "DEL", self._keys.current.result(iteration))
        self.patch_result(iteration, fields)

    def patch_result(self, iteration: int, fields: Mapping[str, str]) -> None:
        self.set_texts(self._keys.current.result(iteration), fields)

    def copy_to_latest(self, iteration: int) -> None:
        current = self._keys.current
        self.types[current.latest] = _HASH
        self._one(_HASH, "COPY", current.result(iteration), current.latest, "REPLACE")

    def remove_from_result(self, iteration: int, names: Iterable[str]) -> None:
        self.remove_fields(self._keys.current.result(iteration), names)

    def remove_result(self, iteration: int) -> None:
        self._one(_HASH, "DEL", self._keys.current.result(iteration))
        self._one(_SORTED_SET, "ZREM", self._keys.current.iterations, iteration)

    def save_totals(self, totals: Totals, replacing: bool) -> None:
        key, iteration = self._keys.totals, totals.iteration
        if replacing:
            self._one(_SORTED_SET, "ZREMRANGEBYSCORE", key, iteration, iteration)
        self._one(_SORTED_SET, "ZADD", key, iteration, totals.pack())

    def archive(self, attempt: int, kept: int, iterations: Sequence[int]) -> None:
        """Moves the results past `kept` to the attempt's archive, with a copy of `latest`."""
        current, archive = self._keys.current, self._keys.archive(attempt)
        for iteration in iterations:
            self.types[archive.result(iteration)] = _HASH
            self._one(_HASH, "RENAME", current.result(iteration), archive.result(iteration))
        scored = [word for iteration in iterations for word in (iteration, iteration)]
        self._many(_SORTED_SET, ("ZADD", archive.iterations), scored)
        self.types[archive.latest] = _HASH
        self._one(_HASH, "COPY", current.latest, archive.latest, "REPLACE")
        for key in (current.iterations, self._keys.totals):
            self._one(_SORTED_SET, "ZREMRANGEBYSCORE", key, kept + 1, "+inf")

    def _one(self, kind: str, *command: Any) -> None:
        self.types[command[1]] = kind
        self.words.append(len(command))
        self.words += command
        self.size += len(command)

    def _many(self, kind: str, head: tuple[str, ...], words: Sequence[Any]) -> None:
        for start in range(0, len(words), _WORDS_PER_COMMAND):
            self._one(kind, *head, *words[start : start + _WORDS_PER_COMMAND])

    def _lines(
        self, kind: str, head: tuple[str, ...], words: Sequence[AnyStr], newline: AnyStr
    ) -> None:
        """As `_many`, for words that are one line each: redis-py takes a microsecond per word."""
        for start in range(0, len(words), _WORDS_PER_COMMAND):
            self.types[head[1]] = kind
            lines = newline.join(words[start : start + _WORDS_PER_COMMAND])
            self.words += -len(head) - 1, *head, lines
        self.size += len(words)
