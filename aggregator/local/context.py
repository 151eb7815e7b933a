"""`runfold.local()`: a server and an aggregator for the length of a `with` block."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from tempfile import TemporaryDirectory

from runfold.aggregator.local.server import IN_MEMORY, local_server
from runfold.aggregator.service.daemon import Aggregator
from runfold.config.settings import load_settings

log = logging.getLogger("runfold")


@contextmanager
def local(data_dir: str | os.PathLike[str] | None = None) -> Iterator[str]:
    """Starts a server on a free loopback port and an aggregator, and yields the server's URL.

    When the block ends, all that has been sent is published before the server stops.

    Args:
        data_dir: A folder in which results outlive the block. Default: a temporary one.
    """
    with ExitStack() as stack:
        if data_dir is None:
            data_dir = stack.enter_context(
                TemporaryDirectory(prefix="runfold-", ignore_cleanup_errors=True)
            )
        settings = load_settings(data_dir=data_dir)
        server = stack.enter_context(local_server(settings.data_dir))
        if server.in_memory:
            log.warning("runfold: %s", IN_MEMORY)
        aggregator = Aggregator(server.put_in(settings))
        aggregator.announce()  # A Reader learns from it where the earlier runs are.
        stack.callback(aggregator.drain)
        stack.enter_context(aggregator)
        yield server.url
