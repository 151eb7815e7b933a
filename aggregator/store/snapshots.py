"""Windows, and the snapshots that they hold, read back from Redis."""

from collections.abc import Iterator

from runfold.aggregator.run.windows import Held, Window
from runfold.aggregator.store.results import ResultStore
from runfold.aggregator.store.run_store import Store
from runfold.core.stored.held import Hosts
from runfold.core.stored.records import ALL_SEALED, Layer, WindowRecord
from runfold.core.wire.decoder import Decoder
from runfold.core.wire.snapshot import Snapshot


class HeldSnapshots:
    """Reads what the stream holds for a run's unsealed iterations."""

    def __init__(self, store: Store, results: ResultStore, decoder: Decoder) -> None:
        self._store = store
        self._results = results
        self._decoder = decoder

    def window(self, iteration: int) -> Window:
        """Of an iteration that has no fresh snapshots."""
        [record] = self._store.window_records([iteration])
        window = Window(record or WindowRecord(sealed=ALL_SEALED), is_unread=True)
        if (layers := self._results.layers_at_hand(iteration)) is not None:
            window.restack(layers)
        return window

    def waiting_windows(self) -> dict[int, Window]:
        windows = {}
        for iteration in self._store.load_waiting():
            window = windows[iteration] = self.window(iteration)
            unmerged = dict(list(self._store.held(iteration).items())[window.record.merged :])
            window.hosts, window.fresh = self._read(unmerged)
            window.gone = len(unmerged) - len(window.fresh)
        return windows

    def merged(self, iteration: int, count: int) -> Held:
        """The snapshots that an iteration's open layers were merged from."""
        return self._read(dict(list(self._store.held(iteration).items())[:count]))

    def open_layers(self, last: int) -> Iterator[tuple[int, list[Layer], int]]:
        """From `last` down: iterations, their layers, and how many of those are sealed."""
        for page in self._results.stacks_at_hand_down_from(last):
            records = self._store.window_records([stack.iteration for stack in page])
            for stack, record in zip(page, records, strict=True):
                count = len(stack.layers)
                yield stack.iteration, stack.layers, record.count_sealed(count) if record else count

    def _read(self, hosts: Hosts) -> Held:
        decoded = self._decoder.decode([data or b"" for data in self._store.payloads(list(hosts))])
        pairs = zip(hosts, decoded, strict=True)
        return Held(hosts, {key: each for key, each in pairs if isinstance(each, Snapshot)})
