"""Guests' unnumbered snapshots that a fault has held up, filed by when they were flushed.

Ordinarily they go with the next flush to arrive, which needs no clocks to agree. After an outage
or a replay the order of arrival says nothing, and all of them would land in one iteration.
"""

from collections.abc import Iterable, Iterator
from heapq import merge

from runfold.aggregator.run.books import Books
from runfold.core.stored.records import FLOATING


def backdate(books: Books) -> None:
    """Places each floating snapshot that some unsealed iteration's last flush came after."""
    if floating := books.windows.get(FLOATING):
        times = [(each.header.time, entry_id) for entry_id, each in floating.snapshots.items()]
        if iterations := _iterations_at(times, _timeline(books)):
            books.place(iterations)


def _iterations_at(
    times: list[tuple[float, bytes]], timeline: Iterable[tuple[int, float]]
) -> dict[bytes, int]:
    """Walks back along the timeline only as far as the earliest of `times`."""
    found: dict[bytes, int] = {}
    waiting, later = sorted(times), None
    for iteration, flushed in timeline:
        while waiting and waiting[-1][0] > flushed:
            _, entry_id = waiting.pop()
            if later is not None:
                found[entry_id] = later
        if not waiting:
            return found
        later = iteration
    return found if later is None else found | {entry_id: later for _, entry_id in waiting}


def _timeline(books: Books) -> Iterator[tuple[int, float]]:
    """From the workers' front back to the first sealed one: each iteration, and its `:time`."""
    head = books.state.head
    unpublished = [
        (iteration, window.time())
        for iteration, window in books.windows.items()
        if iteration <= head and window.workers and not window.is_published
    ]
    return merge(sorted(unpublished, reverse=True), books.store.unsealed_times(head), reverse=True)
