"""Those who follow a run end up with the run as it stands, whichever way its attempt goes."""

from contextlib import closing

import pytest

from runfold.reader.export.rows import Follower
from runfold.reader.export.sink import Curves
from runfold.reader.following.feed import ResultFeed
from runfold.reader.patterns import Patterns
from runfold.reader.sources.opening import open_source


class Board(Curves):
    """Keeps points as TensorBoard does."""

    def __init__(self):
        super().__init__()
        self.points = {}

    def add(self, iteration, time, points):
        self.points.setdefault(iteration, {}).update(points)

    def rewind(self, iteration, time):
        self.points = {n: each for n, each in self.points.items() if n < iteration}


def train(workers, value, iterations):
    for iteration in iterations:
        for worker in workers:
            worker.flush(iteration, loss=value)
    return workers


def evaluated_twice(sim):
    yield train(sim.ranks(1), 1, range(6))
    for score in (1, 2):
        yield sim.join(0, 1).flush(2, accuracy=score)


def back_to_an_older_attempt(sim):
    for value, (kept, last) in enumerate([(-1, 9), (1, 4), (3, 5), (8, 10)]):
        yield train(sim.ranks(1, resume_from=kept), value, range(kept + 1, last + 1))[0].close()


def a_fork_taken_back_and_then_a_resume(sim):
    first, _ = train(sim.ranks(2), 1, range(4))
    yield
    again = train([sim.join(1, 2, resume_from=1)], 3, [2])[0]
    yield
    assert sim.tree().current == 1
    yield train([first, again], 1, range(4, 8))
    assert sim.tree().current == 0
    yield train(sim.ranks(2, resume_from=4), 5, [5, 6])


@pytest.mark.parametrize(
    "life", [evaluated_twice, back_to_an_older_attempt, a_fork_taken_back_and_then_a_resume]
)
def test_an_export_and_a_feed_end_with_the_run_as_it_stands(sim, life):
    with closing(open_source(sim.settings)) as source:
        stored = source.run(sim.keys.run)
        board, feed, fed = Board(), ResultFeed(stored, None), {}
        rows = Follower(stored, Patterns(), settle_s=0).rows(lambda: False)
        for _ in life(sim):
            sim.drain()
            fed |= {result.iteration: result["loss"] for result in feed.poll()}
            for _ in range(3):
                for row in iter(rows.__next__, None):
                    board.write(row)
    wanted = sim.column("loss")
    assert {n: points["loss"] for n, points in board.points.items()} == wanted
    assert fed.items() >= wanted.items()
