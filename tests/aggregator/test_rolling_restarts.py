"""Workers that are pre-empted one at a time, each of which goes on from where it was.

For a longer search: HISTORIES=400 pytest tests/aggregator/test_rolling_restarts.py
"""

import os
import random
from collections import Counter

import pytest

BATCH = 10


def play(sim, chance):
    """Returns each iteration's sum.

    All flush between two kills, since otherwise the whole job could be restarting.
    """
    size, spread = chance.randint(2, 4), chance.choice([1, 2])
    names = chance.choice([[None], [None, "job"], ["a", "b", "c"]])
    ranks, places = sim.ranks(size, launch=names[0]), [0] * size
    wanted, owing = Counter(), set(range(size))
    while min(places) < 12 or owing:
        [n] = chance.choices(range(size), [spread**n for n in range(size)])
        ranks[n].flush(places[n], x=1)
        wanted[places[n]] += 1
        places[n] += 1
        owing.discard(n)
        if not owing and min(places) < 12 and chance.random() < 0.5:
            n, owing = chance.randrange(size), set(range(size))
            chance.choice([ranks[n].die, ranks[n].close])()
            said = chance.choice([None, places[n] - 1])
            ranks[n] = sim.join(n, size, resume_from=said, launch=chance.choice(names))
        if chance.random() < 0.3:
            sim.wait(chance.choice([1, 31]))
    for rank in ranks:
        chance.choice([rank.die, rank.close])()
    sim.drain()
    return wanted


@pytest.mark.parametrize("batch", range(int(os.environ.get("HISTORIES", 10)) // BATCH))
@pytest.mark.parametrize("seal_bytes", [1, 2**30], ids=["sealing", "unsealed"])
def test_every_value_counts_once(simulate, batch, seal_bytes):
    for seed in range(batch * BATCH, (batch + 1) * BATCH):
        sim = simulate(seal_bytes=seal_bytes)
        wanted = play(sim, random.Random(seed))
        assert (sim.column("x"), sim.dead_letters()) == (wanted, []), f"seed {seed}"
