"""Which of a stopped local server's runs are whole in history, so that reading needs no server.

The server's last user leaves a note of that, and the next start removes it. After a kill there is
no note, so the next command starts the server, and leaves one.
"""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from runfold.config.history import HistoryAddress
from runfold.config.redis.faults import FAULTS
from runfold.core.stored.folders import prefix_folder, run_folder
from runfold.core.stored.keys import RunKeys, runs_key
from runfold.core.stored.records import stored_state
from runfold.core.stored.tiers import MARK_FIELD, HistoryMark

_NOTE = "saved.json"  # Prefix → run → the history that has all of it, or null.
_TIMEOUT_S = 10.0


def leave_note(folder: Path, port: int) -> None:
    client = redis.Redis(
        "127.0.0.1", port, protocol=2, socket_timeout=_TIMEOUT_S, retry=Retry(NoBackoff(), 0)
    )
    with suppress(*FAULTS, ValueError), client:
        ending = runs_key("")
        keys = client.scan_iter(f"*{ending}", 10_000, "zset")
        prefixes = [key.decode().removesuffix(ending) for key in keys]
        note = {prefix: _histories(client, prefix) for prefix in prefixes}
        (folder / _NOTE).write_text(json.dumps(note))


def remove_note(folder: Path) -> None:
    (folder / _NOTE).unlink(missing_ok=True)


def is_noted_whole(folder: Path, prefix: str, history: HistoryAddress, run: str | None) -> bool:
    """Whether that history has all that the server has of one run, or with None, of every run."""
    try:
        runs = json.loads((folder / _NOTE).read_text()).get(prefix, {})
    except (OSError, ValueError):
        return False
    asked = {name: url for name, url in runs.items() if run == name or run not in runs}
    return all(url == history.url and _is_there(history, prefix, n) for n, url in asked.items())


def _is_there(history: HistoryAddress, prefix: str, run: str) -> bool:
    """A folder may have been moved or deleted by hand, and the server still has the run."""
    folder = os.path.join(history.path, prefix_folder(prefix), run_folder(run))
    return history.scheme != "file" or os.path.exists(folder)


def _histories(client: Any, prefix: str) -> dict[str, str | None]:
    found = {}
    for name in client.zrange(runs_key(prefix), 0, -1):
        keys, pipe = RunKeys(prefix, name.decode()), client.pipeline(transaction=False)
        pipe.hmget(keys.meta, "layout", "state", MARK_FIELD).xlen(keys.snapshots).scard(
            keys.waiting
        )
        (layout, state, packed), entries, unpublished = pipe.execute()
        is_drained = entries <= stored_state(layout, state).held_entries and not unpublished
        mark = HistoryMark.unpack(packed) if packed else None
        found[keys.run] = mark.url if mark and is_drained and not mark.is_behind else None
    return found
