"""Changes turned into the commands of one commit, for `lua/commit.lua`. Nothing here sends them."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, assert_never

from runfold.aggregator import changes as change
from runfold.aggregator.changes import Change, TierChange
from runfold.core.limits import KIB
from runfold.core.stored.held import pack_held
from runfold.core.stored.keys import GROUP, RunKeys
from runfold.core.stored.records import Packable, pack_each
from runfold.core.stored.tiers import LAYERS, MARK_FIELD, SHELF, TOTALS

NOTICES_KEPT = 10_000
DEAD_LETTERS_KEPT = 1_000
DEAD_LETTER_BYTES = 256 * KIB

_WORDS_PER_COMMAND = 4_000  # Even, and well under the 7,999 values at which Lua's unpack stops.
_HASH, _STREAM, _SORTED_SET, _SET, _STRING = "hxzst"

_compact_json = json.JSONEncoder(separators=(",", ":")).encode


class Commit:
    """Commands that Redis will run all of, or none."""

    def __init__(self, keys: RunKeys, changes: Iterable[Change] = ()) -> None:
        self._keys = keys
        self.types = {keys.lease: _HASH, keys.meta: _HASH, keys.snapshots: _STREAM}
        self._text: list[str] = []  # Its words, a line each: redis-py is slow with many arguments.
        self._apart: list[Any] = []  # Those that can't be a line. An empty one stands for each.
        self.size = 0  # How many words its commands have in all.
        self.acknowledged: list[bytes] = []
        self.counts: Counter[str] = Counter()  # For monitoring, once the commit has been applied.
        self._notices: list[str] = []
        for each in changes:
            self.add(each)

    @property
    def is_empty(self) -> bool:
        return not (self._text or self.acknowledged or self._notices)

    @property
    def words(self) -> list[Any]:
        return ["\n".join([*self._text, ""]), *self._apart]

    def add(self, each: Change) -> None:
        keys, current = self._keys, self._keys.current
        match each:
            case change.Count(what, times):
                self.counts[what] += max(times, 0)
            case change.Acknowledge(entry_ids):
                self.acknowledged += entry_ids
            case change.Discard(entry_ids):
                self._entries(("XDEL", keys.snapshots), entry_ids)
            case change.Refusal():
                self._dead_letter(each)
            case change.SaveProcesses(processes):
                forgotten = self._set_records(keys.processes, processes)
                self._remove_fields(keys.beats, forgotten)
                self._remove_fields(keys.marks, forgotten)
            case change.ForgetBeats(names):
                self._remove_fields(keys.beats, names)
            case change.SetMeta(fields):
                self.set_fields(keys.meta, fields)
            case change.SaveWindow(iteration, record, added):
                if added:
                    self._one(_STRING, "APPEND", keys.held(iteration), pack_held(added))
                self._one(_HASH, "HSET", keys.windows, iteration, record.pack())
            case change.SetWaiting(iteration, is_waiting):
                self._one(_SET, "SADD" if is_waiting else "SREM", keys.waiting, iteration)
            case change.StartSealTimer(iteration, time):
                self._one(_SORTED_SET, "ZADD", keys.unsealed, time, iteration)
            case change.ForgetHeld(iteration):
                self._one(_STRING, "DEL", keys.held(iteration))
            case change.ForgetWindow(iteration):
                self._one(_STRING, "DEL", keys.held(iteration))
                self._one(_HASH, "HDEL", keys.windows, iteration)
                self._one(_SORTED_SET, "ZREM", keys.unsealed, iteration)
            case change.SaveStack(stack, is_new, shelved):
                self._set_scored(keys.layers, stack.iteration, stack.layers and stack, is_new)
                if shelved:
                    bodies = {keys.shelf_field(stack.iteration, n): e for n, e in shelved.items()}
                    self._set_records(keys.shelf, bodies)
            case change.SaveResult(iteration, fields, is_new):
                self._one(_HASH, "DEL", current.result(iteration))
                self._set_texts(current.result(iteration), fields)
                if is_new:
                    self._one(_SORTED_SET, "ZADD", current.iterations, iteration, iteration)
            case change.PatchResult(iteration, fields, removed):
                self._remove_fields(current.result(iteration), removed)
                self._set_texts(current.result(iteration), fields)
            case change.RemoveResult(iteration):
                self._one(_HASH, "DEL", current.result(iteration))
                self._one(_SORTED_SET, "ZREM", current.iterations, iteration)
            case change.SaveTotals(totals, is_new):
                self._set_scored(keys.totals, totals.iteration, totals, is_new)
            case change.DropTotals(first, last):
                self._one(_SORTED_SET, "ZREMRANGEBYSCORE", keys.totals, first, last)
            case change.UpdateLatest():
                self._update_latest(each)
            case change.Notice(fields):
                self._notices.append(_compact_json(fields))
            case change.DropArchive(attempt, iterations):
                archive = keys.archive(attempt)
                for key in [*map(archive.result, iterations), archive.latest]:
                    self._one(_HASH, "DEL", key)
                self._many(_SORTED_SET, ("ZREM", archive.iterations), iterations)
            case _:
                self._add_tier_change(each)

    def _add_tier_change(self, each: TierChange) -> None:
        keys = self._keys
        match each:
            case change.AddOwnValues(iteration, pieces):
                packed = b"".join([piece.pack() for piece in pieces])
                self._one(_STRING, "APPEND", keys.own(iteration), packed)
            case change.MarkUnsaved(stamps, withdrawn):
                words = [str(word) for pair in stamps.items() for word in reversed(pair)]
                self._lines(_SORTED_SET, ("ZADD", keys.unsaved), words)
                pairs = [word for iteration in withdrawn for word in (iteration, iteration)]
                self._many(_SORTED_SET, ("ZADD", keys.withdrawn), pairs)
            case change.SaveMark(mark):
                self.set_fields(keys.meta, {MARK_FIELD: mark.pack()})
            case change.MarkSaved(iterations):
                self._delete(_STRING, list(map(keys.own, iterations)))
                for key in (keys.unsaved, keys.withdrawn):
                    self._lines(_SORTED_SET, ("ZREM", key), list(map(str, iterations)))
            case change.Leave():
                self._leave(each)
            case change.BringBack():
                self._bring_back(each)
            case change.Spare(entry_ids):
                self._many(_SET, ("SADD", keys.spared), entry_ids)
            case change.DiscardSpared(entry_ids):
                self.add(change.Discard(entry_ids))
                self._delete(_SET, [keys.spared])
            case change.Restore():
                self._restore(each)
            case _:
                assert_never(each)

    def finish(self, number: int, meta: Mapping[str, Any]) -> None:
        """Adds what ends a commit. Notices go last, so a subscriber finds all that they tell of."""
        keys = self._keys
        self._entries(("XACK", keys.snapshots, GROUP), self.acknowledged)
        self.set_fields(keys.meta, {**meta, "commit": number})
        for notice in self._notices:
            self._one(
                _STREAM, "XADD", keys.notices, "MAXLEN", "~", NOTICES_KEPT, "*", "data", notice
            )
            self._one(_STREAM, "PUBLISH", keys.notices, notice)

    def set_fields(self, key: str, fields: Mapping[Any, Any]) -> None:
        self._many(_HASH, ("HSET", key), list(chain.from_iterable(fields.items())))

    def _dead_letter(self, refusal: change.Refusal) -> None:
        entry_id, header, reason, data = refusal
        fields: dict[str, object] = {"reason": reason, "entry": entry_id}
        if header:
            fields["worker"] = header.worker
            if header.iteration is not None:
                fields["iteration"] = header.iteration
        fields |= {"size": len(data), "data": data[:DEAD_LETTER_BYTES]}
        head = "XADD", self._keys.dead, "MAXLEN", DEAD_LETTERS_KEPT, "*"
        self._one(_STREAM, *head, *chain.from_iterable(fields.items()))
        self.counts["refused"] += 1

    def _update_latest(self, update: change.UpdateLatest) -> None:
        current = self._keys.current
        if update.copy_of is not None:
            self.types[current.latest] = _HASH
            self._one(_HASH, "COPY", current.result(update.copy_of), current.latest, "REPLACE")
        self._remove_fields(current.latest, update.removed)
        self._set_texts(current.latest, update.fields)
        self._set_records(self._keys.sources, update.sources)

    def _leave(self, leave: change.Leave) -> None:
        keys, stacks = self._keys, leave.stacks
        self._delete(_HASH, [keys.current.result(stack.iteration) for stack in stacks])
        for key in (keys.current.iterations, keys.layers, keys.totals):
            self._one(
                _SORTED_SET, "ZREMRANGEBYSCORE", key, stacks[0].iteration, stacks[-1].iteration
            )
        shelved = [(s.iteration, n) for s in stacks for e in s.layers for n in e.shelved()]
        self._remove_fields(keys.shelf, [keys.shelf_field(*each) for each in shelved])

    def _bring_back(self, back: change.BringBack) -> None:
        keys, (iteration, by_name) = self._keys, back.records
        for key, name in ((keys.layers, LAYERS), (keys.totals, TOTALS)):
            if name in by_name:
                self._one(_SORTED_SET, "ZADD", key, iteration, by_name[name])
        bodies = back.records.by_layer(SHELF).items()
        self.set_fields(keys.shelf, {keys.shelf_field(iteration, n): body for n, body in bodies})
        if back.fields:
            self.add(change.SaveResult(iteration, back.fields, is_new=True))

    def _restore(self, restore: change.Restore) -> None:
        keys = self._keys
        self._delete(_HASH, [*restore.hashes, keys.windows])
        self._delete(_STRING, list(map(keys.held, restore.windows)))
        self._delete(_SET, [keys.waiting, keys.spared])
        self._delete(_SORTED_SET, [keys.unsealed])
        for key, fields in restore.hashes.items():
            self.set_fields(key, fields)
        for key, fields in restore.boards.items():
            for name, value in fields.items():
                self._one(_HASH, "HSETNX", key, name, value)
        # Made anew, since a group that is only set back would deliver its pending entries twice.
        self._text += "4", "XGROUP", "DESTROY", keys.snapshots, GROUP
        self._text += "5", "XGROUP", "CREATE", keys.snapshots, GROUP, "0"

    def _delete(self, kind: str, keys: Sequence[str]) -> None:
        self.types.update(dict.fromkeys(keys, kind))
        for start in range(0, len(keys), _WORDS_PER_COMMAND):
            own = keys[start : start + _WORDS_PER_COMMAND]
            self._text += str(1 + len(own)), "DEL", *own
        self.size += len(keys)

    def _set_records(self, key: str, records: Mapping[str, Packable | None]) -> list[str]:
        """Returns the names of those that are None, which it removes."""
        removed = [name for name, record in records.items() if record is None]
        self._remove_fields(key, removed)
        self.set_fields(key, pack_each(records))
        return removed

    def _set_scored(self, key: str, iteration: int, record: Any, is_new: bool) -> None:
        if not is_new:
            self._one(_SORTED_SET, "ZREMRANGEBYSCORE", key, iteration, iteration)
        if record:
            self._one(_SORTED_SET, "ZADD", key, iteration, record.pack())

    def _set_texts(self, key: str, fields: Mapping[str, str]) -> None:
        """For a result's fields, whose names are printable and whose values are JSON."""
        self._lines(_HASH, ("HSET", key), list(chain.from_iterable(fields.items())))

    def _remove_fields(self, key: str, names: Iterable[Any]) -> None:
        self._many(_HASH, ("HDEL", key), list(names))

    def _one(self, kind: str, *command: Any) -> None:
        self.types[command[1]] = kind
        self.size += len(command)
        lines = self._text
        lines.append(str(len(command)))
        for word in command:
            line = "" if type(word) is bytes else str(word)
            if line and "\n" not in line:
                lines.append(line)
            else:
                lines.append("")
                self._apart.append(word)

    def _many(self, kind: str, head: tuple[str, ...], words: Sequence[Any]) -> None:
        for start in range(0, len(words), _WORDS_PER_COMMAND):
            self._one(kind, *head, *words[start : start + _WORDS_PER_COMMAND])

    def _lines(self, kind: str, head: tuple[str, ...], words: Sequence[str]) -> None:
        """As `_many`, for words that are known to be one line each."""
        for start in range(0, len(words), _WORDS_PER_COMMAND):
            self.types[head[1]] = kind
            own = words[start : start + _WORDS_PER_COMMAND]
            self._text += str(len(head) + len(own)), *head, "\n".join(own)
        self.size += len(words)

    def _entries(self, head: tuple[str, ...], entry_ids: Sequence[bytes]) -> None:
        self._lines(_STREAM, head, b" ".join(entry_ids).decode().split())
