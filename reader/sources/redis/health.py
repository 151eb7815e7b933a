"""How a server, its aggregators and its runs are doing, from the records that they keep."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from redis.exceptions import ResponseError

from runfold.config.redis.client import Server
from runfold.config.redis.hazards import hazards
from runfold.config.settings import Settings
from runfold.core.stored.keys import RunKeys, aggregators_key
from runfold.core.stored.records import Presence
from runfold.core.stored.tiers import MARK_FIELD, HistoryMark
from runfold.reader.sources.health import (
    Clients,
    DeadLetter,
    HistoryHealth,
    Memory,
    RunHealth,
    ServiceHealth,
)
from runfold.reader.sources.records import META_FIELDS, recorded_health, run_meta

HEALTH_REPLIES = 8


def service_health(server: Server, settings: Settings) -> ServiceHealth:
    infos = []
    for node in server.primaries():
        with suppress(ResponseError):  # Some servers and users have no INFO.
            infos.append(node.info())
    now = server.time(aggregators_key(settings.prefix))
    aggregators = _live_aggregators(server, settings, now)
    # The server counts whole seconds, and may be one ahead.
    ups_s = (info["uptime_in_seconds"] - 1 for info in infos if "uptime_in_seconds" in info)
    returns_s = (now - each.returned for each in aggregators.values() if each.returned)
    return ServiceHealth(
        aggregators=aggregators,
        back_s=min((*ups_s, *returns_s), default=math.inf),
        # A server may leave any of these out, as fakeredis does.
        memory=[
            Memory(info["used_memory"], info.get("maxmemory") or None)
            for info in infos
            if "used_memory" in info
        ],
        hazards=list(dict.fromkeys(each for info in infos for each in hazards(info))),
        clients=[
            Clients(info["connected_clients"], info["maxclients"], info["rejected_connections"])
            for info in infos
            if {"connected_clients", "maxclients", "rejected_connections"} <= info.keys()
        ],
        has_evictable_keys=bool(infos) and all(map(_has_evictable_keys, infos)),
    )


def _has_evictable_keys(info: dict[str, Any]) -> bool:
    databases = (each for name, each in info.items() if re.fullmatch(r"db\d+", name))
    is_volatile = info.get("maxmemory_policy", "").startswith("volatile-")
    return bool(is_volatile) and any(each["expires"] for each in databases)


def _live_aggregators(server: Server, settings: Settings, now: float) -> dict[str, Presence]:
    key = aggregators_key(settings.prefix)
    listed = {
        name.decode(): Presence.unpack(data) for name, data in server.client.hgetall(key).items()
    }
    return {name: presence for name, presence in sorted(listed.items()) if presence.until > now}


def run_health(server: Server, keys: RunKeys, silence_s: float) -> RunHealth:
    pipe = server.client.pipeline(transaction=False)
    ask_for_health(pipe, keys)
    return health_from(keys.run, pipe.execute(), server.time(keys.meta), silence_s)


def ask_for_health(pipe: Any, keys: RunKeys) -> None:
    """Adds `HEALTH_REPLIES` commands."""
    pipe.xlen(keys.snapshots).hmget(keys.meta, *META_FIELDS, MARK_FIELD)
    pipe.hmget(keys.lease, "owner", "until").hgetall(keys.processes).hgetall(keys.beats)
    pipe.scard(keys.waiting).scard(keys.spared).hgetall(keys.endings)


def health_from(run: str, replies: Sequence[Any], now: float, silence_s: float) -> RunHealth:
    entries, (*fields, packed), lease, processes, beats, unpublished, spared, endings = replies
    (owner, until_ms), mark = lease, packed and HistoryMark.unpack(packed)
    meta = run_meta(*fields)
    return replace(
        recorded_health(run, meta, processes, beats, endings, now, silence_s),
        aggregator=owner.decode() if owner and int(until_ms) > 1000 * now else None,
        backlog=max(0, entries - spared - meta.state.held_entries),
        unpublished=unpublished,
        history=_history_health(mark, now) if mark else None,
    )


def _history_health(mark: HistoryMark, now: float) -> HistoryHealth:
    lag_s = max(0.0, now - mark.behind_since) if mark.behind_since else 0.0
    return HistoryHealth(mark.url, lag_s, mark.fault)


def backlog_age_s(server: Server, keys: RunKeys) -> float:
    cursor = server.client.hget(keys.meta, "cursor")
    oldest = server.client.xrange(keys.snapshots, b"(" + cursor if cursor else "-", count=1)
    return max(0.0, server.time(keys.meta) - _entry_time(oldest[0][0])) if oldest else 0.0


def dead_letters(server: Server, keys: RunKeys, most: int) -> list[DeadLetter]:
    entries = server.client.xrevrange(keys.dead, count=most)
    return [
        DeadLetter(
            time=_entry_time(entry_id),
            worker=fields.get(b"worker", b"").decode(errors="replace") or None,
            reason=fields.get(b"reason", b"").decode(errors="replace"),
        )
        for entry_id, fields in entries
    ]


def _entry_time(entry_id: bytes) -> float:
    return int(entry_id.partition(b"-")[0]) / 1000
