"""The table of runs, groups of seeds and which settings matter, in Chromium and in Firefox."""

import csv
import math
from contextlib import suppress
from itertools import product

import pytest
from playwright.sync_api import expect
from selenium.webdriver import ActionChains, Keys

from support import firefox
from support.accessibility import violations
from support.browser import card, drawn, query_of, until

MARKUP = "<b>=1+1</b>"
SWEEP = [f"lr{lr}-s{seed}" for lr, seed in product((1, 2), range(3))]
BEST_FIRST = ["lr1-s0", "lr1-s1", "lr1-s2", "lr2-s0", "lr2-s1", "lr2-s2", "other"]
NAMES = "#sweep-table tbody .name"


@pytest.fixture(autouse=True)
def sweep(rig):
    """At iteration n the loss is 10 lr + seed - n. One run fails early, and one turns NaN."""
    for name, (lr, seed) in zip(SWEEP, product((1, 2), range(3)), strict=True):
        rig.run, config = name, {"optim": {"lr": lr}, "seed": 2**63 + seed, "model": "1"}
        labels = {"group": "sweep", "tags": [MARKUP], "notes": MARKUP}
        with suppress(MemoryError), rig.producer(0, 1, config=config, **labels) as producer:
            for n in range(4):
                if (name, n) == ("lr1-s2", 2):
                    raise MemoryError
                is_nan = (name, n) == ("lr2-s2", 3)
                producer.log_dict({"loss": math.nan if is_nan else 10 * lr + seed - n, "n": 5 * n})
                producer.flush(n)
    rig.run = "other"
    with rig.producer(0, 1, config={"model": 1, "env": "pong", "gamma": 0.5}) as producer:
        producer.log_value("reward", 0.123456789)
        producer.flush(0)
    rig.drain()


def cells_of(page, run):
    return page.locator(f"tr[data-run='{run}'] td:not(.tick, .state)")


def saved(page, name):
    with page.expect_download() as download:
        page.get_by_role("button", name=name).click()
    return download.value.path()


def rows_in(path):
    return list(csv.reader(path.read_text("utf-8-sig").splitlines()))


def tab_to(page, name, key="Tab"):
    """Presses Tab until the control that starts with that name has the focus."""
    read = "(document.activeElement.ariaLabel ?? document.activeElement.textContent)"
    for _ in range(80):
        page.keyboard.press(key)
        if page.evaluate(read).startswith(name):
            return
    pytest.fail(f"the keyboard does not reach {name}")


def test_the_table_finds_the_winner_and_every_step_is_a_link(visit):
    page = visit()
    headings = ["Ticked", "Run", "State", "optim/lr", "seed", "loss last", "n last", "reward last"]
    expect(page.locator("#sweep-table thead th")).to_contain_text(headings)
    expect(page.locator("tr.failed")).to_contain_text("lr1-s2Failed")
    page.get_by_role("link", name="loss last").click()
    expect(page.locator(NAMES)).to_have_text(BEST_FIRST)
    page.get_by_role("link", name="loss last").click()
    expect(page.locator(NAMES)).to_have_text([*BEST_FIRST[4::-1], "lr2-s2", "other"])
    expect(cells_of(page, "lr2-s2")).to_contain_text(["2", "9223372036854775810", "NaN"])
    expect(cells_of(page, "other")).to_contain_text(["not set", "not set", "not logged", "0.1235"])

    page.locator("#column-menu summary").click()
    for name in ("loss, highest", "model", "Notes"):
        page.get_by_role("checkbox", name=name, exact=True).check()
    expect(cells_of(page, "lr2-s2")).to_contain_text(
        ['"1"', "NaN", "22 then NaN or inf", MARKUP, MARKUP]
    )
    assert violations(page) == []
    page.keyboard.press("Escape")
    page.get_by_label("All digits").check()
    page.get_by_label("Filter runs").fill("modle=1")
    expect(page.get_by_role("alert")).to_contain_text("did you mean 'model'?")
    page.get_by_label("Filter runs").fill("model=1")
    expect(page.locator(NAMES)).to_have_text(["other"])
    page.reload()
    expect(page.locator("#sweep-count")).to_have_text("1 of 7 runs")
    expect(cells_of(page, "other")).to_contain_text(["1", "0.123456789"])
    assert page.locator("#sweep b").count() == 0
    head, only = rows_in(saved(page, "Save as CSV"))
    assert dict(zip(head, only, strict=True))["reward"] == "0.123456789"


def test_with_the_keyboard_alone_seeds_are_grouped_ticked_and_overlaid(visit):
    page = visit(sort="loss")
    expect(page.locator(NAMES)).to_have_text(BEST_FIRST)
    page.locator("#content").focus()  # Where the link that skips the list of runs leads.
    tab_to(page, "Group")
    for key in ("Enter", "Tab", "Space", "Escape"):
        page.keyboard.press(key)
    expect(page.locator(NAMES)).to_have_text(["optim/lr=1", "optim/lr=2", "other"])
    expect(page.locator("tr.summary").first).to_contain_text("3 runs1 failed")
    expect(page.locator("tr.summary").first).to_contain_text("8.667± 5.2")
    tab_to(page, "Tick the runs of optim/lr=1")
    for key in ("Space", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("tr[data-run] :checked")).to_have_count(3)
    expect(page.get_by_role("link", name="optim/lr=1")).to_be_focused()
    assert violations(page) == []
    tab_to(page, "Tick the runs of optim/lr=2")
    page.keyboard.press("Space")
    tab_to(page, "Overlay 6 ticked", "Shift+Tab")
    page.keyboard.press("Enter")

    until(lambda: drawn(page, "loss", 0) == {0: 11, 1: 10, 2: 8.5, 3: 7.5})
    until(lambda: drawn(page, "loss", 1) == {0: 21, 1: 20, 2: 19, 3: 17.5})
    expect(page.locator("#legend li")).to_have_text(
        ["optim/lr=13 runs1 failed", "optim/lr=23 runs"]
    )
    expect(card(page, "loss")).to_contain_text("n: 2 to 3 runs at a point× 1 with NaN or inf")
    card(page, "loss").locator(".plot").focus()
    page.keyboard.press("Home")
    expect(page.locator("#tooltip")).to_contain_text("(mean of 3 runs)")
    expect(page.locator("#tooltip")).to_contain_text("95% interval: 8.515862")
    assert violations(page) == []


def test_a_link_to_groups_on_another_axis_is_saved_as_numbers(visit):
    page = visit(run=[*SWEEP[3:], "lr1-s0"], by="optim/lr", x="n", chart="loss")
    until(lambda: drawn(page, "loss", 0) == {0: 10, 5: 9, 10: 8, 15: 7})
    expect(page.locator("#legend li").first).to_have_text("optim/lr=11 run, so no interval")
    rows = rows_in(saved(page, "Save loss as CSV"))
    assert rows[0][:6] == ["group", "n", "loss", "95% interval low", "95% interval high", "runs"]
    assert rows[1][:6] == ["optim/lr=1", "0", "10", "", "", "1"]
    assert [rows[-1][at] for at in (0, 1, 2, 5)] == ["optim/lr=2", "15", "17.5", "2"]
    page.locator("#chart-group-menu summary").click()
    page.get_by_role("checkbox", name="optim/lr").uncheck()
    until(lambda: drawn(page, "loss", 3) == {0: 10, 1: 9, 2: 8, 3: 7})


def test_configs_and_records_are_exact_and_a_mistyped_run_names_a_near_one(visit):
    page = visit(run=["lr1-s1", "lr1-s2", "other", "othre"], tab="config")
    rows = page.locator("#config-tab tr")
    seeds = ["seed (differs)", "9223372036854775809", "9223372036854775810", "–"]
    expect(rows.filter(has_text="seed (").locator("td")).to_have_text(seeds)
    expect(rows.filter(has_text="model (").locator("td")).to_contain_text(['"1"', '"1"', "1"])
    expect(rows.filter(has_text="notes (")).to_contain_text(MARKUP)
    expect(page.locator("#run-header")).to_contain_text("no such run; did you mean 'other'?")


def test_which_settings_matter_is_read_by_keyboard_and_saved(visit):
    page = visit(show="settings", theme="dark")
    plot, readout = page.get_by_role("application"), page.locator("#effects-readout")
    ranking = "loss, last, against each setting: optim/lr explains 67%; seed explains 0%"
    expect(plot).to_have_accessible_name(ranking)
    expect(page.locator("#effects-notes")).to_contain_text("1 failed× 2 runs with NaN")
    page.locator("#content").focus()
    tab_to(page, "loss, last, against")
    for key in ("End", "ArrowLeft", "Space"):
        page.keyboard.press(key)
    expect(readout).to_have_text("lr2-s0tickedloss, last 17 optim/lr 2 seed 9223372036854775808")
    assert violations(page) == []
    assert saved(page, "Save as PNG").read_bytes().startswith(b"\x89PNG")
    rows = rows_in(saved(page, "Save as CSV"))
    assert ["lr1-s2", "failed", "11", "1", "9223372036854775810"] in rows
    page.get_by_label("Which of its values").select_option("highest")
    expect(readout).to_contain_text("loss, highest 20")
    assert query_of(page)["metric"] == "loss:best_max"
    plot.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text("lr2-s0")

    cut = """async () => (await import("./static/scatter.js")).shortened(
      ["9223372036854775809", "9223372036854775810", "7"], 6)"""
    assert page.evaluate(cut) == ["…75809", "…75810", "7"]


def test_on_a_phone_runs_are_grouped_read_and_overlaid_by_touch(visit_by_phone):
    page = visit_by_phone(sort="loss")
    page.locator("#group-menu summary").tap()
    page.get_by_role("checkbox", name="optim/lr").tap()
    expect(page.locator("#sweep-count")).to_have_text("7 runs in 3 groups")
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.get_by_role("link", name="What matters").tap()
    dot = page.locator("#effects-plot circle[fill=none]").first
    dot.scroll_into_view_if_needed()
    box = dot.bounding_box()
    page.touchscreen.tap(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    expect(page.locator("#effects-readout")).to_contain_text("lr1-s2failed")
    assert violations(page) == []
    page.get_by_role("link", name="Overlay 7 runs").tap()
    expect(page.locator("#legend li")).to_have_count(3)


def test_in_firefox_runs_are_sorted_compared_and_overlaid(visit_in_firefox, firefox_folder):
    driver = visit_in_firefox(sort="loss", by="optim/lr", open="optim/lr=1")
    expected = ["optim/lr=1", *SWEEP[:3], "optim/lr=2", "other"]
    until(lambda: firefox.text_of(driver, NAMES).splitlines() == expected)
    firefox.find(driver, "#where").send_keys("lr?-*")
    until(lambda: firefox.text_of(driver, "#sweep-count") == "6 of 7 runs in 2 groups")
    firefox.find(driver, "#sweep-views a:last-child").click()
    firefox.find(driver, "#effects-plot svg")
    driver.execute_script("document.getElementById('effects-plot').focus()")
    ActionChains(driver).send_keys(Keys.END).perform()
    until(lambda: "seed 9223372036854775809" in firefox.text_of(driver, "#effects-readout"))
    firefox.find(driver, "#sweep-image").click()
    image = firefox_folder / "settings.png"
    until(lambda: image.exists() and image.read_bytes().startswith(b"\x89PNG"))
    firefox.find(driver, "#overlay").click()
    until(lambda: firefox.drawn(driver, "loss") == {0: 11, 1: 10, 2: 8.5, 3: 7.5})
