"""Evaluations, arrays and histograms on the dashboard."""

import csv
from pathlib import Path

from playwright.sync_api import expect

from support.accessibility import violations
from support.browser import query_of
from support.figures import MATRICES, NAMES, log_figures, log_many_classes


def grid(page, name):
    return page.get_by_label(name, exact=True)


def expect_matrix(page, matrix):
    cells = grid(page, "val: Confusion").locator("td")
    expect(cells).to_have_text([str(count) for row in matrix for count in row])


def saved(page, label):
    with page.expect_download() as download:
        page.get_by_role("button", name=label).click()
    return Path(download.value.path())


def test_each_kind_is_drawn_and_the_slider_goes_back_by_keyboard_and_by_link(rig, visit):
    log_figures(rig)
    page = visit(run="run", filter="^(val|load|one|weights)$")
    page.locator("[data-figure=val]").scroll_into_view_if_needed()
    expect_matrix(page, MATRICES[1])
    expect(grid(page, "val: Confusion").locator("tbody th")).to_have_text(NAMES)
    expect(grid(page, "val: By class").locator("tbody tr").nth(1)).to_have_text("<b>dog</b>1112")
    expect(page.locator("[data-figure=one]")).to_contain_text("auroc is left out: ")
    page.get_by_label("Iteration of val in run").press("ArrowLeft")
    expect_matrix(page, MATRICES[0])
    assert query_of(page)["at"] == "0"
    text = saved(page, "Save val: Confusion as CSV").read_text("utf-8-sig")
    assert list(csv.reader(text.splitlines()))[3] == ["[red]=bird|", "2", "0", "0"]
    assert saved(page, "Save val: By class as PNG").read_bytes().startswith(b"\x89PNG")

    page.locator("[data-figure=weights]").scroll_into_view_if_needed()
    expect(grid(page, "weights: Counts").locator("td")).to_have_text(["1", "2", "1"])
    grid(page, "weights: Over time").press("ArrowRight")
    expect(page.locator("#tooltip")).to_contain_text(
        ", 5: about 0.04167"
    )  # One, in 24 of the bins.
    grid(page, "load: Values").locator("td").last.click()
    expect(page.get_by_text("1234.56789")).to_be_visible()
    assert violations(page) == []
    expect_matrix(visit(run="run", at=4, filter="^val$"), MATRICES[0])


def test_a_large_matrix_is_painted_beside_its_commonest_mistakes(rig, visit_by_phone):
    log_many_classes(rig)
    page = visit_by_phone(run="run", filter="^val$")
    mistakes = grid(page, "val: Commonest mistakes").locator("tbody tr")
    expect(mistakes).to_have_text(["7 → 1503", "8 → 91"])
    grid(page, "val: Confusion").tap()
    expect(page.locator("#tooltip")).to_contain_text("target \\ predicted: ")
