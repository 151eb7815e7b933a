"""A run's results from now on, for those who must not read its whole history or block on it."""

from collections.abc import Iterator
from itertools import dropwhile, zip_longest

from runfold.core.result import Result
from runfold.reader.sources.interface import StoredRun
from runfold.reader.sources.values import Span, joined

_REMEMBERED = 2_000  # Iterations. After an outage, revisions of older ones go unseen.


class ResultFeed:
    """Each result once, and once more for each revision. A poll that failed can be repeated.

    Args:
        back: How many of the existing results to start with; None for all.
    """

    def __init__(self, run: StoredRun, back: int | None) -> None:
        self._run = run
        self._floor = 0  # `_seen` has every result that was given from this iteration on.
        if back is not None:
            newest = run.newest(back + 1)
            self._floor = newest[0] + 1 if len(newest) > back else 0
        self._resumed_from = run.outline().resumed_from
        self._seen: dict[int, tuple[int, int, float]] = {}
        self._version: str | None = None
        self._unread: list[Span] = []

    def poll(self) -> Iterator[Result]:
        if not self._unread:
            self._version, self._unread = self._run.changes(self._version)
        if self._unread and self._unread[-1].stop is None:
            self._rewind()
            # An open end would never be reached in a run that is fast enough.
            rest = Span(self._floor, max(self._run.newest(1), default=-1) + 1)
            self._unread = joined([*self._unread[:-1], rest])
        while self._unread:
            yield from filter(self._is_news, self._run.results(self._unread[0]))
            del self._unread[0]

    def _rewind(self) -> None:
        """Goes back to where a resume, `rm` or a loss of data has left the run."""
        outline = self._run.outline()
        pairs = zip_longest(self._resumed_from[1:], outline.resumed_from[1:])
        changed = dropwhile(lambda pair: pair[0] == pair[1], pairs)  # A fork may be taken back.
        resumes = [kept for pair in changed for kept in pair if kept is not None]
        self._floor = min(self._floor, min([outline.highest, *resumes]) + 1)
        self._resumed_from = outline.resumed_from

    def _is_news(self, result: Result) -> bool:
        # A correction of lifetime totals changes none of these, and is no news.
        version = result.attempt, result.revision, result.time
        if self._seen.get(result.iteration) == version:
            return False
        if result.iteration < self._floor and not result.revision:
            return False
        self._seen[result.iteration] = version
        if len(self._seen) > 2 * _REMEMBERED:
            kept = sorted(self._seen)[-_REMEMBERED:]
            self._seen = {iteration: self._seen[iteration] for iteration in kept}
            self._floor = max(self._floor, kept[0])
        return True


class NewestResults:
    """The newest `count` results and `latest`, of which only what has changed is read again."""

    def __init__(self, run: StoredRun, count: int) -> None:
        self.results: list[Result] = []
        self.latest: Result | None = None
        self._run = run
        self._count = count
        self._version: str | None = None

    def refresh(self) -> None:
        version, changed = self._run.changes(self._version)
        if not changed:
            return
        known = {
            result.iteration: result
            for result in self.results
            if not any(span.holds(result.iteration) for span in changed)
        }
        iterations = self._run.newest(self._count)
        found = (known[each] if each in known else self._run.result(each) for each in iterations)
        self.results = [result for result in found if result is not None]
        self.latest, self._version = self._run.latest(), version
