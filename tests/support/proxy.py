"""A loopback proxy in front of a test's own server, which loses replies and delays requests."""

import socket
import threading
from contextlib import suppress
from dataclasses import dataclass, field


@dataclass
class Trap:
    """Springs once, on the next request that contains every marker."""

    markers: tuple[bytes, ...]
    swallows: bool
    sprung: threading.Event = field(default_factory=threading.Event)
    released: threading.Event = field(default_factory=threading.Event)
    answered: threading.Event = field(default_factory=threading.Event)


class Proxy:
    def __init__(self, server_port):
        self._server_port = server_port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}/0"
        self._traps = []
        self._lock = threading.Lock()
        threading.Thread(target=self._accept, daemon=True).start()

    def swallow(self, *markers):
        """The server carries out the request, and the client's connection breaks unanswered."""
        trap = Trap(markers, swallows=True)
        trap.released.set()
        self._traps.append(trap)
        return trap

    def delay(self, *markers):
        """The request reaches the server only once the trap is `released`."""
        self._traps.append(trap := Trap(markers, swallows=False))
        return trap

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _hang_up(self._listener)

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._pass_requests, args=[client], daemon=True).start()

    def _pass_requests(self, client):
        server, awaited = socket.socket(), []
        with suppress(OSError):
            server.connect(("127.0.0.1", self._server_port))
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(
                target=_pass_replies, args=[server, client, awaited], daemon=True
            ).start()
            while request := client.recv(1 << 20):
                if trap := self._spring(request):
                    trap.released.wait()
                    awaited.append(trap)
                server.sendall(request)
                if trap:  # Even if the client has given up, the server is to act on it.
                    trap.answered.wait(30)
        _hang_up(client, server)

    def _spring(self, request):
        with self._lock:
            for trap in self._traps:
                if all(marker in request for marker in trap.markers):
                    self._traps.remove(trap)
                    trap.sprung.set()
                    return trap
        return None


def _pass_replies(server, client, awaited):
    with suppress(OSError):
        while reply := server.recv(1 << 20):
            if awaited:
                trap = awaited.pop()
                trap.answered.set()
                if trap.swallows:
                    break
            client.sendall(reply)
    _hang_up(client, server)


def _hang_up(*ends):
    for end in ends:
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
        end.close()
