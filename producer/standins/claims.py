"""Which names are taken, and by which launch: on the server, and in a folder on this machine."""

import hashlib
import os
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import psutil

from runfold.config.redis.announced import announced_history
from runfold.config.redis.client import Script, Server
from runfold.config.settings import Settings
from runfold.core.stored.folders import prefix_folder, run_folder
from runfold.core.stored.keys import RunKeys, alias_key
from runfold.core.stored.records import Process
from runfold.core.stored.reports import stored_reports
from runfold.producer.process.identity import identify

_CLAIM = Script("runfold.producer.standins", "claim")
_START_SKEW_S = 60.0  # Between the ranks of one launch, where no heartbeat tells more.


@dataclass(frozen=True)
class Place:
    """This process's place in its launch."""

    rank: str
    world_size: int | None
    launch: str  # Equal for all its ranks.
    is_unique: bool  # Otherwise the same command, run again, has the same `launch`.

    @classmethod
    def here(cls, settings: Settings) -> Self:
        own = identify(
            worker=None,
            world_size=None,
            guest=False,
            resume_from=None,
            launch=None,
            default_launch=settings.launch,
        )
        if own.lone or own.guest or own.world_size == 1:
            return cls("0", 1, own.process, True)
        job = (own.launch or "").rsplit("/", 2)[0]  # Each of a job's agents has a restart count.
        variables = "SLURM_STEP_ID", "TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT"
        marks: list[object] = [job, own.world_size, *map(os.environ.get, variables)]
        if os.environ.get("LOCAL_WORLD_SIZE") == str(own.world_size):
            # On one host, torchrun's temporary folder for this attempt: FOLDER/RANK/error.json.
            marks.append(Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent.parent)
        return cls(own.worker, own.world_size, _digest(*marks), bool(job))


class Claim(NamedTuple):
    """A name that is this launch's."""

    name: str
    is_resumed: bool
    last_step: int  # Of the run that it resumes; -1 if that has none.
    is_first: bool  # No other rank of the launch has made it yet.


class FolderClaims:
    """What was claimed through this `spool_dir`. It is all there is to go by with no server.

    It also outlasts a local server that lives in memory. A folder that can't be written knows
    nothing.
    """

    def __init__(self, settings: Settings, place: Place) -> None:
        self._folder = settings.spool_dir / "names"
        self._prefix = settings.prefix
        self._place = place

    def claim(self, name: str, resumes: bool) -> Claim | None:
        """None if the name is taken, and is not to be resumed."""
        if self.mark(name):
            return Claim(name, False, -1, True)
        place, launch = self._place, self._path("run", name) / self._place.launch
        with suppress(OSError):
            if place.is_unique or launch.stat().st_mtime > _process_began() - _START_SKEW_S:
                (launch / place.rank).touch(exist_ok=False)
                return Claim(name, False, -1, False)
        return Claim(name, True, self.last_step(name), True) if resumes else None

    def mark(self, name: str) -> bool:
        """False if the name had a mark already."""
        path = self._path("run", name)
        draft = path.with_suffix(f".{os.urandom(8).hex()}")
        try:
            (draft / self._place.launch).mkdir(parents=True)
            (draft / self._place.launch / self._place.rank).touch()
            draft.rename(path)  # It fails if another process has been quicker.
        except OSError:
            shutil.rmtree(draft, ignore_errors=True)
            return not os.path.exists(path)
        return True

    def has(self, name: str) -> bool:
        return os.path.exists(self._path("run", name))

    def name_of(self, alias: str) -> str | None:
        return self._read("alias", alias) or None

    def remember(self, alias: str, name: str) -> None:
        self._write("alias", alias, name)

    def last_step(self, name: str) -> int:
        return int(text) if (text := self._read("step", name)).isdecimal() else -1

    def note_step(self, name: str, step: int) -> None:
        self._write("step", name, str(step))

    def _path(self, kind: str, text: str) -> Path:
        return self._folder / f"{kind}-{_digest(self._prefix, text)}"

    def _read(self, kind: str, text: str) -> str:
        with suppress(OSError, ValueError):
            return self._path(kind, text).read_text(encoding="utf-8")
        return ""

    def _write(self, kind: str, text: str, content: str) -> None:
        path = self._path(kind, text)
        draft = path.with_suffix(f".{os.urandom(8).hex()}")
        with suppress(OSError):
            draft.write_text(content, encoding="utf-8")
            draft.replace(path)


class ServerClaims:
    """The calls of `FolderClaims`, answered by Redis within the rights of a worker."""

    def __init__(
        self, settings: Settings, place: Place, server: Server, folder: FolderClaims
    ) -> None:
        self._settings = settings
        self._place = place
        self._server = server
        self._folder = folder
        self._history = announced_history(server, settings.prefix) or settings.history_address

    def claim(self, name: str, resumes: bool) -> Claim | None:
        place, keys = self._place, RunKeys(self._settings.prefix, name)
        window_ms = -1 if place.is_unique else int(1000 * (time.time() - _process_began()))
        when = window_ms, int(1000 * self._settings.silence_s)
        what = int(self._is_in_history(name)), int(resumes)
        outcome, last_step, is_first = self._server.call(
            _CLAIM,
            [keys.claim, keys.marks, keys.beats],
            [place.launch, place.rank, *when, *what, self._last_step(keys) if resumes else -1],
        )
        if outcome == b"taken":
            return None
        self._folder.mark(name)
        is_resumed = outcome == b"resumed"
        return Claim(name, is_resumed, int(last_step) if is_resumed else -1, bool(is_first))

    def has(self, name: str) -> bool:
        keys, client = RunKeys(self._settings.prefix, name), self._server.client
        is_here = client.hget(keys.claim, "turn") or client.hgetall(keys.marks)
        return bool(is_here) or self._is_in_history(name)

    def name_of(self, alias: str) -> str | None:
        name = self._server.client.hget(alias_key(self._settings.prefix), _digest(alias))
        return name.decode() if name else self._folder.name_of(alias)

    def remember(self, alias: str, name: str) -> None:
        self._server.client.hset(alias_key(self._settings.prefix), _digest(alias), name)
        self._folder.remember(alias, name)

    def _is_in_history(self, name: str) -> bool:
        if (history := self._history) is None or history.scheme != "file":
            return False
        return os.path.exists(
            os.path.join(history.path, prefix_folder(self._settings.prefix), run_folder(name))
        )

    def _last_step(self, keys: RunKeys) -> int:
        """A worker may not read results. Its reports are seconds old, and its record may lag."""
        client, steps = self._server.client, [self._folder.last_step(keys.run)]
        for report in stored_reports(client.hgetall(keys.reports)).values():
            steps.append(-1 if report.iteration is None else report.iteration)
            if record := client.hget(keys.processes, report.process):
                steps.append(Process.unpack(record).iteration)
        return max(steps)


def _process_began() -> float:
    return psutil.Process().create_time()


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]
