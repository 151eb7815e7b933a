"""The `latest` hash: each metric's fields from the highest iteration that has it.

An evaluation is one whole: no metric of an earlier one stands beside it.
"""

from collections.abc import Iterable, Mapping

from runfold.aggregator.changes import Change, UpdateLatest
from runfold.aggregator.run.journal import Journal
from runfold.aggregator.store.results import ResultStore
from runfold.core.fields import outdated, parent_key
from runfold.core.layers import by_metric
from runfold.core.result import ABOUT
from runfold.core.stored.records import Source, Texts


class Latest:
    """Gathers changes, so that a commit of many iterations writes each field once."""

    def __init__(self, store: ResultStore) -> None:
        self._store = store
        self._sources = Journal(store.sources())
        self._copy_of: int | None = None  # The result that `_fields` and `_stale` apply to.
        self._fields: dict[str, str] = {}
        self._stale: set[str] = set()
        self._may_outdate = False  # Whether an evaluation may be newer than one of its metrics.
        self._retracted = {key for key, source in self._sources.items() if not source.suffixes}

    def replace(self, iteration: int, metrics: Texts) -> bool:
        """Copies the highest iteration's whole result, unless an earlier one has other metrics."""
        sources = self._sources
        if not sources.keys() <= metrics.keys():
            return False
        for key, texts in metrics.items():
            if source := sources.get(key):
                source.iteration, source.suffixes = iteration, list(texts)
            else:
                sources[key] = Source(iteration, iteration, list(texts))
        sources.edit_all()
        self._copy_of, self._fields, self._stale = iteration, {}, set()
        return True

    def update(self, iteration: int, metrics: Texts) -> None:
        for key, texts in metrics.items():
            if ":" in key and self._is_shadowed(key):
                continue
            self._may_outdate |= ":kind" in texts
            source = self._sources.get(key)
            if source is None:
                self._sources.put(key, Source(iteration, iteration, []))
            elif source.first <= iteration < source.iteration:
                continue
            source = self._sources.edit(key)
            source.first = min(source.first, iteration)
            if iteration >= source.iteration:
                suffixes = list(texts)
                if suffixes != source.suffixes:
                    self._remove(
                        [key + suffix for suffix in source.suffixes if suffix not in texts]
                    )
                    self._drop({key + suffix for suffix in texts if suffix} & self._sources.keys())
                source.iteration, source.suffixes = iteration, suffixes
                for suffix, text in texts.items():
                    self._fields[key + suffix] = text

    def correct(self, iteration: int, key: str, text: str) -> None:
        """Changes a key's own value, if it comes from that iteration."""
        if (source := self._sources.get(key)) and source.iteration == iteration:
            self._fields[key] = text

    def describe(self, about: Mapping[str, str]) -> None:
        """Takes the fields about the highest iteration."""
        self._remove([name for name in ABOUT if name not in about])
        self._fields.update(about)

    def keys_from(self, iteration: int) -> set[str]:
        return {key for key, source in self._sources.items() if source.iteration == iteration}

    def retract(self, iteration: int, keys: Iterable[str]) -> None:
        """An iteration no longer has these metrics. Once that is committed, `mend` looks back."""
        for key in keys:
            if (source := self._sources.get(key)) and source.iteration == iteration:
                self._remove([key + suffix for suffix in source.suffixes])
                self._sources.edit(key).suffixes = []
                self._retracted.add(key)

    def mend(self) -> bool:
        """Finds the retracted metrics in earlier results. False if there was nothing to do."""
        if not self._retracted:
            return False
        keys, self._retracted = self._retracted, set()
        if sources := {k: s for k in keys if (s := self._sources.get(k)) and not s.suffixes}:
            self._look_back(sources, max(source.iteration for source in sources.values()))
        return True

    def rewind(self, kept: int) -> None:
        """Goes back to the results up to `kept`, which must all be committed."""
        self._look_back({k: s for k, s in self._sources.items() if s.iteration > kept}, kept)
        page = next(self._store.iterations_down_from(kept), None)
        result = self._store.result(page[0]) if page else {}
        self.describe({name: text for name, text in result.items() if name in ABOUT})

    def _look_back(self, sources: Mapping[str, Source], last: int) -> None:
        """Takes each of these metrics from the highest result up to `last` that has it."""
        # What an evaluation had outdated may be current again.
        outdated_ones = self._older_than({key: each.iteration for key, each in sources.items()})
        sources, self._may_outdate = {**sources, **outdated_ones}, True
        self._drop(sources)
        wanted = {key: source.first for key, source in sources.items() if source.first <= last}
        pages = self._store.iterations_down_from(last)
        while wanted and (page := next(pages, None)):
            found = self._store.fields_present(page, list(wanted))
            for iteration, keys in zip(page, found, strict=True):
                if keys := keys & wanted.keys():
                    metrics = by_metric(self._store.result(iteration))
                    self.update(iteration, {key: metrics[key] for key in keys if key in metrics})
                    for key in keys & metrics.keys():
                        self._sources.edit(key).first = wanted.pop(key)
            wanted = {key: first for key, first in wanted.items() if first < page[-1]}

    def changes(self) -> list[Change]:
        """All that has changed since the last call."""
        if self._may_outdate:
            self._outdate()
        removed, sources = self._stale - self._fields.keys(), self._sources
        changed = sources.take_edits()
        update = UpdateLatest(self._copy_of, removed, self._fields, changed)
        self._copy_of, self._fields, self._stale = None, {}, set()
        return [update] if update.copy_of is not None or any(update[1:]) else []

    def _outdate(self) -> None:
        self._may_outdate = False
        evaluations = {k: s.iteration for k, s in self._sources.items() if _is_evaluation(s)}
        for key, source in self._older_than(evaluations).items():
            self._remove([key + suffix for suffix in source.suffixes])
            self._fields |= {key + s: text for s, text in outdated(source.suffixes).items()}

    def _older_than(self, evaluations: Mapping[str, int]) -> dict[str, Source]:
        """The metrics of each of these that come from before its iteration."""
        sources = self._sources.items() if evaluations else ()
        return {
            key: source
            for key, source in sources
            if source.suffixes and source.iteration < evaluations.get(parent_key(key) or "", 0)
        }

    def _is_shadowed(self, key: str) -> bool:
        """Whether a key equals another's derived field, which then stands."""
        base, _, suffix = key.rpartition(":")
        return base in self._sources and f":{suffix}" in self._sources[base].suffixes

    def _drop(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._remove([key + suffix for suffix in self._sources.take(key).suffixes])

    def _remove(self, names: list[str]) -> None:
        self._stale.update(names)
        for name in names:
            self._fields.pop(name, None)


def _is_evaluation(source: Source) -> bool:
    return ":kind" in source.suffixes and ":count" not in source.suffixes  # An array has both.
