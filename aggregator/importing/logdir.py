"""A run for each folder of event files."""

import hashlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgpack
import numpy as np

from runfold.aggregator.importing.event_file import EventFile, Fingerprint
from runfold.aggregator.importing.events import EventReader
from runfold.aggregator.importing.homes import ORIGIN_FIELD, Home, home_of
from runfold.aggregator.importing.results import ImportedRun
from runfold.config.settings import Settings
from runfold.core.limits import MAX_NAME_CHARS
from runfold.core.nearest import nearest_name

_NOT_IMPORTED = "there is a run of that name that was not imported"
_LOGGED_TO = "workers have logged to that run since it was imported"
_OTHER_FILES = "that run was imported from {}, which this folder lacks or has changed"


@dataclass
class Imported:
    """What has become of one folder."""

    run: str
    folder: str
    points: int = 0  # That the run has.
    added: int = 0  # Of those, by this import.
    warnings: list[str] = field(default_factory=list)
    refused: str | None = None  # Why the run was left as it is.


def event_folders(
    logdir: Path, on_error: Callable[[OSError], None]
) -> Iterator[tuple[Path, list[Path]]]:
    """Each folder that has event files, and those in the order in which TensorBoard reads them."""
    # Links come last, so that one such as `latest` neither makes a second run nor names the first.
    roots, seen = [logdir], set()
    for root in roots:
        for folder, inner, names in os.walk(root, onerror=on_error):
            if (real := os.path.realpath(folder)) in seen:
                inner.clear()
                continue
            seen.add(real)
            inner.sort()
            roots += (path for name in inner if (path := Path(folder, name)).is_symlink())
            events = (n for n in names if "tfevents" in n and not n.endswith(".profile-empty"))
            if files := [Path(folder, name) for name in sorted(events)]:
                yield Path(folder), files


def name_for(folder: Path, logdir: Path, base: str | None) -> str:
    """Its path within `logdir`, with what no run's name may have replaced."""
    parts = [*filter(None, [base]), *folder.relative_to(logdir).parts]
    path = "/".join(parts) or os.path.basename(os.path.abspath(logdir)) or "logs"
    name = nearest_name(path)
    if len(name) <= MAX_NAME_CHARS:
        return name
    return f"{name[: MAX_NAME_CHARS - 9]}~{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def import_folder(settings: Settings, name: str, paths: Sequence[Path]) -> Imported:
    """The files are all read again, so a run is always what one import of them would give."""
    outcome = Imported(name, str(paths[0].parent))
    with home_of(settings, name) as home:
        origin = None if home.stored is None else home.stored.get("meta", {}).get(ORIGIN_FIELD)
        if home.stored is not None and origin is None:
            outcome.refused = _NOT_IMPORTED
            return outcome
        listed, outcome.points, *_ = msgpack.unpackb(origin) if origin else ([], 0)
        known = [Fingerprint(*each) for each in listed]
        if changed := _changed_file(known, paths):
            outcome.points, outcome.refused = 0, _OTHER_FILES.format(changed)
        elif not known or _sizes(paths) != [each.size for each in known]:
            _update(home, known, paths, outcome)
    return outcome


def _changed_file(known: Sequence[Fingerprint], paths: Sequence[Path]) -> str | None:
    """One that the run has values from, and that does not begin as it did."""
    by_name = {EventFile.name_of(path): path for path in paths}
    for each in known:
        if each.name not in by_name:
            return each.name
        with EventFile(by_name[each.name]) as file:
            if file.fingerprint(each.size) != each:
                return each.name
    return None


def _sizes(paths: Sequence[Path]) -> list[int]:
    return [path.stat().st_size if path.exists() else -1 for path in paths]


def _update(
    home: Home, known: Sequence[Fingerprint], paths: Sequence[Path], outcome: Imported
) -> None:
    reader, read = _read(paths, known, outcome.warnings)
    if read == known:
        return
    if home.is_logged_to:
        outcome.refused = _LOGGED_TO
        return
    points = reader.points
    stands = points.standing()
    outcome.warnings += _losses(reader, int(stands.sum()))
    outcome.points = int(stands.sum())
    outcome.added = sum(int(stands[file.new : file.stop].sum()) for file in points.files)
    if not (outcome.points or points.config or home.stored):
        outcome.warnings.append("it has nothing that runfold keeps, so no run was made")
        return
    run, stored = ImportedRun(points, stands), home.stored or {}
    hashes = stored | {"edits": stored.get("edits", {})} | run.small_hashes(time.time())
    origin = msgpack.packb([read, outcome.points])
    kept = {k: v for k, v in stored.get("meta", {}).items() if not k.startswith(b"config:")}
    hashes["meta"] = kept | hashes["meta"] | {ORIGIN_FIELD: origin}
    every_step = np.unique(np.asarray(points.steps)[stands])
    home.write(run, points.touched_steps(stands) if home.keeps_results else every_step, hashes)


def _read(
    paths: Sequence[Path], known: Sequence[Fingerprint], warnings: list[str]
) -> tuple[EventReader, list[Fingerprint]]:
    reader, read, known_bytes = EventReader(), [], {each.name: each.size for each in known}
    for path in paths:
        try:
            file = EventFile(path)
        except OSError as error:
            warnings.append(f"{path.name} can't be read: {error.strerror}")
            continue
        with file:
            reader.read(file, known_bytes.get(file.name, 0))
            if file.good_until:
                read.append(file.fingerprint(file.good_until))
        if file.skipped_bytes:
            warnings.append(f"{file.name} is damaged: {file.skipped_bytes:,} bytes were skipped")
        if rest := file.size - file.good_until:
            warnings.append(
                f"{file.name} is cut, damaged or still being written: "
                f"its last {rest:,} bytes are no whole record"
            )
    return reader, read


def _losses(reader: EventReader, standing: int) -> Iterator[str]:
    storable = int(reader.points.storable().sum())
    left_out = dict(reader.left_out)
    left_out["values with a negative or huge step, or no time"] = len(reader.points) - storable
    left_out["values that later ones replace, as after a restart"] = storable - standing
    if listed := [f"{what} ({count:,})" for what, count in left_out.items() if count]:
        yield f"left out: {', '.join(listed)}"
    if reader.cut_texts:
        yield f"cut to 64 KiB: texts ({reader.cut_texts:,})"
    if renamed := [f"{tag[:60]!r} is {key[:60]!r}" for tag, key in reader.renamed.items()]:
        more = f", and {len(renamed) - 3:,} more" if len(renamed) > 3 else ""
        yield f"tags that can't be keys are renamed: {', '.join(renamed[:3])}{more}"
