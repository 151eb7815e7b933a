"""The mappings that `log_dict` has met, so that the next one like them is not checked by key."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from runfold.producer.recording.tracks import Track

_MOST_REMEMBERED = 256

Call = tuple[Any, tuple[Any, ...], tuple[Any, ...]]  # Its prefix, options and leaves' names.


class Layout(NamedTuple):
    """Where a call's values go, in order."""

    tracks: tuple[Track, ...]
    lists: tuple[list[Any], ...]  # Their entries.


class Layouts:
    """A layout stays right for good, since options that a track has accepted once remain valid."""

    def __init__(self) -> None:
        self._known: dict[Call, Layout] = {}

    def of(self, call: Call) -> Layout | None:
        try:
            return self._known.get(call)
        except TypeError:  # An option is a list or an array.
            return None

    def remember(self, call: Call, tracks: Sequence[Track]) -> None:
        """Once the call has passed all checks, and only if each leaf is a number of its own key."""
        _, options, names = call
        may_change = any(hasattr(each, "ndim") for each in options)  # A tensor has a hash.
        if may_change or len({each for each in tracks if not each.takes_items}) < len(names):
            return
        if len(self._known) >= _MOST_REMEMBERED:
            self._known.clear()
        with suppress(TypeError):
            self._known[call] = Layout(tuple(tracks), tuple(each.entries for each in tracks))
