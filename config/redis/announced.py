"""Where a server's aggregators keep history, for those who have no setting that says so."""

import os

from runfold.config.history import HistoryAddress
from runfold.config.redis.client import Server
from runfold.core.stored.keys import aggregators_key
from runfold.core.stored.records import Presence


def announced_history(server: Server, prefix: str) -> HistoryAddress | None:
    """Only a folder that is open to this process.

    It is looked into for any run that Redis lacks, also one that is yet to begin. A store that is
    slow, or wants credentials, must not hold up a reader that never asked for it.
    """
    listed = server.client.hvals(aggregators_key(prefix))
    for url in sorted({Presence.unpack(data).history for data in listed}):
        if url.startswith("file://"):
            address = HistoryAddress.parse(url)
            if os.access(address.path, os.R_OK | os.X_OK):
                return address
    return None
