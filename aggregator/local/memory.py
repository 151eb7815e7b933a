"""A script: fakeredis on a loopback port, for machines that have no Redis."""

import select
import socket
import sys
from contextlib import suppress
from typing import Any

from fakeredis import TcpFakeServer


class _PatientSocket(socket.socket):
    """fakeredis makes its sockets non-blocking, which would cut a large reply short."""

    def sendall(self, data: Any, flags: int = 0) -> None:
        rest = memoryview(data)
        while rest:
            select.select([], [self], [])
            with suppress(BlockingIOError):
                rest = rest[self.send(rest, flags) :]


class _Server(TcpFakeServer):
    """fakeredis behind a TCP port."""

    request_queue_size = socket.SOMAXCONN  # All of a job's workers connect at once.

    def get_request(self) -> tuple[socket.socket, Any]:
        accepted, address = super().get_request()
        # Each reply of a pipeline is written by itself, and would wait for an acknowledgement.
        accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        return _PatientSocket(fileno=accepted.detach()), address


if __name__ == "__main__":
    server = _Server(("127.0.0.1", int(sys.argv[1])))
    print("Ready to accept connections", flush=True)
    server.serve_forever()
