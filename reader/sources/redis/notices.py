"""Which iterations have changed, from a run's stream of notices.

A version of a run's results is the id of its newest notice.
"""

import json
from typing import Any

from runfold.config.redis.client import Server
from runfold.core.stored.keys import RunKeys
from runfold.reader.sources.values import WHOLE_RUN, Changes, Span, joined

_BEFORE_ANY = "0-0"


def changes_since(server: Server, keys: RunKeys, version: str | None) -> Changes:
    if version is not None and version != _BEFORE_ANY:
        entries = server.client.xrange(keys.notices, version)
        # While the notice `version` is there, so are all after it. It is gone if the stream was
        # capped, the run was removed, or a failover lost writes.
        if entries and entries[0][0].decode() == version:
            spans = (_span(json.loads(fields[b"data"])) for _, fields in entries[1:])
            return Changes(entries[-1][0].decode(), joined(spans))
    found = server.client.xrevrange(keys.notices, count=1)
    newest = found[0][0].decode() if found else _BEFORE_ANY
    return Changes(newest, [] if newest == version else [WHOLE_RUN])


def wait_for_notice(server: Server, keys: RunKeys, version: str, wait_s: float) -> None:
    server.client.xread({keys.notices: version}, count=1, block=max(1, int(1000 * wait_s)))


def _span(notice: dict[str, Any]) -> Span:
    if notice["kind"] in ("attempt", "rewritten"):  # Its iteration is the last one kept.
        return Span(notice["iteration"] + 1)
    if notice["kind"] in ("result", "totals"):
        return Span(notice["iteration"], notice.get("through", notice["iteration"]) + 1)
    return WHOLE_RUN
