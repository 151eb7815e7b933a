"""The aggregator's own Prometheus metrics and health checks, over HTTP.

Answers come from the aggregator's memory and never from Redis, so an outage can't make them hang.
"""

import logging
import socket
import socketserver
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple

from runfold.aggregator.service.daemon import Aggregator
from runfold.config.extras import import_extra

_PREFIX = "runfold_aggregator_"
# A name in `Aggregator.counts()` → the name that Prometheus sees, and its help.
_COUNTERS = {
    "snapshots": ("snapshots", "Stream entries taken, with joins, closes and refused ones."),
    "bytes": ("snapshot_bytes", "Bytes of the stream entries taken."),
    "revisions": ("revisions", "Results published again with late data."),
    "sealed": ("sealed_iterations", "Iterations sealed."),
    "refused": ("refused_snapshots", "Snapshots sent to a dead-letter stream."),
    "duplicates": ("duplicate_snapshots", "Snapshots that came again and were not counted again."),
    "lost": ("lost_snapshots", "Snapshots found missing from a worker's sequence."),
    "commits": ("commits", "Commits applied."),
    "reloads": ("reloads", "Times that a run was loaded again after an error or a lost lease."),
    "connections": ("connections", "Times that Redis was reached, at the start or after a fault."),
}
_STATUSES = ("complete", "partial")

log = logging.getLogger("runfold.aggregator")


class _Answer(NamedTuple):
    """An HTTP response."""

    status: HTTPStatus
    body: bytes
    content_type: str = "text/plain; charset=utf-8"


@contextmanager
def serve_monitoring(aggregator: Aggregator, host: str, port: int) -> Iterator[int]:
    """Serves /metrics, /healthz and /readyz. Yields the port, which is a free one if 0 was given.

    Raises MissingExtraError without prometheus-client, and OSError if it can't listen there.
    """
    monitor = _Monitor(aggregator)
    try:
        server = _Server(host, port, monitor)
    except (OSError, OverflowError, UnicodeError) as error:
        why = getattr(error, "strerror", None) or error
        raise OSError(f"can't serve metrics on {host} port {port}: {why}") from None
    with server:
        thread = threading.Thread(
            target=server.serve_forever, args=(0.1,), name="runfold-monitoring", daemon=True
        )
        thread.start()
        try:
            port = server.server_address[1]
            log.info("serving /metrics, /healthz and /readyz on %s port %d", host, port)
            yield port
        finally:
            server.shutdown()
            thread.join()


class _Monitor:
    """Answers each path from the aggregator's present state."""

    def __init__(self, aggregator: Aggregator) -> None:
        self._aggregator = aggregator
        self._prometheus = import_extra("prometheus_client", extra="prometheus")
        self._registry = self._prometheus.CollectorRegistry()
        self._registry.register(self)
        self._prometheus.ProcessCollector(registry=self._registry)

    def answer(self, path: str, accept: str) -> _Answer:
        if path == "/metrics":
            encode, content_type = self._prometheus.exposition.choose_encoder(accept)
            return _Answer(HTTPStatus.OK, encode(self._registry), content_type)
        if path not in ("/healthz", "/readyz"):
            return _Answer(HTTPStatus.NOT_FOUND, b"try /metrics, /healthz or /readyz\n")
        if not self._aggregator.is_running():
            return _Answer(HTTPStatus.SERVICE_UNAVAILABLE, b"the aggregator is not running\n")
        # Liveness leaves Redis out: restarting every aggregator would not bring it back.
        if path == "/readyz" and not self._aggregator.is_connected():
            return _Answer(HTTPStatus.SERVICE_UNAVAILABLE, b"not connected to Redis\n")
        return _Answer(HTTPStatus.OK, b"ok\n")

    def collect(self) -> Iterator[Any]:
        """What the registry calls for each scrape."""
        counter = self._prometheus.metrics_core.CounterMetricFamily
        gauge = self._prometheus.metrics_core.GaugeMetricFamily
        counts, connected = self._aggregator.counts(), self._aggregator.is_connected()
        yield gauge(_PREFIX + "connected", "Whether it has reached Redis lately.", connected)
        yield gauge(_PREFIX + "runs", "Runs whose lease it holds.", counts["runs"])
        results = counter(_PREFIX + "results", "Iterations first published.", labels=["status"])
        for status in _STATUSES:
            results.add_metric([status], counts[f"results_{status}"])
        yield results
        for count, (name, description) in _COUNTERS.items():
            yield counter(_PREFIX + name, description, counts[count])


# Not HTTPServer, which looks its own name up in DNS before it listens.
class _Server(socketserver.ThreadingTCPServer):
    """Listens for the monitor's requests, with a thread for each."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, host: str, port: int, monitor: _Monitor) -> None:
        self.monitor = monitor
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host.strip("[]"), port), _Handler)

    def handle_error(self, request: Any, client_address: Any) -> None:
        # Probes that time out hang up in the middle of an answer.
        log.debug("a monitoring request failed", exc_info=True)


class _Handler(BaseHTTPRequestHandler):
    """Hands one request to the monitor."""

    server: _Server
    timeout = 10  # Seconds for which a silent client may hold a thread.

    def do_GET(self) -> None:
        self.wfile.write(self._send_head())

    def do_HEAD(self) -> None:
        self._send_head()

    def _send_head(self) -> bytes:
        path = self.path.partition("?")[0]
        answer = self.server.monitor.answer(path, self.headers.get("Accept", ""))
        self.send_response(answer.status)
        self.send_header("Content-Type", answer.content_type)
        self.send_header("Content-Length", str(len(answer.body)))
        self.end_headers()
        return answer.body

    def log_message(self, format: str, *args: Any) -> None:
        """A line for every probe would bury the aggregator's own log."""
