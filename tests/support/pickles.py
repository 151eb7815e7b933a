"""The first release's pickles, pointed at a test's own server."""

import os
import pickle
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "fixtures" / "v1-pickles"
RUN = "pickled"
_NO_SERVER = b"unix:///nonexistent/redis.sock"


def as_saved(name):
    # Text in a pickle has its length before it, so the URL is padded; runfold ignores the spaces.
    url = os.environ["RUNFOLD_URL"].encode().ljust(len(_NO_SERVER))
    assert len(url) == len(_NO_SERVER)
    return (FOLDER / f"{name}.pickle").read_bytes().replace(_NO_SERVER, url)


def unpickled(name):
    return pickle.loads(as_saved(name))
