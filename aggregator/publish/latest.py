"""The `latest` hash: each metric's fields from the highest iteration that has it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from runfold.aggregator.store.commit import Commit
from runfold.aggregator.store.run_store import Store
from runfold.core.fields import base_key
from runfold.core.result import ABOUT
from runfold.core.stored.records import Source

Texts = dict[str, dict[str, str]]  # Key → suffix → text.


class Latest:
    """Gathers changes, so that a commit of many iterations writes each field once."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._sources = store.load_sources()
        self._changed: set[str] = set()
        self._copy_of: int | None = None  # The result that `_fields` and `_stale` apply to.
        self._fields: dict[str, str] = {}
        self._stale: set[str] = set()
        self._retracted = {key for key, source in self._sources.items() if not source.suffixes}

    def replace(self, iteration: int, metrics: Texts) -> bool:
        """Copies the highest iteration's whole result, unless an earlier one has other metrics."""
        sources = self._sources
        if not sources.keys() <= metrics.keys():
            return False
        for key, texts in metrics.items():
            first = sources[key].first if key in sources else iteration
            sources[key] = Source(iteration, first, list(texts))
        self._changed.update(metrics)
        self._copy_of, self._fields, self._stale = iteration, {}, set()
        return True

    def update(self, iteration: int, metrics: Texts) -> None:
        for key, texts in metrics.items():
            if ":" in key and self._is_shadowed(key):
                continue
            source = self._sources.get(key)
            if source is None:
                source = self._sources[key] = Source(iteration, iteration, [])
            elif iteration < source.first:
                source.first = iteration
            elif iteration < source.iteration:
                continue
            self._changed.add(key)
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
                source.suffixes = []
                self._changed.add(key)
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
        self._drop(sources)
        wanted = {key: source.first for key, source in sources.items() if source.first <= last}
        for page in self._store.iterations_down_from(last):
            if not (wanted := {key: first for key, first in wanted.items() if first <= page[0]}):
                break
            found = self._store.fields_present(page, list(wanted))
            for iteration, keys in zip(page, found, strict=True):
                if keys := keys & wanted.keys():
                    metrics = _by_metric(self._store.result(iteration))
                    self.update(iteration, {key: metrics[key] for key in keys if key in metrics})
                    for key in keys & metrics.keys():
                        self._sources[key].first = wanted.pop(key)

    def write(self, commit: Commit) -> None:
        keys, sources = self._store.keys, self._sources
        if self._copy_of is not None:
            commit.copy_to_latest(self._copy_of)
        commit.remove_fields(keys.current.latest, self._stale - self._fields.keys())
        commit.set_texts(keys.current.latest, self._fields)
        commit.remove_fields(keys.sources, [key for key in self._changed if key not in sources])
        commit.set_fields(
            keys.sources, _packed({k: sources[k] for k in self._changed if k in sources})
        )
        self._copy_of, self._changed, self._fields, self._stale = None, set(), {}, set()

    def _is_shadowed(self, key: str) -> bool:
        """Whether a key equals another's derived field, which then stands."""
        base, _, suffix = key.rpartition(":")
        return base in self._sources and f":{suffix}" in self._sources[base].suffixes

    def _drop(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._remove([key + suffix for suffix in self._sources.pop(key).suffixes])
            self._changed.add(key)

    def _remove(self, names: list[str]) -> None:
        self._stale.update(names)
        for name in names:
            self._fields.pop(name, None)


def _packed(sources: Mapping[str, Source]) -> dict[str, bytes]:
    """Most metrics' sources are equal, and comparing is cheaper than packing."""
    packed, last, data = {}, None, b""
    for key, source in sources.items():
        if source != last:
            last, data = source, source.pack()
        packed[key] = data
    return packed


def _by_metric(result: Mapping[str, str]) -> Texts:
    metrics: Texts = defaultdict(dict)
    for name, text in result.items():
        key = base_key(name) if base_key(name) in result else name
        metrics[key][name.removeprefix(key)] = text
    return metrics
