"""The dashboard: a read-only web page, and a Prometheus endpoint, of the runs on a server."""

import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from urllib.parse import urlencode

from runfold.config.extras import import_extra
from runfold.config.settings import Settings
from runfold.reader.dashboard.access import check_access

DEFAULT_PORT = 8377

_GRACE_S = 1
_UVICORN_LOG = logging.getLogger("uvicorn.error")
_REQUEST_HEAD_BYTES = 1 << 20  # A request names the keys of all the charts on screen.


class ListenError(OSError):
    """Names the address that can't be used, and why."""


@contextmanager
def serve(
    settings: Settings,
    *,
    host: str = "127.0.0.1",
    port: int = DEFAULT_PORT,
    token: str | None = None,
) -> Iterator[str]:
    """Runs the dashboard in a background thread, and yields its URL. Port 0 takes a free one.

    Raises:
        MissingExtraError: without the `dashboard` extra.
        ValueError: for a host other than loopback without a token, or a weak token.
        ListenError: if the address is taken, or is not this machine's.
    """
    check_access(host, token)
    uvicorn, *_ = (import_extra(m, extra="dashboard") for m in ("uvicorn", "starlette", "plotly"))
    import pyarrow.compute
    import pyarrow.parquet

    from runfold.reader.dashboard.app import Dashboard

    pyarrow.array([0.0])  # This imports pandas. The first chart must wait for no import.

    with _listen(host, port) as listener, closing(Dashboard(settings, token)) as dashboard:
        config = uvicorn.Config(
            dashboard.app,
            http="h11",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,  # It would hold the token.
            server_header=False,
            timeout_graceful_shutdown=_GRACE_S,
            h11_max_incomplete_event_size=_REQUEST_HEAD_BYTES,
        )
        server = uvicorn.Server(config)

        def is_news(record: logging.LogRecord) -> bool:
            """A request that is cut short by the stop is no fault, though uvicorn logs one."""
            return record.thread != thread.ident or not dashboard.stopping.is_set()

        def run() -> None:
            _UVICORN_LOG.addFilter(is_news)
            try:
                server.run([listener])
            finally:
                _UVICORN_LOG.removeFilter(is_news)

        thread = threading.Thread(target=run, name="runfold-dashboard", daemon=True)
        thread.start()
        try:
            yield page_url(host, listener.getsockname()[1], token)
        finally:
            dashboard.stopping.set()  # First, or uvicorn would wait for the event streams.
            server.should_exit = True
            thread.join(2 * _GRACE_S)


def page_url(host: str, port: int, token: str | None) -> str:
    if host in ("", "0.0.0.0", "::"):
        host = socket.gethostname()
    query = f"?{urlencode({'token': token})}" if token else ""
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/{query}"


def _listen(host: str, port: int) -> socket.socket:
    """Bound here, so that a failure reaches the caller and the URL works once it is yielded."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        why = (error.strerror or str(error)).partition(" (while")[0]
        raise ListenError(f"the dashboard can't listen on {host} port {port}: {why}") from None
