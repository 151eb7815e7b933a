"""Workers that are pre-empted one at a time, each of which goes on from a checkpoint of its own.

For a longer search: HISTORIES=400 pytest tests/aggregator/test_rolling_restarts.py
"""

import os
import random
from collections import Counter

import pytest

BATCH = 10


def play(sim, chance, most_redone):
    """Returns each iteration's sum.

    All flush between two kills, and no two go back to one place. Otherwise it could be the whole
    job that restarts.
    """
    size, spread = chance.randint(2, 4), chance.choice([1, 2])
    names = chance.choice([[None], [None, "job"], ["a", "b", "c"]])
    ranks, places = sim.ranks(size, launch=names[0]), [0] * size
    flushed, owing, origins = set(), set(range(size)), set()
    while min(places) < 12 or owing:
        [n] = chance.choices(range(size), [spread**n for n in range(size)])
        ranks[n].flush(places[n], x=1)
        flushed.add((places[n], n))
        places[n] += 1
        owing.discard(n)
        n = chance.randrange(size)
        place = max(0, places[n] - chance.randint(0, most_redone))
        if not (owing or (most_redone and place in origins)) and len(sim.senders) < 16:
            places[n], owing = place, set(range(size))
            origins.add(place)
            chance.choice([ranks[n].die, ranks[n].close])()
            said = chance.choice([None, places[n] - 1])
            ranks[n] = sim.join(n, size, resume_from=said, launch=chance.choice(names))
        if chance.random() < 0.3:
            sim.wait(chance.choice([1, 31]))
    for rank in ranks:
        chance.choice([rank.die, rank.close])()
    sim.drain()
    return Counter(iteration for iteration, _ in flushed)


@pytest.mark.parametrize("batch", range(int(os.environ.get("HISTORIES", 10)) // BATCH))
@pytest.mark.parametrize(("seal_bytes", "most_redone"), [(1, 0), (2**30, 0), (2**30, 3)])
def test_every_value_counts_once(simulate, batch, seal_bytes, most_redone):
    for seed in range(batch * BATCH, (batch + 1) * BATCH):
        sim = simulate(seal_bytes=seal_bytes)
        wanted = play(sim, random.Random(seed), most_redone)
        assert (sim.column("x"), sim.dead_letters()) == (wanted, []), f"seed {seed}"
