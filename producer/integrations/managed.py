"""What all integrations share: a Producer that opens late, and hooks that never raise."""

import atexit
import functools
import inspect
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, TypeVar, cast

from runfold.config.redis.client import Server
from runfold.config.redis.faults import FAULTS
from runfold.config.settings import Settings, load_settings
from runfold.core.names import run_name
from runfold.core.stored.keys import RunKeys
from runfold.core.stored.run_record import LABELS
from runfold.producer.integrations.patches import Patches
from runfold.producer.integrations.step_keys import StepKeys
from runfold.producer.plan import Plan
from runfold.producer.process.pickles import url_from_pickle, url_to_pickle
from runfold.producer.process.provenance import labels_of
from runfold.producer.producer import Producer
from runfold.producer.recording.configs import config_text
from runfold.producer.recording.timer import Timer
from runfold.producer.warner import Warner, log
from runfold.producer.worker import Worker

_Hook = TypeVar("_Hook", bound=Callable[..., None])

_UNSEEN = (
    "can't read which keys step {} has ({}), so if another script logged one of this evaluation's "
    "keys there, the two are averaged. Give this evaluation's metrics names of their own"
)


@dataclass
class _RunSoFar:
    """What this thread has done in one run, through any callback."""

    keys: StepKeys = field(default_factory=StepKeys)
    trainer: "weakref.ref[ManagedProducer] | None" = None  # The last to have trained it.


_RUNS: dict[tuple[object, ...], _RunSoFar] = {}


class _Marked(Producer):
    """A Producer whose identity says what only a framework can know."""

    def __init__(self, run: str, marks: Mapping[str, Any], **options: Any) -> None:
        self._marks = marks
        super().__init__(run, **options)

    def _open(self, plan: Plan) -> Worker:
        return super()._open(replace(plan, identity=replace(plan.identity, **self._marks)))


class ManagedProducer:
    """A Producer that an integration opens and closes on the user's behalf.

    It keeps the user's arguments until the framework knows the rank and where it resumes.
    A copy, by `pickle` or `deepcopy`, has the arguments but no open Producer.
    """

    def __init__(self, run: str | None, options: Mapping[str, Any]) -> None:
        inspect.signature(Producer).bind(run, **options)  # A mistyped option fails now.
        self.run = run
        self.options = dict(options)
        self.producer = Producer(enabled=False)
        self.patches = Patches()
        self.is_training = False
        self.trial: str | None = None  # Of a hyperparameter search. Each is a run of its own.
        self._so_far = _RunSoFar()
        self._afterwards: Producer | None = None
        self.is_open = self._has_opened = False
        self._last_step: int | None = None  # That the open Producer has flushed.
        self._finish: Callable[[], None] | None = None
        self._pid = os.getpid()
        self._timers: dict[str, Timer] = {}
        self._warned: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        options = dict(self.options)
        if options.get("url"):
            options["url"] = url_to_pickle(options["url"], Warner(self.run or "", "callback"))
        return _unpickled, (self.run, options)

    @property
    def enabled(self) -> bool:
        return bool(self.options.get("enabled", True))

    def checked(self) -> "ManagedProducer":
        """Raises for a missing run name, a bad URL or tag now, before any training is at stake."""
        if self.enabled:
            labels_of(self.target()[0], *map(self.options.get, LABELS))
        return self

    def target(self) -> tuple[Settings, str]:
        settings = load_settings(url=self.options.get("url"))
        run = settings.run if self.run is None else run_name(self.run)
        if run is None:
            raise ValueError("no run name: pass run=... or set RUNFOLD_RUN")
        return settings, run if self.trial is None else f"{run}-{self.trial}"

    def open_training(
        self,
        resume_from: int | None,
        *,
        config: Mapping[str, Any] | None = None,
        trial: str | None = None,
        finish: Callable[[], None] | None = None,
        sparse: bool = False,
        knows_start: bool = True,
        **place: Any,
    ) -> None:
        """Starts a Producer with what the framework has found; the user's options win.

        Most frameworks have no hook for a training that raised. So `finish`, which should flush the
        last steps under their own number, is called when it is closed or the process exits.

        Args:
            resume_from: None for a training from step 0, unless `knows_start` is false.
            sparse: Any rank may skip any step, as with a logger that the user calls.
        """
        self._let_go()
        self.trial = trial
        if not self.enabled:
            return
        # A training from step 0 takes the place of the run's earlier ones. `resume_from=-1` would
        # hide all else too: an evaluation just before, or the user's own Producer.
        is_fresh = resume_from is None and knows_start
        marks = {"from_scratch": is_fresh, "sparse": sparse, "reruns": sparse}
        so_far = self._look_up_run()
        if so_far.trainer:
            if earlier := so_far.trainer():
                earlier._let_go()
            # Said outright, as the last training may have failed before any iteration they share.
            resume_from = -1 if is_fresh else resume_from
        if resume_from is not None:
            so_far.keys.forget_after(resume_from)
        so_far.trainer = weakref.ref(self)
        if config:
            with self.shield("keeping the hyperparameters"):
                config_text(config)
                place["config"] = config
        self.producer = self._new_producer(marks, resume_from=resume_from, **place)
        self.is_training = self.is_open = True
        self._finish, self._pid = finish, os.getpid()

    def open_evaluation(self, worker: str | None) -> None:
        """An evaluation on its own adds to an iteration, and must not start an attempt."""
        self.close()
        if self.enabled:
            self._look_up_run()
            self.producer = self._new_producer(guest=True, worker=worker)
            self.is_open = True

    def go_on_from(self, other: "ManagedProducer", finish: Callable[[], None]) -> None:
        """Takes over the training that `other` has open."""
        if other is not self:
            self._let_go()
            self.producer, other.producer = other.producer, self.producer
            self._last_step = other._last_step
            other.close()
            self.is_training = self.is_open = self._has_opened = True
            self._look_up_run().trainer = weakref.ref(self)
        self._finish = finish

    def finish(self) -> None:
        """Flushes what is left, which a close would put in an iteration after the last."""
        finish, self._finish = self._finish, None
        if self._pid != os.getpid():  # A forked child would count the steps again.
            return
        with self.shield("flushing the last steps"):
            if finish:
                finish()
            if self._last_step is not None and self.producer._has_unflushed:
                self.flush(self._last_step)

    def close(self) -> None:
        self.finish()
        producer, self.producer = self.producer, Producer(enabled=False)
        self.is_training = self.is_open = False
        self._last_step = None
        producer.close()
        for key in list(self._timers):
            self.cancel(key)

    def note_failure(self, error: BaseException) -> None:
        """For a framework that tells of the exception that ends its training, before the close."""
        self.producer._note_end(error)

    def for_user(self) -> Producer:
        """The open Producer or, once that has closed, a guest that adds to the last iteration."""
        if self.is_open or not self.enabled:
            return self.producer
        if not self._has_opened:
            self.warn("early", "a callback's `metrics` ignores values until training starts")
        elif self._afterwards is None:
            with self.shield("logging after training"):
                self._afterwards = self._new_producer(guest=True)
        return self._afterwards or self.producer

    def log(self, key: str, value: Any, **options: Any) -> None:
        """Logs a value that the user has named, so that a fault of one key spares the others."""
        self._so_far.keys.note(key)
        with self.shield(f"logging {key!r}"):
            self.producer.log_value(key, value, **options)

    def log_reported(self, key: str, value: Any, reduce: str = "mean") -> None:
        """Logs whatever a framework's logger was handed: a number, or else an item."""
        if is_number(value):
            self.log(key, value, reduce=reduce)
        elif isinstance(value, str | list | tuple | Mapping) or hasattr(value, "shape"):
            self.log(key, value, reduce="item")
        elif value is not None:
            self.warn(key, f"{key!r} is left out: a {type(value).__name__} is no number or text")

    def flush(self, step: int) -> None:
        self._so_far.keys.flushed(step)
        self._last_step = step
        self.producer.flush(step)

    def renamer(self, step: int) -> Callable[[str], str]:
        """Gives each of an evaluation's keys a name that `step` does not have yet."""
        may_wait = self.enabled and not self.is_training
        return self._so_far.keys.renamer(step, self._stored_keys if may_wait else None)

    def _stored_keys(self, step: int) -> list[str]:
        settings, run = self.target()
        try:
            with Server(settings) as server:
                result = RunKeys(settings.prefix, run).current.result(step)
                return [name.decode() for name in server.client.hkeys(result)]
        except FAULTS as error:  # An outage, or a worker's ACL.
            self.warn("unseen", _UNSEEN.format(step, error))
            return []

    def _look_up_run(self) -> _RunSoFar:
        settings, run = self.target()
        who = os.getpid(), threading.get_ident(), *map(self.options.get, ("worker", "guest"))
        name = *who, str(settings.address), settings.prefix, run
        self._so_far = _RUNS.setdefault(name, _RunSoFar())
        return self._so_far

    def _new_producer(self, marks: Mapping[str, Any] | None = None, **found: Any) -> Producer:
        producer = _Marked(self.target()[1], marks or {}, **found | self.options)
        self._has_opened = True
        return producer

    def _let_go(self) -> None:
        self.close()
        afterwards, self._afterwards = self._afterwards, None
        if afterwards:
            afterwards.close()

    def start(self, key: str, device: Any = None) -> None:
        """Starts timing a span that ends in another hook. Started again, it begins anew."""
        on_gpu = getattr(device, "type", None) in ("cuda", "xpu")
        with self.shield(f"timing {key!r}"):
            timer = self.producer.log_time(key, device=device if on_gpu else None)
            timer.__enter__()
            self._timers[key] = timer

    def stop(self, key: str) -> None:
        if timer := self._timers.pop(key, None):
            with self.shield(f"timing {key!r}"):
                timer.__exit__()

    def log_seconds(self, key: str, seconds: float) -> None:
        """For a span that the framework has timed itself."""
        self.producer.log_time(key)  # Marks the key as a time, so that its slowest worker is named.
        self.producer.log_value(key, seconds)

    def cancel(self, key: str) -> None:
        if timer := self._timers.pop(key, None):
            timer._abandon()

    @contextmanager
    def shield(self, what: str) -> Iterator[None]:
        """Turns an error into one warning for each `what`."""
        try:
            yield
        except Exception as error:
            if self.warn(what, f"{what} failed, and training goes on: {error!r}"):
                log.debug("runfold: the traceback of that error", exc_info=True)

    def warn(self, topic: str, message: str) -> bool:
        """Warns once for each topic, and says whether this was the time."""
        is_new = topic not in self._warned
        if is_new:
            self._warned.add(topic)
            log.warning("runfold: %s", message)
        return is_new


@atexit.register  # Later than the Producers' own handler, and so it runs before they close.
def _finish_all() -> None:
    for so_far in list(_RUNS.values()):
        if managed := so_far.trainer and so_far.trainer():
            managed.finish()


def _unpickled(run: str | None, options: dict[str, Any]) -> ManagedProducer:
    if options.get("url"):
        options["url"] = url_from_pickle(options["url"])
    return ManagedProducer(run, options)


# Attributes, by their names in the pickles of the first release.
_RENAMED = {"_hookup": "_managed", "hookup": "managed"}


class LoadsOldPickles:
    """For an object that holds a `ManagedProducer`, and that may be in a checkpoint."""

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update({_RENAMED.get(name, name): value for name, value in state.items()})


class Integration(LoadsOldPickles):
    """The base of each framework's callback."""

    _managed: ManagedProducer

    @property
    def metrics(self) -> Producer:
        """The Producer, for values of your own. Before training starts, it ignores them."""
        return self._managed.for_user()


def shielded(hook: _Hook) -> _Hook:
    """For a method of an `Integration` that the framework calls."""

    @functools.wraps(hook)
    def call(self: Integration, *args: Any, **kwargs: Any) -> None:
        with self._managed.shield(hook.__qualname__):
            hook(self, *args, **kwargs)

    return cast(_Hook, call)


def place_in(rank: int, world_size: int) -> dict[str, Any]:
    """A single process names no rank, so that a script run again starts its run afresh."""
    return {"worker": rank, "world_size": world_size} if world_size > 1 else {}


def calling(kind: type) -> Any:
    """The nearest object of that class with a method on the stack, or None.

    Hooks are given a trainer's parts, but seldom the trainer.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if isinstance(caller := frame.f_locals.get("self"), kind):
            return caller
    return None


def is_number(value: Any) -> bool:
    """A tensor or an array of one element is one too."""
    shape = getattr(value, "shape", None)
    return isinstance(value, Real) or (shape is not None and all(size == 1 for size in shape))


def leaves(mapping: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in mapping.items():
        path = f"{prefix}/{name}" if prefix else str(name)
        if isinstance(value, Mapping):
            yield from leaves(value, path)
        else:
            yield path, value
