"""The Reader: a run's results, for programs."""

import math
import operator
import time
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import TYPE_CHECKING, Any, Self

from runfold.config.extras import import_extra
from runfold.config.settings import Settings, load_settings
from runfold.core.epochs.stats import EpochStats, epoch_from
from runfold.core.fields import base_key, metrics_of
from runfold.core.names import Key, metric_key, run_name
from runfold.core.own_values import AT_EACH_END
from runfold.core.reducers.evaluation.report import EVALUATION
from runfold.core.result import ABOUT, Result
from runfold.reader.by_worker import ONLY_EXTREMES, may_be_extremes, values_of
from runfold.reader.fields import is_undefined
from runfold.reader.findings.finding import Finding
from runfold.reader.findings.gathering import findings_of
from runfold.reader.following.watcher import ChangeWatcher
from runfold.reader.frames import frame_of
from runfold.reader.hosts import reading_rows
from runfold.reader.sources.opening import open_source, or_local_history
from runfold.reader.sources.values import FieldsOf, Span
from runfold.reader.typos import TypoWarner

if TYPE_CHECKING:
    import pandas

_START_S = 10.0  # How long `wait` and `follow` give a run to begin, before they warn of its name.


class Reader:
    """Reads a run's results, and never writes.

    `wait` and `follow` outlast an outage of Redis. The other calls raise redis-py's error, or
    an OSError that names a history's file.

    Args:
        run: The run's name. It need not exist yet, but a read that finds none warns, once.
        url: The server, or a history: `file:///…`, `s3://…` or `gs://…`. Default: `RUNFOLD_URL`,
            else `redis://127.0.0.1:6379/0` or, if nothing is there, the local server's history.
        attempt: An attempt to read as it was left. Default: the run as it stands.
    """

    def __init__(self, run: str, *, url: str | None = None, attempt: int | None = None) -> None:
        self._open(or_local_history(load_settings(url=url), run_name(run)), run, attempt)

    def _open(self, settings: Settings, run: str, attempt: int | None) -> None:
        self._settings = settings
        self._attempt = None if attempt is None else operator.index(attempt)
        self._run = open_source(settings).run(run_name(run), self._attempt)
        self._typos = TypoWarner(self._run)

    def get(self, iteration: int) -> Result | None:
        """An iteration's result, or None if it has not been published."""
        return self._checked(self._run.result(operator.index(iteration)))

    def latest(self) -> Result | None:
        """Each metric from the highest iteration that has it, or None before the first result."""
        return self._checked(self._run.latest())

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
        watcher, warn_at = ChangeWatcher(self._run, give_up_at), time.monotonic() + _START_S
        state = "has no result"
        while True:
            with watcher.tolerated():
                watcher.changed(waits=True)
                if (result := self._run.result(operator.index(iteration))) is not None:
                    if lacking := _lacking(wanted, result):
                        state = f"lacks {lacking}"
                    elif complete and result.status != "complete":
                        state = f"is partial, without {result.missing}"
                    else:
                        return result
                elif time.monotonic() >= give_up_at and (absence := self._typos.absence()):
                    state = f"has no result: {absence}"
                elif time.monotonic() >= warn_at:
                    self._typos.check_run()
            if time.monotonic() >= give_up_at:
                why = watcher.fault or f"iteration {iteration} of run {self._run.name!r} {state}"
                raise TimeoutError(f"after {timeout} s, {why}")

    def history(
        self, keys: Iterable[Key] | None = None, start: int | None = None, stop: int | None = None
    ) -> Iterator[Result]:
        """The results from `start` up to but without `stop`.

        A key brings its derived fields, and that of an evaluation brings its metrics.
        """
        first = 0 if start is None else operator.index(start)
        span = Span(first, None if stop is None else operator.index(stop))
        wanted = None if keys is None else _names(keys)
        unseen, is_empty = set(wanted or ()), True
        selects = None if wanted is None else FieldsOf(self._with_metrics(wanted))
        for result in self._run.results(span, selects):
            unseen, is_empty = {key for key in unseen if key not in result}, False
            yield result
        if is_empty:
            self._typos.check_run()
        self._typos.check_keys(unseen)

    def follow(self) -> Iterator[Result]:
        """Every result so far, then the current version of each iteration that changes."""
        seen: dict[int, int] = {}  # A digest of each result, so that a rescan repeats none.
        watcher, warn_at = ChangeWatcher(self._run), time.monotonic() + _START_S
        while True:
            with watcher.tolerated():
                if time.monotonic() >= warn_at:
                    self._typos.check_run()
                for span in watcher.changed(waits=True):
                    for result in self._run.results(span):
                        digest = hash((repr(result), result.revision, result.attempt, result.time))
                        if seen.get(result.iteration) != digest:
                            seen[result.iteration] = digest
                            yield result

    def by_worker(self, iteration: int, key: Key) -> dict[str, Any]:
        """Each worker's own value of a key or, until the iteration is sealed, of a derived field.

        A sealed iteration needs a history. It warns if that has kept only the extremes.
        """
        name, iteration = metric_key(key), operator.index(iteration)
        parts = self._run.worker_fields(iteration)
        values = values_of(name, parts)
        if not values:
            self._typos.check_keys([name])
        result = self._run.result(iteration) if len(values) >= 2 * AT_EACH_END else None
        if result is not None and may_be_extremes(name, values, result):
            self._typos.warn_once(f"by_worker leaves workers out of {name!r}: {ONLY_EXTREMES}")
        elif not values and values_of(base_key(name), parts):
            self._typos.warn_once(f"no worker has {name!r}; a history keeps no derived field")
        return values

    def epoch(self, iteration: int, *, key: Key | None = None) -> EpochStats | None:
        """The merged report that workers gave `log_stats`, or None if the iteration has none."""
        return epoch_from(self.get(iteration) or {}, metric_key(key) if key else "")

    def findings(self, start: int | None = None, stop: int | None = None) -> list[Finding]:
        """What is wrong with the run as it stands, root cause first.

        With `start` or `stop`, what was wrong in the iterations from the one up to the other.
        """
        first = 0 if start is None else operator.index(start)
        found = findings_of(self._run, Span(first, None if stop is None else operator.index(stop)))
        if not found:
            self._typos.check_run()
        return found

    def system(self) -> list[dict[str, Any]]:
        """The hosts' CPU, memory, disk, network and GPUs: a row for each reading, host by host."""
        if not (rows := reading_rows(self._run.readings())):
            self._typos.check_run()
        return rows

    def config(self) -> dict[str, Any]:
        """The config that the run's workers gave, or an empty dict."""
        if not (config := self._run.config()):
            self._typos.check_run()
        return config

    def to_pandas(self, keys: Iterable[Key] | None = None) -> "pandas.DataFrame":
        """A row for each iteration, and a column for each field.

        Args:
            keys: Only these, as for `history`. Such as `:time` may be among them.
        """
        pandas = import_extra("pandas", extra="pandas")
        named = None if keys is None else _fields_of([keys] if isinstance(keys, str) else [*keys])
        selects = named and FieldsOf(self._with_metrics(named.keys), named.about)
        blocks, rows = self._run.blocks(selects=selects), self._run.count()
        frame = frame_of(pandas, blocks, rows, selects is None or selects(":conflicts"))
        if not len(frame):
            self._typos.check_run()
        self._typos.check_keys(named.keys.difference(frame.columns) if named else ())
        return frame

    def close(self) -> None:
        self._run.source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _with_metrics(self, keys: Set[str]) -> frozenset[str]:
        kinds: Mapping[str, Any] = self._run.latest(":kind") or {}
        evaluations = [key for key in keys if kinds.get(f"{key}:kind") == EVALUATION]
        known = (self._run.latest() if evaluations else None) or ()
        return frozenset(keys).union(*(metrics_of(key, known) for key in evaluations))

    def _checked(self, result: Result | None) -> Result | None:
        if result is None:
            self._typos.check_run()
        return result

    def __getstate__(self) -> dict[str, Any]:
        settings = self._settings.without_store_logins()
        return {"_settings": settings, "_name": self._run.name, "_attempt": self._attempt}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle of the first release has the run's name in its Redis keys.
        name = state["_name"] if "_name" in state else state["_keys"].run
        self._open(state["_settings"], name, state["_attempt"])


def _names(keys: Iterable[Key]) -> set[str]:
    return {metric_key(key) for key in ([keys] if isinstance(keys, str) else keys)}


def _lacking(keys: Set[str], result: Result) -> list[str]:
    """Once all workers are in, a metric that their evaluation has left out is not going to come."""
    absent = sorted(keys - result.keys())
    return [key for key in absent if result.status != "complete" or not is_undefined(key, result)]


def _fields_of(names: list[Key]) -> FieldsOf:
    about = {":iteration", *(name for name in ABOUT if name in names)}
    return FieldsOf(frozenset(_names(n for n in names if n not in ABOUT)), frozenset(about))
