"""examples/broken.py under torchrun: each fault is named, live and from the history."""

import signal
import socket
import sys

import pytest

from runfold import Reader
from support.commands import Command
from support.examples import EXAMPLES, ROOT, TORCHRUN
from support.servers import poll

SCRIPT = EXAMPLES / "broken.py"

pytestmark = pytest.mark.timeout(300)


def place_of(code):
    (line,) = (n for n, text in enumerate(SCRIPT.read_text().splitlines(), 1) if code in text)
    return f"broken.py:{line}"


def launched(fault):
    torchrun = [sys.executable, *TORCHRUN[:-1], 3]
    return Command("run", "--run", "run", "--", *torchrun, SCRIPT, fault)


@pytest.fixture
def history(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNFOLD_HISTORY", str(tmp_path / "history"))
    return (tmp_path / "history").as_uri()


@pytest.mark.parametrize(
    ("fault", "where"),
    [
        ("failed", place_of("raise OSError")),
        ("hung", place_of("sleep(3600)")),
        ("silent", ""),  # Wherever it was at its last report.
        ("slow", place_of("sleep(0.1)")),
        ("nonfinite", "loss"),
        ("diverged", "weights"),
    ],
)
def test_each_fault_is_named_first_with_its_rank(rig, history, fault, where):
    with launched(fault) as command:
        if fault == "hung":
            poll(lambda: rig.reader().get(99) is not None, 200, every_s=0.5)
            command.wait_for("runfold: hung  rank 1")
            command.process.send_signal(signal.SIGTERM)
        command.process.wait(250)
        said = command.finish().err
    assert any(line.split()[:4] == ["runfold:", fault, "rank", "1"] for line in said.splitlines())
    for reader in (rig.reader(), Reader("run", url=history)):
        first = reader.findings()[0]
        assert (first.kind, first.workers, first.hosts) == (fault, ["1"], [socket.gethostname()])
        assert where in (first.where or "")
        assert first.since == pytest.approx(100, abs=30 if fault in ("slow", "silent") else 0)


def test_the_docs_show_the_lines_that_the_example_has():
    page = (ROOT / "docs" / "why.md").read_text()
    for code in ("raise OSError", "sleep(3600)", "sleep(0.1)", "loss.backward"):
        assert f"({place_of(code)})" in page


def test_the_job_with_no_fault_has_no_finding(rig, history):
    with launched("none") as command:
        assert command.process.wait(250) == 0
    assert rig.reader().findings() == [] and rig.reader().latest().iteration == 299
    assert {row["host"] for row in rig.reader().system()} == {socket.gethostname()}
