"""Fuzzes decode, merge and render with atheris: `make fuzz`.

Arguments go to libFuzzer, and override the caps below. It writes an input that fails to a file
named `crash-…`; pass that file as an argument to run it again.
"""

import random
import sys

import atheris
import numpy  # noqa: F401 - imported first, so that only runfold's own branches guide the search.
import pydantic  # noqa: F401

with atheris.instrument_imports(include=["runfold"]):
    from support.fuzzing import check, mutated, seeds

CAPS = [
    "-max_total_time=180",
    "-rss_limit_mb=512",
    "-timeout=20",
    "-max_len=8192",
    "-len_control=0",
]
SEEDS = seeds()


def test_one(payload):
    check(payload, [SEEDS[len(payload) % len(SEEDS)]])


def mutate(payload, max_size, seed):
    """Half the time by structure, since few random bytes get past msgpack."""
    if seed % 100 == 0:  # This is how the valid snapshots enter the corpus.
        return random.Random(seed).choice(SEEDS)[:max_size]
    if seed % 2:
        try:
            return mutated(payload, random.Random(seed))[:max_size]
        except (ValueError, TypeError, LookupError):  # It no longer has a snapshot's structure.
            pass
    return atheris.Mutate(payload, max_size)


if __name__ == "__main__":
    atheris.Setup([sys.argv[0], *CAPS, *sys.argv[1:]], test_one, custom_mutator=mutate)
    atheris.Fuzz()
