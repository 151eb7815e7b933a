"""Loopback ports that stay free until a test uses them.

A port that the kernel picks does not: it may pick it again, for the next probe or for any
connection. These lie below its range, and each process has a block of them to itself.
"""

import socket
from contextlib import suppress
from functools import cache
from itertools import cycle, islice

BLOCK = 300
_BLOCKS = range(17_000, 26_000, BLOCK)  # Between the default ports of Redis Cluster and Sentinel.


@cache
def _own_block():
    """Its ports in turn, and the claim: the first of them, held for UDP until the process ends."""
    claim = socket.socket(type=socket.SOCK_DGRAM)
    for first in _BLOCKS:
        with suppress(OSError):
            claim.bind(("127.0.0.1", first))
            return cycle(range(first, first + BLOCK)), claim
    raise RuntimeError("other processes have claimed every block of ports")


def free_port():
    ports, _ = _own_block()
    for port in islice(ports, BLOCK):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise RuntimeError("every port of this process's block is in use")
