import os
import re
import signal
from contextlib import ExitStack, closing

import pytest
from hypothesis import HealthCheck, settings

from runfold.producer.process.lifecycle import open_workers
from support.needs import need
from support.ports import free_port
from support.rig import Rig
from support.servers import RedisServer, default_binary
from support.simulation import Simulation

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# nohup and a shell's background jobs ignore these, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
for number in (signal.SIGHUP, signal.SIGQUIT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)

_FROM_LAUNCHERS = re.compile(r"RUNFOLD_|SLURM_|OMPI_|PMIX?_|TORCHELASTIC_|RANK$|WORLD_SIZE$")


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    """No test sees the user's settings, folders or server, nor another test's keys."""
    for name in list(os.environ):
        if _FROM_LAUNCHERS.match(name):
            monkeypatch.delenv(name)
    monkeypatch.setenv("RUNFOLD_URL", f"redis://127.0.0.1:{free_port()}")
    monkeypatch.setenv("RUNFOLD_PREFIX", f"test-{os.urandom(4).hex()}")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.chdir(tmp_path)
    before = set(open_workers())
    yield
    for worker in set(open_workers()) - before:  # Or its warnings would show in a later test's log.
        worker.begin_close(0)
        worker.delivery.wait_until_ended(30)


@pytest.fixture(scope="session")
def redis_binary():
    return need(default_binary(), "redis-server")


@pytest.fixture(scope="session")
def shared_server(redis_binary, tmp_path_factory):
    folder = tmp_path_factory.mktemp("redis")
    with RedisServer(folder, "--appendonly", "yes", "--appendfsync", "no") as server:
        yield server


@pytest.fixture
def rig(shared_server, monkeypatch):
    """A run on a real server that other tests share."""
    monkeypatch.setenv("RUNFOLD_URL", shared_server.url)
    rig = Rig(shared_server.url, shared_server.client)
    yield rig
    rig.close()


@pytest.fixture
def own_server(redis_binary, tmp_path):
    """A server that is not started yet, for tests that stop, fill or reconfigure it."""
    server = RedisServer(tmp_path / "redis")
    yield server
    server.kill()


@pytest.fixture
def own_rig(own_server, monkeypatch):
    monkeypatch.setenv("RUNFOLD_URL", own_server.url)
    rig = Rig(own_server.url, own_server.client)
    yield rig
    rig.close()


@pytest.fixture
def simulate(shared_server):
    """Makes simulations, each with the settings given."""
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(
            closing(Simulation(shared_server.url, **settings))
        )


@pytest.fixture
def sim(simulate):
    return simulate()
