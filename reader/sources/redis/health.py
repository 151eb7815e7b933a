"""How a server, its aggregators and its runs are doing, from the records that they keep."""

import math
import re
from contextlib import suppress
from typing import Any

from redis.exceptions import ResponseError

from runfold.config.redis.client import Server
from runfold.config.redis.hazards import hazards
from runfold.config.settings import Settings
from runfold.core.names import worker_order
from runfold.core.stored.keys import RunKeys, aggregators_key
from runfold.core.stored.records import Presence, Process
from runfold.reader.sources.health import (
    Clients,
    DeadLetter,
    Memory,
    RunHealth,
    ServiceHealth,
    WorkerHealth,
)
from runfold.reader.sources.redis.lineage import META_FIELDS, run_meta


def service_health(server: Server, settings: Settings) -> ServiceHealth:
    infos = []
    for node in server.primaries():
        with suppress(ResponseError):  # Some servers and users have no INFO.
            infos.append(node.info())
    return ServiceHealth(
        aggregators=_live_aggregators(server, settings),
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


def _live_aggregators(server: Server, settings: Settings) -> dict[str, Presence]:
    key = aggregators_key(settings.prefix)
    now = server.time(key)
    listed = {
        name.decode(): Presence.unpack(data) for name, data in server.client.hgetall(key).items()
    }
    return {name: presence for name, presence in sorted(listed.items()) if presence.until > now}


def run_health(server: Server, keys: RunKeys, silence_s: float) -> RunHealth:
    pipe = server.client.pipeline(transaction=False)
    pipe.xlen(keys.snapshots).hmget(keys.meta, META_FIELDS)
    pipe.hmget(keys.lease, "owner", "until").hgetall(keys.processes).hgetall(keys.beats)
    pipe.scard(keys.waiting)
    entries, fields, (owner, until_ms), processes, beats, unpublished = pipe.execute()
    now, meta = server.time(keys.meta), run_meta(*fields)
    state, tree, lineage = meta.state, meta.tree, meta.lineage(processes)
    known = sorted(
        ((name.encode(), process) for name, process in lineage.processes.items()),
        key=lambda each: (worker_order(each[1].worker), each[1].began),
    )
    healths = [(p, _worker_health(p, beats.get(name), now, silence_s)) for name, p in known]
    # A second script may run beside the job, or have come and gone while the job goes on.
    view = lineage.view(tree.current)
    live = {p.start for p, health in healths if health.state == "live" and not p.guest}
    at_work = {start for start in live if view.get(start) == math.inf} or {len(tree.starts) - 1}
    workers = {p.worker: health for p, health in healths if p.guest or p.start in at_work}
    # A process that no aggregator has met yet has a heartbeat and no record.
    closed = {name for name, process in known if process.left is not None}
    heard = max((int(ms) / 1000 for name, ms in beats.items() if name not in closed), default=0)
    active = max([heard, *(max(p.seen, p.joined, p.left or 0) for _, p in known)])
    return RunHealth(
        run=keys.run,
        now=now,
        attempt=tree.current,
        resumed_from=meta.fork_points(),
        iteration=state.highest if state.highest >= 0 else None,
        iterations=state.published,
        world_size=tree.starts[min(at_work)].world_size if tree.starts else None,
        workers=list(workers.values()),
        aggregator=owner.decode() if owner and int(until_ms) > 1000 * now else None,
        backlog=max(0, entries - state.held_entries),
        held_bytes=state.held_bytes,
        refused=state.refused,
        lost=state.lost,
        duplicates=state.duplicates,
        unpublished=unpublished,
        restart_warnings=[(each.attempt, text) for each in tree.starts for text in each.warnings],
        heard_s=max(0.0, now - heard) if heard else None,
        active_s=max(0.0, now - active) if active else None,
    )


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


def _worker_health(
    process: Process, beat_ms: bytes | None, now: float, silence_s: float
) -> WorkerHealth:
    silent_s = max(0.0, now - max(process.seen, process.joined, int(beat_ms or 0) / 1000))
    has_died = beat_ms == b"0"
    is_closed = process.left is not None and not has_died
    return WorkerHealth(
        worker=process.worker,
        guest=process.guest,
        state="closed" if is_closed else "silent" if has_died or silent_s >= silence_s else "live",
        silent_s=silent_s,
        iteration=process.iteration if process.iteration >= 0 else None,
        refused=process.refused,
        reason=process.reason,
        process=process.name,
    )
