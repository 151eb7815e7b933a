"""A newcomer's way in: the README's first snippet and the tutorial, as they stand."""

import csv
import json
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

from support.commands import Command, as_process
from support.examples import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    """The language and the text of each block of code."""
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def test_the_readmes_first_snippet_prints_what_its_comment_says():
    code = next(text for language, text in blocks("README.md") if language == "python")
    printed = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=100)
    assert printed == code.rpartition("# ")[2]


def test_the_tutorial_leads_from_a_script_to_a_chart(redis_binary, monkeypatch):
    monkeypatch.delenv("RUNFOLD_URL")  # So `run` starts its own server, and the others find it.
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    _install, script, run, show, export, chart = (text for _, text in blocks("docs/tutorial.md"))

    def typed(line):
        outcome = as_process(*shlex.split(line.removeprefix("$ "))[1:])
        assert outcome.status == 0, outcome
        return outcome

    Path("train.py").write_text(script)
    assert "has 50 iterations" in typed(run).err
    line, _, shown = show.partition("\n")
    assert typed(line).out.split() == shown.split()
    typed(export)
    rows = list(csv.DictReader(Path("line.csv").read_text().splitlines()))
    assert [int(row["samples"]) for row in rows] == list(range(100, 5001, 100))

    with Command(*chart.split()[1:], "--port", 0) as dashboard:
        address = re.search(r"http://\S+", dashboard.wait_for("Ctrl-C"))[0]
        with build_opener(ProxyHandler({})).open(f"{address}api/keys?run=line") as response:
            assert [key for key, _ in json.load(response)["keys"]] == ["error", "loss", "samples"]
        assert dashboard.finish(signal.SIGTERM).status == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            slugs = {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}
            assert anchor in slugs, f"{path}#{anchor}"
