"""Server settings under which runfold's guarantees don't hold."""

from contextlib import suppress

from redis.exceptions import ResponseError

from runfold.config.redis.client import Server


def unsafe_settings(server: Server) -> list[str]:
    """A sentence for each. It asks INFO, which managed servers allow more often than CONFIG."""
    problems = []
    for node in server.primaries():
        with suppress(ResponseError):
            info = node.info()
            policy = info.get("maxmemory_policy", "noeviction")
            if policy != "noeviction":
                problems.append(
                    f"maxmemory-policy is {policy}, so Redis may evict snapshots and results; "
                    "set it to noeviction"
                )
            if not info.get("aof_enabled", True) and not info.get("connected_slaves"):
                problems.append(
                    "appendonly is off and there is no replica, so a restart of Redis loses "
                    "results; set appendonly yes"
                )
    return list(dict.fromkeys(problems))
