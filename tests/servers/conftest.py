from pathlib import Path

import pytest

from support.needs import need
from support.rig import Rig

_INSTALLED = Path(__file__).resolve().parents[2] / ".servers"
_OTHERS = {"redis8": "redis8/bin/redis-server", "valkey9": "valkey9/bin/valkey-server"}


@pytest.fixture(scope="session", params=["system", *_OTHERS])
def binary(request):
    """Each kind of server in turn. `.ci/run` installs the two that are not on PATH."""
    if request.param == "system":
        return request.getfixturevalue("redis_binary")
    path = _INSTALLED / _OTHERS[request.param]
    return need(path.exists() and str(path), path)


@pytest.fixture
def rig_at(monkeypatch):
    """Makes a Rig for any URL, whose processes are stopped when the test ends."""
    rigs = []

    def rig_at(url, client=None, run="run"):
        monkeypatch.setenv("RUNFOLD_URL", url)
        rigs.append(Rig(url, client, run))
        return rigs[-1]

    yield rig_at
    for rig in rigs:
        rig.close()
