"""Where watching meets delivery: the latest word on something, waiting to be sent."""

from collections.abc import Iterator

from runfold.core.stored.keys import Board


class Bulletins:
    """Any thread posts, with no lock. The sender takes them along with its next heartbeat.

    Unlike a snapshot, a bulletin is never spooled: a later one with its name replaces it, here and
    in Redis. So the names in use bound the memory that they take in both.
    """

    def __init__(self) -> None:
        self._latest: dict[tuple[Board, str], bytes] = {}
        self._sent: dict[tuple[Board, str], bytes] = {}

    def post(self, board: Board, name: str, data: bytes) -> None:
        self._latest[board, name] = data

    def unsent(self) -> Iterator[tuple[Board, str, bytes]]:
        """For one thread. Each counts as sent once the next is asked for."""
        for key, data in self._latest.copy().items():
            if self._sent.get(key) is not data:
                yield *key, data
                self._sent[key] = data
