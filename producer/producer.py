"""The Producer: what a training loop calls."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

from runfold.config.settings import load_settings
from runfold.core.epochs.stats_record import record_of
from runfold.core.names import Key, metric_key, run_name
from runfold.core.options import Bins, Percents
from runfold.core.reducers.base import Spec, require
from runfold.core.reducers.record import Record
from runfold.producer.batches import Chunk
from runfold.producer.delivery.outbox import Counts
from runfold.producer.delivery.tallies import NO_VALUE
from runfold.producer.evaluating import Evaluating
from runfold.producer.plan import Plan
from runfold.producer.process import failures, lifecycle, pickles
from runfold.producer.process.identity import identify, whole_number
from runfold.producer.process.provenance import labels_of
from runfold.producer.recording import calls, checkpoint, compiled, evaluation
from runfold.producer.recording.configs import config_text
from runfold.producer.recording.entries import quick
from runfold.producer.recording.tensors import DeviceTime, device_to_time
from runfold.producer.recording.timer import Timer
from runfold.producer.recording.tracks import FOLD_AT, Track
from runfold.producer.worker import CLOSE_TIMEOUT_S, Worker

_MISSING: Any = object()
_AS_SAMPLES = (
    "log_dict got several numbers for {}, which count as samples of one mean. Pass "
    "reduce='mean' if that is meant; for one value for each class, pass a mapping or reduce='item'"
)

lifecycle.install()


class Producer(Evaluating):
    """Logs one worker's metrics, and hands them over once per iteration.

    Any thread may call it. A mistake in a call raises and names the key. A fault of Redis, the
    network or the disk never raises and never blocks: it warns once through `logging`.

    Args:
        run: The run's name. Default: `RUNFOLD_RUN`.
        url: The server. Default: `RUNFOLD_URL`, else `redis://127.0.0.1:6379/0`.
        worker: This worker's id. Default: its rank, else a unique id.
        world_size: How many workers each iteration waits for. Default: the launcher's.
        guest: Contribute values, but never be counted or waited for.
        resume_from: The last iteration to keep, or -1. Later ones are archived.
        launch: An id shared by the workers of one start of the job. Default: the launcher's.
        config: Hyperparameters to keep with the run: a mapping, or an object with fields.
        group: A name shared by runs that belong together, such as a sweep's. Default: the setting.
        tags: Words to find the run by. Default: the setting.
        notes: Free text about the run. Default: the setting.
        every_s: Also flush in the background at this interval.
        enabled: False makes every call do nothing.
    """

    def __init__(
        self,
        run: str | None = None,
        *,
        url: str | None = None,
        worker: str | int | None = None,
        world_size: int | None = None,
        guest: bool = False,
        resume_from: int | None = None,
        launch: str | None = None,
        config: Any = None,
        group: str | None = None,
        tags: Iterable[str] | None = None,
        notes: str | None = None,
        every_s: float | None = None,
        enabled: bool = True,
    ) -> None:
        self._worker: Worker | None = None
        self._tracks: dict[Any, Track] = {}
        compiled.keep_compiler_out()
        if not enabled:
            return
        settings = load_settings(url=url)
        run = settings.run if run is None else run_name(run)
        if run is None:
            raise ValueError("no run name: pass Producer(run=...) or set RUNFOLD_RUN")
        require(every_s is None or every_s > 0, "every_s must be above 0")
        identity = identify(
            worker=worker,
            world_size=world_size,
            guest=guest,
            resume_from=resume_from,
            launch=launch,
            default_launch=settings.launch,
        )
        text = None if config is None else config_text(config)
        labels = labels_of(settings, group, tags, notes)
        self._open(Plan(settings, run, identity, text, every_s and float(every_s), labels=labels))

    def _open(self, plan: Plan) -> Worker:
        self._worker = worker = lifecycle.open_worker(plan, self)
        self._recorder, self._tracks = worker.recorder, worker.recorder.by_spelling
        return worker

    @compiled.made_after_graph
    def log_value(
        self,
        key: Key,
        value: Any,
        *,
        reduce: str | None = None,
        window: int | None = None,
        weight: Any = None,
        ema_coeff: float | None = None,
        percentiles: Percents = None,
        with_throughput: bool = False,
        bins: Bins = None,
    ) -> None:
        """Logs one number or item. A key's first call fixes its reducer and options."""
        # Every nanosecond here is in someone's hottest loop, hence one flat function.
        try:
            track: Track | None = self._tracks[key]
        except (KeyError, TypeError):
            track = None
        if (
            track is None
            or (reduce is not None and reduce != track.reduce)
            or window is not None
            or ema_coeff is not None
            or percentiles is not None
            or with_throughput
            or bins is not None
            or weight is not None
        ):
            weighted = weight is not None
            options = reduce, window, ema_coeff, percentiles, with_throughput, weighted, bins
            if (track := self._track(key, options, first=value)) is None:
                return
        if weight is None and (
            type(value) is track.fast or (track.fast and type(value := quick(value)) is float)
        ):
            entries = track.entries
            entries.append(value)
            if len(entries) >= FOLD_AT:
                self._recorder.fold(track)
        else:
            self._log(track, value, weight)

    @compiled.made_after_graph
    def log_values(
        self,
        key: Key,
        values: Any,
        *,
        reduce: str | None = None,
        window: int | None = None,
        weight: Any = None,
        ema_coeff: float | None = None,
        percentiles: Percents = None,
        with_throughput: bool = False,
        bins: Bins = None,
        ids: Any = None,
    ) -> None:
        """Logs a 1-D sequence, array or tensor. `weight` is one number, or one for each value.

        `ids` name the values. Each id then counts once in an iteration, over all workers.
        """
        options = reduce, window, ema_coeff, percentiles, with_throughput, weight is not None, bins
        if ids is not None:
            if self._worker is not None:
                evaluation.log_by_id(self._recorder, key, values, weight, ids, (*options, True))
            return
        first = values if isinstance(values, list | tuple) else 0.0
        if track := self._track(key, options, first=first):
            for entry in calls.entries_for(track, values, weight, several=True):
                self._recorder.add(track, entry)

    @compiled.made_after_graph
    def log_dict(
        self,
        mapping: Mapping[Any, Any],
        *,
        key: Key | None = None,
        reduce: str | None = None,
        window: int | None = None,
        weight: Any = None,
        ema_coeff: float | None = None,
        percentiles: Percents = None,
        with_throughput: bool = False,
        bins: Bins = None,
    ) -> None:
        """Logs each leaf of a nested mapping under its path, with `key` as a prefix.

        None is skipped, unless its key keeps items. A call that raises logs nothing.
        """
        if self._worker is None:
            return
        options = reduce, window, ema_coeff, percentiles, with_throughput, weight is not None, bins
        if as_samples := calls.log_leaves(self._recorder, mapping, key, options, weight):
            self._worker.warn("samples", _AS_SAMPLES.format(as_samples[:5]))

    @compiled.never_traced
    def log_time(
        self,
        key: Key,
        *,
        reduce: str | None = None,
        window: int | None = None,
        ema_coeff: float | None = None,
        percentiles: Percents = None,
        with_throughput: bool = False,
        bins: Bins = None,
        device: Any = None,
    ) -> Timer:
        """A context manager and decorator that logs seconds; with `device`, those of a GPU."""
        options = reduce, window, ema_coeff, percentiles, with_throughput, False, bins
        if (track := self._track(key, options, timed=True)) is None:
            return Timer(_ignore)
        try:
            return Timer(_Handle(self, track).log_seconds, device_to_time(device), track.key)
        except calls.MISUSE as error:
            raise calls.naming(track.key, error) from None

    @compiled.never_traced
    def log_stats(self, obj: Any, *, key: Key | None = None) -> None:
        """Logs a stats dataclass or pydantic model, each field under its path after `key`.

        A worker's last one of a kind stands for an iteration. Tensors in it are read at once.
        """
        if self._worker is not None:
            name, entry = record_of(obj, key)
            track = self._recorder.declare(name, Spec(Record.name))
            require(track.reduce == Record.name, f"key {name!r} is in use for {track.reduce!r}")
            self._recorder.add(track, entry)

    @compiled.never_traced
    def metric(
        self,
        key: Key,
        *,
        reduce: str | None = None,
        window: int | None = None,
        ema_coeff: float | None = None,
        percentiles: Percents = None,
        with_throughput: bool = False,
        bins: Bins = None,
    ) -> Callable[..., None]:
        """A function `(value, weight=None)` bound to one key, for the hottest loops."""
        options = reduce, window, ema_coeff, percentiles, with_throughput, False, bins
        track = self._track(key, options)
        return _ignore if track is None else _Handle(self, track).log

    @compiled.never_traced
    def peek(self, key: Key, default: Any = _MISSING) -> Any:
        """This worker's own value since its last flush. Waits for values still on a device.

        With no value, it returns `default` if given; else NaN, or KeyError for an unknown key.
        """
        if self._worker is not None:
            try:
                if (value := self._worker.own_value(metric_key(key))) is not NO_VALUE:
                    return value
            except KeyError:
                if default is _MISSING:
                    raise
        return math.nan if default is _MISSING else default

    @compiled.never_traced
    def flush(self, iteration: int | None = None) -> None:
        """Hands over all that was logged since the last flush, and returns at once.

        Left out, `iteration` is this worker's previous one + 1; for a guest, the one that the
        run's workers are working on.
        """
        if self._worker is not None:
            compiled.keep_compiler_out()  # torch may have been imported since this was made.
            self._recorder.flush(
                None if iteration is None else whole_number(iteration, "iteration", 0)
            )

    @compiled.never_traced
    def state_dict(self) -> dict[str, Any]:
        """This worker's EMA and rolling state, as plain data for a checkpoint."""
        return checkpoint.dump(()) if self._worker is None else self._worker.save()

    @compiled.never_traced
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a `state_dict()`."""
        if self._worker is not None:
            self._worker.restore(state)

    @compiled.never_traced
    def drain(self, timeout: float | None = None) -> bool:
        """Waits until all that was flushed is sent or spooled; False if some is not."""
        return self._worker is None or self._worker.delivery.drain(_seconds(timeout))

    @compiled.never_traced
    def close(self, timeout: float | None = CLOSE_TIMEOUT_S) -> Counts:
        """Flushes what is left, and spools what Redis has not taken within `timeout` seconds."""
        if self._worker is None:
            return Counts()
        failures.note_close(self._worker)
        self._worker.begin_close(_seconds(timeout))
        self._worker.delivery.wait_until_ended(_seconds(timeout))
        return self._worker.delivery.counts()

    def __repr__(self) -> str:
        if self._worker is None:
            return "<Producer, disabled>"
        plan, state = self._worker.plan, "closed" if self._recorder.closed else "open"
        who = f"worker {plan.identity.worker!r}, process {plan.identity.process}"
        return f"<Producer of run {plan.run!r}, {who}, {state}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, _kind: object = None, error: BaseException | None = None, _traceback: object = None
    ) -> None:
        self._note_end(error)
        self.close()

    def __deepcopy__(self, memo: object) -> Self:
        return self  # A copy of a model or a config should log to the same place.

    def __reduce__(self) -> tuple[Any, ...]:
        """Sent to another process, it arrives as an empty guest that knows the keys' reducers."""
        if self._worker is None:
            return _copy, (None, {})
        specs = {track.key: track.spec for track in self._recorder.tracks}
        return _copy, (pickles.dump(self._worker), specs)

    @property
    def _is_copy(self) -> bool:
        """Whether it came from another Producer, by a fork or a pickle."""
        return self._worker is not None and self._worker.plan.is_copy

    @property
    def _has_unflushed(self) -> bool:
        return self._worker is not None and self._recorder.has_entries

    def _note_end(self, error: BaseException | None) -> None:
        """The exception that ends the work, if any, for a close that is about to come."""
        if self._worker is not None and not self._recorder.closed:
            self._worker.watch.note_end(error)

    def _track(
        self, key: Any, options: tuple[Any, ...], timed: bool = False, first: Any = 0.0
    ) -> Track | None:
        """None if not enabled."""
        if self._worker is None:
            return None
        return calls.track_for(self._recorder, key, options, timed, first)

    def _log(self, track: Track, value: Any, weight: Any) -> None:
        self._recorder.add(track, calls.entries_for(track, value, weight)[0])

    def _log_seconds(self, track: Any, seconds: float | DeviceTime) -> None:
        """A timer pickled by the first release calls this too, with a track that has only a key."""
        track = self._tracks[track.key]
        if isinstance(seconds, DeviceTime):
            self._recorder.add(track, Chunk(seconds, None))
        elif track.takes_items:
            self._log(track, seconds, None)
        else:
            self._recorder.add(track, seconds)


class _Handle:
    """A Producer and one of its keys: what `metric()` and a timer hold."""

    __slots__ = ("_producer", "_track")

    def __init__(self, producer: Producer, track: Track) -> None:
        self._producer = producer
        self._track = track

    def log_seconds(self, seconds: float | DeviceTime) -> None:
        self._producer._log_seconds(self._track, seconds)

    @compiled.made_after_graph
    def log(self, value: Any, weight: Any = None) -> None:
        track = self._track
        if type(value) is track.fast and weight is None:
            entries = track.entries
            entries.append(value)
            if len(entries) >= FOLD_AT:
                self._producer._recorder.fold(track)
        else:
            self._producer.log_value(track.key, value, weight=weight)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _copy_handle, (self._producer, self._track.key)


# Pickles name this function and the next, so neither may move or change its arguments.
def _copy(saved: Any, specs: Mapping[str, Spec]) -> Producer:
    producer = Producer(enabled=False)
    if saved is not None:
        recorder = producer._open(pickles.load(saved)).recorder
        for key, spec in specs.items():
            recorder.declare(key, spec)
    return producer


def _copy_handle(producer: Producer, key: str) -> _Handle:
    return _Handle(producer, producer._tracks[key])


def _seconds(timeout: float | None) -> float:
    return math.inf if timeout is None else float(timeout)


def _ignore(value: Any, weight: Any = None) -> None:
    """What a disabled Producer does with a value."""
