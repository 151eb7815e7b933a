"""A run's record: the labels that users give it, and where it came from.

Workers each send a `Statement`, the aggregator makes one record of those, and users' edits are
kept apart and laid over it. So nothing that a worker sends later can undo an edit.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated, Any, Self

from runfold.core.limits import MAX_COMMAND_CHARS, MAX_NAME_CHARS, MAX_NOTES_CHARS, MAX_TAGS
from runfold.core.names import identifier
from runfold.core.schemas import Strict

RECORD_FIELD = "record"  # Of the run's `meta` hash.
LABELS = "group", "tags", "notes"

_TAG = "tag:"  # With a tag after it, a field of the `edits` hash. The others are group and notes.
_MOST_VERSIONS = 100

_Short = Annotated[str, Strict(max_length=MAX_NAME_CHARS)]
_Flag = Annotated[bool, Strict()]

Edits = Mapping[bytes, bytes]  # What was edited → the JSON of when, and of its new value.


@dataclass(frozen=True, slots=True)
class Statement:
    """What one process says of its run. None is what it does not say. Validated by pydantic."""

    group: _Short | None = None
    tags: Annotated[list[_Short], Strict(max_length=MAX_TAGS)] | None = None
    notes: Annotated[str, Strict(max_length=MAX_NOTES_CHARS)] | None = None
    host: _Short | None = None
    command: Annotated[str, Strict(max_length=MAX_COMMAND_CHARS)] | None = None
    commit: _Short | None = None
    dirty: _Flag | None = None
    versions: Annotated[dict[_Short, _Short], Strict(max_length=_MOST_VERSIONS)] | None = None

    def said(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in self.__slots__}
        return {name: value for name, value in values.items() if value is not None}


@dataclass(frozen=True)
class RunRecord:
    """A run that the first release stored has the empty one."""

    group: str | None = None
    tags: list[str] = field(default_factory=list)
    notes: str | None = None
    command: str | None = None  # As a shell would take it, with secrets masked.
    commit: str | None = None
    dirty: bool | None = None  # Whether tracked files differed from the commit.
    hosts: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def load(cls, stored: bytes | None, edits: Edits) -> Self:
        values = json.loads(stored) if stored else {}
        record = cls(**{name: values[name] for name in cls.__dataclass_fields__ if name in values})
        if not edits:
            return record
        edited = {name.decode(): json.loads(data) for name, data in edits.items()}
        tags = dict.fromkeys(record.tags, True)
        for name in sorted(edited, key=lambda name: (edited[name][0], name)):
            if name.startswith(_TAG):
                tags[name.removeprefix(_TAG)] = edited[name][1]
        texts: dict[str, Any] = {
            n: edited[n][1] or None for n in edited.keys() & {"group", "notes"}
        }
        return replace(record, tags=[tag for tag, is_on in tags.items() if is_on], **texts)


def edits_of(
    now: float, group: str | None, notes: str | None, tags: Mapping[str, bool]
) -> dict[bytes, bytes]:
    """None leaves a text as it is, and "" clears it. `tags` says which to put on or take off."""
    values = {"group": group, "notes": notes, **{_TAG + tag: on for tag, on in tags.items()}}
    return {n.encode(): json.dumps([now, v]).encode() for n, v in values.items() if v is not None}


def later_edits(edits: Edits, than: Edits) -> dict[bytes, bytes]:
    return {
        name: data
        for name, data in edits.items()
        if name not in than or json.loads(data)[0] > json.loads(than[name])[0]
    }


def checked_group(group: object) -> str:
    return identifier(group.strip() if isinstance(group, str) else group, "group")


def checked_tags(tags: object) -> tuple[str, ...]:
    """From several, or from one text. Commas part tags wherever they stand."""
    if isinstance(tags, bytes | Mapping):
        raise TypeError(f"tags must be text or a list of texts, not {type(tags).__name__}")
    several = tags if isinstance(tags, Iterable) and not isinstance(tags, str) else [tags]
    given = sorted(several, key=str) if isinstance(several, set | frozenset) else several
    texts = (each if isinstance(each, str) else identifier(each, "tag") for each in given)
    parts = (part.strip() for text in texts for part in text.split(","))
    found = tuple(dict.fromkeys(identifier(part, "tag") for part in parts if part))
    if len(found) > MAX_TAGS:
        raise ValueError(f"there are {len(found)} tags; the limit is {MAX_TAGS}")
    return found


def checked_notes(notes: object) -> str:
    if not isinstance(notes, str):
        raise TypeError(f"notes must be text, not {type(notes).__name__}")
    text = encodable(notes)
    if len(text) > MAX_NOTES_CHARS:
        raise ValueError(f"notes have {len(text)} characters; the limit is {MAX_NOTES_CHARS}")
    return text


def encodable(text: str) -> str:
    """An argument that was not UTF-8 has lone surrogates, which msgpack refuses."""
    return text.encode(errors="backslashreplace").decode()
