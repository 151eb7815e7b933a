"""The examples of docs/time.md, most of which check their own results."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "time.md"
RECIPES = {
    re.search(r'Producer\("(\w+)"', code)[1]: code
    for code in re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
}


@pytest.mark.parametrize("run", sorted(RECIPES.keys() - {"children", "notebook"}))
def test_a_recipe_gives_what_the_page_says(rig, run):
    rig.serve()
    exec(RECIPES[run], {})


def test_the_recipe_with_a_child_process_works_as_a_script(rig):
    rig.serve()
    Path("recipe.py").write_text(RECIPES["children"])
    subprocess.run([sys.executable, "recipe.py"], check=True, timeout=100)


def test_the_notebook_cell_gives_the_same_numbers_when_run_again(rig):
    rig.run = "notebook"
    for _ in range(2):
        exec(RECIPES["notebook"], {})
    history = rig.drain().history()
    assert [(result["steps"], result.attempt) for result in history] == [(10, 1), (20, 1), (30, 1)]
