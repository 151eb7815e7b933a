"""The examples in the pages on epochs and frameworks run as they stand."""

import re
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["epochs.md", "frameworks.md"])
def test_the_example_runs(page):
    text = (Path(__file__).parents[2] / "docs" / page).read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    exec(example, {})
