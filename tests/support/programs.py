"""Where `.ci/run` and the Makefile put the programs that the browser tests need."""

from pathlib import Path

from support.needs import need

_SERVERS = Path(__file__).parents[2] / ".servers"


def installed(path):
    file = _SERVERS / path
    need(file.exists(), f".servers/{path}")
    return file
