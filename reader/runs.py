"""`runfold.runs()`: many runs, for programs."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, overload

from runfold.config.extras import import_extra
from runfold.config.settings import Settings, load_settings
from runfold.core.names import Key, metric_key
from runfold.core.result import ABOUT
from runfold.core.stored.run_record import checked_group, checked_tags
from runfold.reader.comparing.choosing import EVERY_RUN, choose_runs, no_match, require_key
from runfold.reader.comparing.frames import history_frame, summary_frame
from runfold.reader.comparing.ranking import Comparison, compare_runs
from runfold.reader.comparing.scores import Measure
from runfold.reader.comparing.summaries import RunSummary
from runfold.reader.sources.opening import open_source, or_local_history
from runfold.reader.wording import counted, some_of

if TYPE_CHECKING:
    import pandas

log = logging.getLogger("runfold")


def runs(
    pattern: str | Iterable[str] = EVERY_RUN,
    *,
    url: str | None = None,
    group: str | None = None,
    tag: str | Iterable[str] | None = None,
) -> "Runs":
    """The runs whose names match, as they are now, in order of name.

    A pattern, group or tag that matches nothing raises LookupError, which names the near ones.

    Args:
        pattern: A name, in which `*` and `?` are wildcards; or several, such as a frame's index.
        url: The server or a history, as for a `Reader`.
        group: Only the runs in this group.
        tag: Only the runs with this tag, or with all of these.
    """
    is_several = isinstance(pattern, Iterable) and not isinstance(pattern, str | bytes)
    patterns = [_text(each) for each in (pattern if is_several else [pattern])]
    settings = or_local_history(load_settings(url=url), None)
    group = None if group is None else checked_group(group)
    tags = () if tag is None else checked_tags(tag)
    with closing(open_source(settings)) as source:
        found, unreadable = choose_runs(source, patterns, group, tags, with_extremes=True)
    for name, why in unreadable.items():
        log.warning("runfold: run %r is left out: %s", name, why)
    return Runs(settings, found)


def _text(pattern: object) -> str:
    if not isinstance(pattern, str):
        raise TypeError(f"pattern must be text, not {type(pattern).__name__}")
    return str(pattern)


class Runs(Sequence[RunSummary]):
    """A sequence of runs, which a run's name indexes too. It holds no connection."""

    def __init__(self, settings: Settings, found: Sequence[RunSummary]) -> None:
        self._settings = settings
        self._runs = list(found)

    def to_pandas(self) -> "pandas.DataFrame":
        """A row for each run, indexed by name.

        The columns are `state`, `:iteration`, `:group` and `:tags`; `config/NAME` for each setting;
        and each key's last, lowest and highest value as `KEY`, `KEY:best_min` and `KEY:best_max`.
        """
        return summary_frame(import_extra("pandas", extra="pandas"), self._runs)

    def history(self, keys: Key | Iterable[Key]) -> "pandas.DataFrame":
        """One long frame with the columns `run`, `iteration` and one for each key.

        It has a row for each run and iteration with any of the keys. Derived fields and such as
        `:time` may be among them. Put a tuple key inside a list.
        """
        pandas = import_extra("pandas", extra="pandas")
        given = [keys] if isinstance(keys, str) else keys
        names = list(dict.fromkeys(str(k) if k in ABOUT else metric_key(k) for k in given))
        if not (metrics := [name for name in names if name not in ABOUT]):
            raise ValueError("history needs the key of a metric")
        for name in metrics:
            require_key(self._runs, name, is_number=False)
        with closing(open_source(self._settings)) as source:
            return history_frame(pandas, source, self._runs, names)

    def compare(
        self,
        key: Key,
        *,
        max: bool = False,
        min: bool = False,
        group_by: str | Iterable[str] = (),
        best: bool = False,
        at: float | None = None,
        x: Key | None = None,
        only_finished: bool = False,
    ) -> Comparison:
        """Ranks the runs, or groups of seeds, by a key's last value.

        Args:
            key: A key, or a derived field such as `return:p50`.
            max: Higher is better. Give this or `min`.
            min: Lower is better.
            group_by: Settings of the config. Runs that agree in them are seeds of one group.
            best: Take each run's best value instead of its last.
            at: Look no further than this iteration, or this value of `x`.
            x: A key that counts progress, such as `env_steps`.
            only_finished: Leave the runs that are unfinished or shorter out of the numbers.
        """
        if bool(max) == bool(min):
            raise ValueError("say which way is better: pass max=True or min=True")
        if at is None and x is not None:
            raise ValueError("x does nothing without at")
        if at is not None and not (math.isfinite(at) and (at >= 0 or x is not None)):
            raise ValueError(f"at is {at}, which no run can reach")
        measure = Measure(metric_key(key), max, best, at, None if x is None else metric_key(x))
        settings = [group_by] if isinstance(group_by, str) else list(group_by)
        with closing(open_source(self._settings)) as source:
            return compare_runs(source, self._runs, measure, settings, only_finished)

    @overload
    def __getitem__(self, index: int | str) -> RunSummary: ...

    @overload
    def __getitem__(self, index: slice) -> "Runs": ...

    def __getitem__(self, index: int | str | slice) -> "RunSummary | Runs":
        if isinstance(index, slice):
            return Runs(self._settings, self._runs[index])
        if not isinstance(index, str):
            return self._runs[index]
        by_name = {run.name: run for run in self._runs}
        if index not in by_name:
            raise no_match(f"none of these runs is {index!r}", index, by_name, "runs")
        return by_name[index]

    def __contains__(self, run: object) -> bool:
        return any(run == each.name or run == each for each in self._runs)

    def __iter__(self) -> Iterator[RunSummary]:
        return iter(self._runs)

    def __len__(self) -> int:
        return len(self._runs)

    def __repr__(self) -> str:
        return f"<{counted(len(self), 'run')}: {some_of([run.name for run in self._runs])}>"

    def __reduce__(self) -> tuple[object, ...]:
        """A pickle would hold private classes, and the server's password."""
        raise TypeError("runs can't be pickled; keep their to_pandas() instead")
