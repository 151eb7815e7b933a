"""W&B's classes, apart from the run: the config, the summary, histograms, and what is not kept."""

import os
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np

from runfold.producer.recording.configs import plain_config
from runfold.producer.standins import values
from runfold.producer.standins.values import Unkept, ignore


class Error(Exception):
    """Scripts catch it. It is raised only where W&B raises it too."""


class UsageError(Error):
    """Never raised."""


class CommError(Error):
    """Never raised."""


class ConfigError(Error):
    """Never raised: any value of the config may change."""


class Settings(SimpleNamespace):
    """Takes any of W&B's settings. `init` reads those that name and label the run."""


class _Fields(MutableMapping[str, Any]):
    """A mapping whose keys are attributes too."""

    _items: dict[str, Any]
    _on_change: Callable[[Mapping[str, Any]], None]

    def __init__(self, on_change: Callable[[Mapping[str, Any]], None] = ignore) -> None:
        vars(self).update(_items={}, _on_change=on_change)

    def update(self, d: Any = (), allow_val_change: Any = None, **more: Any) -> None:  # type: ignore[override]
        changes = as_settings(d) | more
        self._items.update(changes)
        self._on_change(changes)

    def setdefaults(self, d: Any) -> None:
        self.update({key: value for key, value in as_settings(d).items() if key not in self})

    def as_dict(self) -> dict[str, Any]:
        return dict(self._items)

    _as_dict = as_dict
    persist = ignore

    def __getitem__(self, key: str) -> Any:
        return self._items[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    __setattr__ = __setitem__

    def __delitem__(self, key: str) -> None:
        del self._items[key]

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["_items"][name]
        except KeyError:
            raise AttributeError(f"the {type(self).__name__.lower()} has no {name!r}") from None

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return repr(self._items)

    def __reduce__(self) -> tuple[Any, ...]:
        """Checkpoints hold configs, and should not hold the run with them."""
        return type(self), (), None, None, iter(self._items.items())


class Config(_Fields):
    """A run's hyperparameters."""


class Summary(_Fields):
    """Each key's last value, and what the script has set."""


def as_settings(given: Any) -> dict[str, Any]:
    """From all that W&B takes for a config. A mapping's values stay the script's own objects."""
    try:
        if isinstance(given, str | os.PathLike):
            import yaml  # type: ignore[import-untyped]

            with open(given, encoding="utf-8-sig") as file:
                entries = yaml.safe_load(file).items()
            return {k: v.get("value", v) if isinstance(v, dict) else v for k, v in entries}
        if isinstance(given, Mapping | list | tuple) and not hasattr(given, "_fields"):
            with suppress(Exception):  # An OmegaConf may have values that can't be read.
                return dict(given)
        return {} if given is None else plain_config(given)
    except Exception as error:
        values.refuse(type(given).__name__, "config", error)
        return {}


class Histogram:
    """Bins values as W&B does, or takes the result of `numpy.histogram`."""

    def __init__(self, sequence: Any = None, np_histogram: Any = None, num_bins: int = 64) -> None:
        self._known: tuple[float, ...] = ()
        if np_histogram is None:
            samples = values.as_floats(sequence).ravel()
            samples = samples[np.isfinite(samples)]
            np_histogram = np.histogram(samples, num_bins)
            if samples.size:
                self._known = samples.sum(), samples.min(), samples.max()
        self.histogram, self.bins = (np.asarray(each).tolist() for each in np_histogram)

    def as_binned(self) -> tuple[Any, ...]:
        return values.as_floats(self.histogram), values.as_floats(self.bins), *self._known


class _Taking(Unkept):
    """Takes any arguments, and forgets them."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        raise values.lacking(f"wandb.{type(self).__name__}", name)


class Image(_Taking):
    """Not kept."""

    kind = "images"


class Video(_Taking):
    """Not kept."""

    kind = "videos"


class Audio(_Taking):
    """Not kept."""

    kind = "sounds"


class Html(_Taking):
    """Not kept."""

    kind = "HTML pages"


class Object3D(_Taking):
    """Not kept."""

    kind = "3D objects"


class Chart(_Taking):
    """Not kept."""

    kind = "charts and layouts"


class Table(_Taking):
    """Not kept. It holds its rows, since scripts build each table from the last one's."""

    kind = "tables"

    def __init__(
        self,
        columns: Any = None,
        data: Any = None,
        rows: Any = None,
        dataframe: Any = None,
        *_: Any,
        **__: Any,
    ) -> None:
        data = next((each for each in (data, rows, dataframe) if each is not None), ())
        if hasattr(data, "columns"):
            columns, data = data.columns, data.to_numpy()
        self.columns = ["Input", "Output", "Expected"] if columns is None else list(columns)
        self.data = [list(row) for row in data]

    def add_data(self, *row: Any) -> None:
        self.data.append(list(row))

    add_row = add_data

    def add_column(self, name: str, data: Any, optional: bool = False) -> None:
        self.data = self.data if self.columns else [[] for _ in data]
        self.columns.append(name)
        for row, value in zip(self.data, data, strict=False):
            row.append(value)

    def get_column(self, name: str, convert_to: str | None = None) -> Any:
        column = [row[self.columns.index(name)] for row in self.data]
        return np.array(column) if convert_to else column

    def iterrows(self) -> Iterator[tuple[int, list[Any]]]:
        return enumerate(self.data)


class Artifact(_Taking):
    """Not kept, so there is none to download either."""

    kind = "artifacts and files"

    def __init__(
        self,
        name: Any = "",
        type: str | None = None,
        description: str | None = None,
        metadata: dict[str, Any] | None = None,
        *_: Any,
        **__: Any,
    ) -> None:
        self.name, self.type, self.description = name, type, description
        self.metadata, self.aliases = metadata or {}, list[str]()

    add = add_file = add_dir = add_reference = remove = __setitem__ = ignore
    save = link = values.dropping(kind)

    def new_file(self, name: str, mode: str = "w", encoding: str | None = None) -> Any:
        return open(os.devnull, mode.replace("x", "w"), encoding=encoding)

    def wait(self, timeout: float | None = None) -> "Artifact":
        return self
