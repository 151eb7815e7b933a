"""Reading a run's results, and the layers and totals behind them, from Redis."""

import math
from collections.abc import Iterator, Sequence

from runfold.config.redis.client import Server
from runfold.config.redis.layers import LayerReader
from runfold.core.stored.keys import RunKeys
from runfold.core.stored.records import Layer, LayerBody, PackedRemainder, Source, Stack, Totals

PAGE = 200
_TOTALS_PAGE = 5_000


class ResultStore:
    """Reads see only what is committed."""

    def __init__(self, server: Server, keys: RunKeys) -> None:
        self._server = server
        self._keys = keys
        self._layers = LayerReader(server, keys)

    def sources(self) -> dict[str, Source]:
        stored = self._server.client.hgetall(self._keys.sources)
        return {key.decode(): Source.unpack(data) for key, data in stored.items()}

    def layers_at_hand(self, iteration: int) -> list[Layer] | None:
        """None if they can't be had just now, which is never so of Redis."""
        stacks = self._layers.stacks(iteration, iteration)
        return stacks[0].layers if stacks else []

    def stacks_from(self, first: int) -> list[Stack]:
        """A page of them, lowest first."""
        return self._layers.stacks(first, math.inf, PAGE)

    def stacks_at_hand_down_from(self, last: int) -> Iterator[list[Stack]]:
        """Pages of them, highest first."""
        return self._layers.pages_down_from(last, PAGE)

    def stacks_between(self, first: int, last: int) -> list[Stack]:
        return self._layers.stacks(first, last)

    def bodies(
        self, layers: Sequence[tuple[int, Layer]]
    ) -> dict[tuple[int, int], LayerBody | None]:
        return self._layers.bodies(layers)

    def remainder(self, iteration: int, layer: Layer) -> bytes | None:
        field = self._keys.shelf_field(iteration, ~layer.number)
        stored = self._server.client.hget(self._keys.shelf, field) if layer.remainder else None
        return PackedRemainder.unpack(stored).data if stored else None

    def iterations_between(self, first: int, last: int) -> list[int]:
        key = self._keys.current.iterations
        return list(map(int, self._server.client.zrangebyscore(key, first, last)))

    def iterations_from(self, first: int, count: int) -> list[int]:
        key = self._keys.current.iterations
        return list(map(int, self._server.client.zrangebyscore(key, first, "+inf", 0, count)))

    def iterations_down_from(self, last: int) -> Iterator[list[int]]:
        """Pages of iterations, highest first."""
        key = self._keys.current.iterations
        while page := self._server.client.zrevrangebyscore(key, last, "-inf", 0, PAGE):
            yield list(map(int, page))
            last = int(page[-1]) - 1

    def result(self, iteration: int) -> dict[str, str]:
        stored = self._server.client.hgetall(self._keys.current.result(iteration))
        return {name.decode(): text.decode() for name, text in stored.items()}

    def results(self, iterations: Sequence[int]) -> dict[int, dict[str, str]]:
        hashes = self._layers.hashes(list(map(self._keys.current.result, iterations)))
        return dict(zip(iterations, hashes, strict=True))

    def fields_present(self, iterations: Sequence[int], names: Sequence[str]) -> list[set[str]]:
        """Which of `names` each iteration's result has."""
        pipe = self._server.client.pipeline(transaction=False)
        for iteration in iterations:
            pipe.hmget(self._keys.current.result(iteration), names)
        return [
            {name for name, text in zip(names, texts, strict=True) if text is not None}
            for texts in pipe.execute()
        ]

    def totals_down_from(self, last: int, count: int) -> list[Totals]:
        stored = self._server.client.zrevrangebyscore(self._keys.totals, last, "-inf", 0, count)
        return [Totals.unpack(data) for data in stored]

    def last_page_of_totals(self, first: int) -> int | None:
        """Where it begins, if there is more than a page of them from `first` on."""
        client, key = self._server.client, self._keys.totals
        found = client.zrevrangebyscore(key, "+inf", first, _TOTALS_PAGE, 1, withscores=True)
        return int(found[0][1]) + 1 if found else None

    def totals_between(self, first: int, last: int) -> dict[int, Totals]:
        stored = map(
            Totals.unpack, self._server.client.zrangebyscore(self._keys.totals, first, last)
        )
        return {totals.iteration: totals for totals in stored}
