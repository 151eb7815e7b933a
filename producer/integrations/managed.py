"""What all integrations share: a Producer that opens late, and hooks that never raise."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from runfold.config.settings import Settings, load_settings
from runfold.core.names import run_name
from runfold.producer.producer import Producer
from runfold.producer.recording.configs import config_text
from runfold.producer.recording.timer import Timer
from runfold.producer.warner import log

_Hook = TypeVar("_Hook", bound=Callable[..., None])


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
        self._timers: dict[str, Timer] = {}
        self._warned: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return ManagedProducer, (self.run, self.options)

    @property
    def enabled(self) -> bool:
        return bool(self.options.get("enabled", True))

    def checked(self) -> "ManagedProducer":
        """Raises for a missing run name or a bad URL now, before any training is at stake."""
        if self.enabled:
            self.target()
        return self

    def target(self) -> tuple[Settings, str]:
        settings = load_settings(url=self.options.get("url"))
        run = settings.run if self.run is None else run_name(self.run)
        if run is None:
            raise ValueError("no run name: pass run=... or set RUNFOLD_RUN")
        return settings, run

    def open(self, config: Mapping[str, Any] | None = None, **found: Any) -> None:
        """Starts a Producer with what the framework has `found`; the user's options win."""
        self.close()
        if config:
            with self.shield("keeping the hyperparameters"):
                config_text(config)
                found["config"] = config
        self.producer = Producer(self.run, **{**found, **self.options})

    def close(self) -> None:
        producer, self.producer = self.producer, Producer(enabled=False)
        self._timers.clear()
        producer.close()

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
        self._timers.pop(key, None)

    @contextmanager
    def shield(self, what: str) -> Iterator[None]:
        """Turns an error into one warning for each `what`."""
        try:
            yield
        except Exception as error:
            if what not in self._warned:
                self._warned.add(what)
                log.warning("runfold: %s failed, and training goes on: %r", what, error)
                log.debug("runfold: the traceback of that error", exc_info=True)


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
        return self._managed.producer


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


def leaves(mapping: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in mapping.items():
        path = f"{prefix}/{name}" if prefix else str(name)
        if isinstance(value, Mapping):
            yield from leaves(value, path)
        else:
            yield path, value
