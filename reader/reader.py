"""The Reader: a run's results, for programs."""

import math
import operator
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

from runfold.config.extras import import_extra
from runfold.config.redis.client import Server
from runfold.config.settings import Settings, load_settings
from runfold.core.epochs.stats import EpochStats, epoch_from
from runfold.core.fields import base_key
from runfold.core.merge import merge
from runfold.core.names import Key, metric_key, run_name, worker_order
from runfold.core.result import ABOUT, Result
from runfold.core.stored.keys import RunKeys
from runfold.core.stored.records import RunState, stored_state
from runfold.core.stored.text import parse
from runfold.core.wire.decoder import Decoder
from runfold.core.wire.snapshot import Snapshot
from runfold.reader.sources.redis.notices import Changes
from runfold.reader.sources.redis.timeline import Stretch, stretches

if TYPE_CHECKING:
    import pandas

_PAGE_FIELDS = 50_000
_FIRST_PAGE, _LARGEST_PAGE = 8, 500


class Reader:
    """Reads a run's results, and never writes.

    `wait` and `follow` outlast an outage of Redis. The other calls raise redis-py's error.

    Args:
        run: The run's name. It need not exist yet.
        url: The server. Default: `RUNFOLD_URL`, else `redis://127.0.0.1:6379/0`.
        attempt: An attempt to read as it was left. Default: the run as it stands.
    """

    def __init__(self, run: str, *, url: str | None = None, attempt: int | None = None) -> None:
        self._open(load_settings(url=url), run, attempt)

    @classmethod
    def _with(cls, settings: Settings, run: str, attempt: int | None = None) -> Self:
        """For runfold's own commands, which have loaded their settings."""
        reader = cls.__new__(cls)
        reader._open(settings, run, attempt)
        return reader

    def _open(self, settings: Settings, run: str, attempt: int | None) -> None:
        self._settings = settings
        self._keys = RunKeys(settings.prefix, run_name(run))
        self._attempt = None if attempt is None else operator.index(attempt)
        self._server = Server(settings)
        self._knows_layout = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Only what names the run is taken from a pickle, which may be an earlier release's."""
        self._open(state["_settings"], state["_keys"].run, state["_attempt"])

    def get(self, iteration: int) -> Result | None:
        """An iteration's result, or None if it has not been published."""
        return _result(self._hashes([operator.index(iteration)])[0])

    def latest(self) -> Result | None:
        """Each metric from the highest iteration that has it, or None before the first result."""
        self._check_layout()
        is_archived = self._attempt is not None and self._attempt < len(self._state().attempts) - 1
        keys = self._keys.archive(self._attempt or 0) if is_archived else self._keys.current
        return _result(self._server.client.hgetall(keys.latest))

    def wait(
        self,
        iteration: int,
        timeout: float | None = None,
        *,
        complete: bool = False,
        keys: Iterable[Key] = (),
    ) -> Result:
        """The result once it is published (and complete, and has `keys`); else TimeoutError."""
        wanted = _names(keys)
        give_up_at = math.inf if timeout is None else time.monotonic() + timeout
        state = "has no result"
        with Changes(self._settings, self._keys) as changes:
            for _ in changes.until(give_up_at):
                with changes.tolerating(self._server):
                    if (result := self.get(iteration)) is None:
                        continue
                    if lacking := sorted(wanted - result.keys()):
                        state = f"lacks {lacking}"
                    elif complete and result.status != "complete":
                        state = f"is partial, without {result.missing}"
                    else:
                        return result
            why = changes.fault or f"iteration {iteration} of run {self._keys.run!r} {state}"
        raise TimeoutError(f"after {timeout} s, {why}")

    def history(
        self, keys: Iterable[Key] | None = None, start: int | None = None, stop: int | None = None
    ) -> Iterator[Result]:
        """The results from `start` up to but without `stop`. A key brings its derived fields."""
        wanted = None if keys is None else _names(keys)
        last = math.inf if stop is None else operator.index(stop) - 1
        count, first = _FIRST_PAGE, 0 if start is None else operator.index(start)
        while iterations := self._iterations(first, last, count):
            hashes = self._hashes(iterations)
            for stored in hashes:
                if (result := _result(stored, wanted)) is not None:
                    yield result
            widest = max(map(len, hashes))
            first, count = iterations[-1] + 1, min(_PAGE_FIELDS // (widest + 1) + 1, _LARGEST_PAGE)

    def follow(self) -> Iterator[Result]:
        """Every result so far, then the current version of each iteration that changes."""
        seen: dict[int, int] = {}  # A digest of each result, so that a rescan repeats none.
        with Changes(self._settings, self._keys) as changes:
            for spans in changes.until(math.inf):
                with changes.tolerating(self._server):
                    for start, stop in spans:
                        for result in self.history(None, start, stop):
                            digest = hash(
                                (repr(result), result.revision, result.attempt, result.time)
                            )
                            if seen.get(result.iteration) != digest:
                                seen[result.iteration] = digest
                                yield result

    def by_worker(self, iteration: int, key: Key) -> dict[str, Any]:
        """Each worker's own value of a key or derived field; empty once the iteration is sealed."""
        name = metric_key(key)
        parts = self._worker_fields(operator.index(iteration))
        return {worker: fields[name] for worker, fields in parts.items() if name in fields}

    def epoch(self, iteration: int, *, key: Key | None = None) -> EpochStats | None:
        """The merged report that workers gave `log_stats`, or None if the iteration has none."""
        return epoch_from(self.get(iteration) or {}, metric_key(key) if key else "")

    def config(self) -> dict[str, Any]:
        """The config that the run's workers gave, or an empty dict."""
        self._check_layout()
        attempts = len(self._state().attempts) if self._attempt is None else self._attempt + 1
        names = [f"config:{number}" for number in reversed(range(attempts))]
        stored = next(filter(None, self._server.client.hmget(self._keys.meta, names)), b"{}")
        return dict(parse(stored.decode()))

    def to_pandas(self) -> "pandas.DataFrame":
        """The history: a row for each iteration, a column for each field."""
        pandas = import_extra("pandas", extra="pandas")
        rows = {
            result.iteration: {**result, **{name: getattr(result, name[1:]) for name in ABOUT[1:]}}
            for result in self.history()
        }
        return pandas.DataFrame(rows.values(), index=pandas.Index(list(rows), name="iteration"))

    def close(self) -> None:
        self._server.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _state(self) -> RunState:
        layout, packed = self._server.client.hmget(self._keys.meta, "layout", "state")
        state = stored_state(layout, packed)
        self._knows_layout = layout is not None
        if self._attempt is not None and not 0 <= self._attempt < len(state.attempts):
            last = len(state.attempts) - 1
            raise LookupError(
                f"run {self._keys.run!r} has attempts 0 to {last}, not {self._attempt}"
            )
        return state

    def _check_layout(self) -> None:
        """Raises for a run that a later version stored. It costs nothing once the run was seen."""
        if not self._knows_layout:
            self._state()

    def _stretches(self) -> list[Stretch]:
        if self._attempt is None:
            self._check_layout()
            return [Stretch(self._keys.current, 0, math.inf)]
        return stretches(self._keys, self._state().attempts, self._attempt)

    def _iterations(self, first: int, last: float, count: int) -> list[int]:
        """Up to `count` published iterations, from `first` to `last`."""
        for keys, low, high in self._stretches():
            bounds = max(first, low), min(last, high)
            if page := self._server.client.zrangebyscore(keys.iterations, *bounds, 0, count):
                return list(map(int, page))
        return []

    def _hashes(self, iterations: Sequence[int]) -> list[dict[bytes, bytes]]:
        places = self._stretches()
        pipe = self._server.client.pipeline(transaction=False)
        for iteration in iterations:
            pipe.hgetall(next(p for p in places if iteration <= p.last).keys.result(iteration))
        return list(pipe.execute())

    def _worker_fields(self, iteration: int) -> dict[str, dict[str, Any]]:
        """Each worker's own fields, in worker order."""
        if iteration < 0 or iteration > self._stretches()[0].last:
            return {}
        ids = (self._server.client.get(self._keys.held(iteration)) or b"").split()
        payloads = self._server.payloads(self._keys.snapshots, ids)
        by_worker = defaultdict(list)
        for snapshot in Decoder().decode([data or b"" for data in payloads]):
            if not isinstance(snapshot, Snapshot):  # It was sealed just now.
                return {}
            by_worker[snapshot.header.worker].append(snapshot)
        return {w: merge(by_worker[w]).fields() for w in sorted(by_worker, key=worker_order)}


def _names(keys: Iterable[Key]) -> set[str]:
    return {metric_key(key) for key in ([keys] if isinstance(keys, str) else keys)}


def _result(stored: dict[bytes, bytes], wanted: set[str] | None = None) -> Result | None:
    if b":iteration" not in stored:
        return None
    texts = {name.decode(): text.decode() for name, text in stored.items()}
    if wanted is not None:
        texts = {
            n: t for n, t in texts.items() if n in wanted or n[0] == ":" or base_key(n) in wanted
        }
    return Result._from_hash(texts)
