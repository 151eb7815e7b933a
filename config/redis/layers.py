"""Reading a run's layers, which aggregators and readers both do."""

from collections.abc import Iterator, Sequence

from runfold.config.redis.client import Server
from runfold.core.layers import body_in
from runfold.core.stored.keys import RunKeys
from runfold.core.stored.records import Layer, LayerBody, Place, Stack


class LayerReader:
    """One run's stacks, and the bodies of their layers."""

    def __init__(self, server: Server, keys: RunKeys) -> None:
        self._server = server
        self._keys = keys

    def stacks(self, first: float, last: float, count: int = -1) -> list[Stack]:
        stored = self._server.client.zrangebyscore(self._keys.layers, first, last, 0, count)
        return list(map(Stack.unpack, stored))

    def stacks_at(self, iterations: Sequence[int]) -> list[Stack]:
        pipe = self._server.client.pipeline(transaction=False)
        for iteration in iterations:
            pipe.zrangebyscore(self._keys.layers, iteration, iteration)
        return [Stack.unpack(found[0]) for found in pipe.execute() if found]

    def pages_down_from(self, last: float, count: int) -> Iterator[list[Stack]]:
        while page := self._server.client.zrevrangebyscore(self._keys.layers, last, 0, 0, count):
            stacks = list(map(Stack.unpack, page))
            yield stacks
            last = stacks[-1].iteration - 1

    def bodies(
        self, layers: Sequence[tuple[int, Layer]]
    ) -> dict[tuple[int, int], LayerBody | None]:
        """By iteration and layer number. None where it has been removed."""
        if not layers:
            return {}
        pipe = self._server.client.pipeline(transaction=False)
        for iteration, layer in layers:
            if layer.place == Place.RESULT:
                pipe.hgetall(self._keys.current.result(iteration))
            else:
                pipe.hget(self._keys.shelf, self._keys.shelf_field(iteration, layer.number))
        found: dict[tuple[int, int], LayerBody | None] = {}
        for (iteration, layer), data in zip(layers, pipe.execute(), strict=True):
            if layer.place == Place.RESULT:
                found[iteration, layer.number] = body_in(_decoded(data), layer.deltas)
            else:
                found[iteration, layer.number] = LayerBody.unpack(data) if data else None
        return found

    def hashes(self, keys: Sequence[str]) -> list[dict[str, str]]:
        pipe = self._server.client.pipeline(transaction=False)
        for key in keys:
            pipe.hgetall(key)
        return list(map(_decoded, pipe.execute()))


def _decoded(stored: dict[bytes, bytes]) -> dict[str, str]:
    return {name.decode(): text.decode() for name, text in stored.items()}
