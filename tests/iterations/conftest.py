from contextlib import ExitStack, closing

import pytest

from support.simulation import Simulation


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
