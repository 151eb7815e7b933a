"""Names chosen by pattern. Only `*` and `?` are special, since keys often hold brackets."""

import re
from collections.abc import Iterable
from fnmatch import translate

from runfold.core.fields import base_key


class Patterns:
    """With no patterns, everything matches."""

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        self._patterns = list(patterns)
        literal = [pattern.replace("[", "[[]") for pattern in self._patterns]
        self._regex = re.compile("|".join(map(translate, literal)))
        self._of_fields = re.compile("|".join(translate(p) for p in literal if ":" in p) or "(?!)")
        self._selected: dict[str, bool] = {}

    def matches(self, name: str) -> bool:
        return self._regex.match(name) is not None

    def names_field(self, field: str) -> bool:
        """Whether a pattern with a `:` matches, as one must to single out a derived field."""
        return self._of_fields.match(field) is not None

    def selects(self, field: str) -> bool:
        """Whether a pattern matches a field, its key, or a group of keys such as `time/`."""
        if field not in self._selected:
            groups = (field[: at + end] for at, c in enumerate(field) if c == "/" for end in (0, 1))
            self._selected[field] = any(map(self.matches, (field, base_key(field), *groups)))
        return self._selected[field]

    def unmatched(self) -> list[str]:
        """The patterns that select none of the fields put to `selects`, if there have been any."""
        fields = list(self._selected)
        return [p for p in self._patterns if fields and not any(map(Patterns([p]).selects, fields))]
