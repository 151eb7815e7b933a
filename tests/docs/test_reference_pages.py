"""The pages on settings, Redis keys and monitoring say what the code does."""

import math
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from runfold.aggregator.service.daemon import Aggregator
from runfold.aggregator.service.monitoring import serve_monitoring
from runfold.config.redis import address
from runfold.config.settings import Settings, load_settings
from runfold.core.result import ABOUT
from runfold.core.stored.keys import RunKeys
from runfold.core.stored.text import render
from support.examples import ROOT
from support.needs import need


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text(encoding="utf-8")


def blocks(name, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page(name), re.MULTILINE | re.DOTALL)


def rows(text):
    """The first two cells of each row that starts with code."""
    return re.findall(r"^\| (`.*?) \| (.*?) \|", text, re.MULTILINE)


def code_in(text):
    return re.findall(r"`([^`\n]+)`", text)


def test_every_setting_is_listed_with_its_default(monkeypatch):
    monkeypatch.delenv("RUNFOLD_URL")
    monkeypatch.delenv("RUNFOLD_PREFIX")
    listed = {code_in(name)[0]: text for name, text in rows(page("settings").split("## URLs")[0])}
    assert listed.keys() == vars(Settings()).keys()
    defaults, state = load_settings(), os.environ["XDG_STATE_HOME"] + "/runfold"
    for name, text in listed.items():
        if text == "none":
            assert getattr(defaults, name) in (None, ()), name
        else:
            assert load_settings(**{name: text.strip("`").replace("STATE", state)}) == defaults


def test_the_example_settings_file_loads():
    Path("runfold.toml").write_text(blocks("settings", "toml")[0])
    assert load_settings().seal_bytes == 2**30


def test_every_url_scheme_and_option_is_listed_and_the_examples_parse():
    code = code_in(page("settings").split("## URLs")[1])
    parsed = [address.Address.parse(text) for text in code if "://" in text]
    assert {each.shown.partition(":")[0] for each in parsed} == address._SCHEMES.keys()
    assert {*address._TEXT_OPTIONS, *address._OVERRULED_OPTIONS} <= set(code)


def test_every_key_of_a_run_and_every_field_about_an_iteration_is_listed():
    keys = RunKeys("runfold", "RUN")
    names = [*vars(keys).values(), keys.current.latest, keys.current.iterations]
    names += [keys.current.result("N"), keys.held("N"), *ABOUT]
    wanted = {name for name in names if isinstance(name, str) and ":" in name} - {keys.base}
    assert wanted <= set(code_in(page("redis")))


def test_values_are_stored_as_the_table_says():
    table = rows(page("redis").split("## Values")[1].split("## Recipes")[0])
    assert table
    for values, texts in table:
        known = {"nan": math.nan, "inf": math.inf}
        stored = [render(eval(value, known)) for value in code_in(values)]
        assert stored == code_in(texts.partition(": ")[0])


def test_the_redis_cli_recipes_print_what_the_page_shows(own_server, monkeypatch):
    cli = need(shutil.which("redis-cli") or shutil.which("valkey-cli"), "redis-cli")
    monkeypatch.setenv("RUNFOLD_URL", own_server.start().url)
    monkeypatch.delenv("RUNFOLD_PREFIX")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    Path("demo.py").write_text(blocks("redis", "python")[0])
    runpy.run_path("demo.py")
    Aggregator(load_settings()).drain()

    lines = "".join(blocks("redis", "console")).splitlines(keepends=True)
    script = f'redis-cli() {{ "{cli}" -u "$RUNFOLD_URL" "$@"; }}\n'
    script += "".join(line[2:] for line in lines if line.startswith("$ "))
    printed = subprocess.check_output(["bash", "-e", "-c", script], text=True)
    shown = "".join(line for line in lines if not line.startswith("$ "))
    time = re.compile(r"(?<=:time )[\d.]+")
    assert time.sub("", printed) == time.sub("", shown)


def test_the_aggregators_metrics_are_those_listed():
    with serve_monitoring(Aggregator(load_settings()), "127.0.0.1", 0) as port:
        opener = build_opener(ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{port}/metrics") as response:
            served = response.read().decode()
    name = re.compile(r"runfold_aggregator_\w+")
    assert set(name.findall(page("deploy"))) == set(name.findall(served))
